"""A torch reference from the command line, under pytest and on a cluster."""

import json
import textwrap

import pytest
from support import environment, python

TASK = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x, scale):
        return self.linear(x).sigmoid() * scale

class Wrong(Model):
    def forward(self, x, scale):
        return (x @ self.linear.weight.T + self.linear.bias.flip(0)).sigmoid() * scale

def get_init_inputs():
    return [12]

def get_inputs():
    return [torch.rand(4, 12), 2.0]
"""


def accel_command(*words):
    return python("-m", "accel", *words)


@pytest.mark.slow
def test_a_task_file_from_its_first_failure_to_a_replay_a_script_and_a_known_list(tmp_path):
    (tmp_path / "7_Task.py").write_text(TASK)
    flags = ["--reference", "7_Task.py", "--seed", "0", "--device", "cpu", "--budget", "6"]
    done = accel_command("validate", "7_Task.py:Wrong", *flags, "--json", "report.json", "--html", "report.html")
    assert done.returncode == 1, done.stdout + done.stderr
    finding = json.loads((tmp_path / "report.json").read_text())["findings"][0]
    assert accel_command("replay", finding["path"]).returncode == 1
    assert accel_command("replay", finding["path"], "7_Task.py:Model").returncode == 0
    assert "AssertionError" in (script := python("-c", finding["script"])).stderr, script.stderr
    assert python("-c", finding["script"].replace("['Wrong']", "['Model']")).returncode == 0
    (tmp_path / "known.toml").write_text("format = 1\n" + finding["entry"].replace('reason = ""', 'reason = "flipped"'))
    done = accel_command("validate", "7_Task.py:Wrong", *flags, "--known", "known.toml", "--suite", "core")
    assert done.returncode == 0 and "1 known" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_bench_judges_and_then_times_beside_the_reference(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    flags = ["--reference", "task.py", "--device", "cpu", "--time", "1", "--json", "bench.json"]
    assert (done := accel_command("bench", "task.py:Model", *flags)).returncode == 0, done.stdout + done.stderr
    assert "eager" in done.stdout and "backward" in (tmp_path / "bench.json").read_text()
    assert accel_command("bench", "task.py:Wrong", *flags).returncode == 1


@pytest.mark.slow
def test_as_tests_and_jobs(tmp_path):
    text = """
    import accel, torch
    def plain(x): return x.softmax(-1)
    def wrong(x): return x.softmax(0)
    keywords = dict(reference=plain, inputs=lambda: torch.randn(3, 5), sizes="given", device="cpu", budget=6)
    test_right = accel.as_tests(plain, dtypes=["float32", "bfloat16"], **keywords)
    test_wrong = accel.as_tests(wrong, fail_fast=True, **keywords)
    def test_jobs(): assert accel.validate(plain, dtypes=["float32", "float16"], jobs=2, **keywords).ok
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(text))
    done = python("-m", "pytest", "-q", "test_it.py")
    assert "1 failed, 3 passed" in done.stdout and "test_wrong[plain-float32]" in done.stdout, done.stdout


@pytest.mark.slow
def test_a_cluster_judges_against_a_reference(tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "task.py").write_text(TASK)
    local = {"host": "127.0.0.1", "dashboard_address": None, "env": environment()}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        flags = ["--reference", "task.py", "--device", "cpu", "--budget", "6", "--scheduler", cluster.scheduler_address]
        right, wrong = (accel_command("validate", f"task.py:{name}", *flags) for name in ("Model", "Wrong"))
    assert (right.returncode, wrong.returncode) == (0, 1), right.stdout + right.stderr + wrong.stdout + wrong.stderr
