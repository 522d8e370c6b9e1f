"""`accel grade`."""

import json

import pytest
from support import environment, python

RIGHT = "import torch\nopen('imports', 'a').write('.')\ndef kernel(x):\n    return torch.nn.functional.mish(x)\n"
FLAGS = ["--cases", "4", "--seed", "0"]


@pytest.fixture(autouse=True)
def candidates(tmp_path):
    (tmp_path / "right.py").write_text(RIGHT)
    (tmp_path / "wrong.py").write_text(RIGHT.replace("mish", "silu"))


def graded(*words):
    done = python("-m", "accel", "grade", "mish", *FLAGS, *words)
    return done.returncode, {line["candidate"]: line["ok"] for line in map(json.loads, done.stdout.splitlines())}


def test_a_batch_resumes_and_grades_only_what_is_new(tmp_path):
    flags = ["--device", "cpu", "--out", "grades.jsonl"]
    assert graded("right.py", *flags) == (0, {"right.py": True})
    with (tmp_path / "grades.jsonl").open("a") as file:
        file.write('{"format": 1, "candidate": "wrong.py", "sta')
    assert graded("right.py", "wrong.py", *flags) == (1, {"right.py": True, "wrong.py": False})
    assert (tmp_path / "imports").read_text() == ".."
    (tmp_path / "wrong.py").write_text(RIGHT)
    assert graded("right.py", "wrong.py", *flags) == (0, {"right.py": True, "wrong.py": True})
    assert (tmp_path / "imports").read_text() == "..."
    lines = [json.loads(each) for each in (tmp_path / "grades.jsonl").read_text().splitlines()]
    assert [each["task"] for each in lines] == ["mish"] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [(["right.py", "wrnog.py"], "wrnog.py is not a file"), (["--out", "wrong.py", "right.py"], "is no grade")],
)
def test_a_slip_on_the_command_line_grades_and_changes_nothing(words, message, tmp_path):
    done = python("-m", "accel", "grade", "mish", *words)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
    assert (tmp_path / "wrong.py").read_text() == RIGHT.replace("mish", "silu")


@pytest.mark.slow
def test_devices_share_the_candidates():
    assert graded("right.py", "wrong.py", "--device", "cpu:0,cpu:1") == (1, {"right.py": True, "wrong.py": False})


@pytest.mark.slow
def test_a_cluster_shares_the_candidates(tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "env": environment()}
    right, wrong = str(tmp_path / "right.py"), str(tmp_path / "wrong.py")
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        flags = ["--device", "cpu", "--scheduler", cluster.scheduler_address]
        assert graded(right, wrong, *flags) == (1, {right: True, wrong: False})


def test_a_batch_without_a_seed_resumes_with_the_one_that_it_drew():
    for candidates in (["wrong.py"], ["wrong.py", "wrong.py:kernel"]):
        done = python("-m", "accel", "grade", "mish", "--device", "cpu", "--out", "grades.jsonl", *candidates)
    first, second = (json.loads(each)["seed"] for each in done.stdout.splitlines())
    assert first == second
