"""A seed gives the same findings in one process, on several devices, and on a cluster that loses a worker."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import environment
from typer.testing import CliRunner

from accel.cli import app
from accel.validation.selection import select

KERNEL = """
import os, pathlib, time
import torch.nn.functional as F

def mish(x):
    if os.environ.get("DOOMED") and x.shape[1] == 9:
        pathlib.Path(os.environ["DOOMED"]).touch()
        time.sleep(100)
    out = F.mish(x.double()).to(x.dtype)
    out[:, 8:] *= 2
    return out
"""
LIMITS = "--op mish --dtype fp32,fp16 --axis ndim=2 --axis M=2 --axis N=4,8,9 --layout contiguous --no-grad"
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def validate(kernel, *flags):
    settings = "--suite core --quick --seed 0 --json report.json --html report.html"
    return CliRunner().invoke(app, ["validate", f"{kernel}:mish", *LIMITS.split(), *settings.split(), *flags])


def findings(kernel, *flags):
    """With every count, and whether the page has a heat map."""
    done = validate(kernel, *flags)
    assert done.exit_code == 1, done.output
    report = json.loads(Path("report.json").read_text())
    placed = {"device", "path", "replay", "script"}
    parts = [{key: each[key] for key in each.keys() - placed} for each in report["findings"] + report["results"]]
    return parts, "data:image/png" in Path("report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    (path := tmp_path_factory.mktemp("cluster") / "tail.py").write_text(KERNEL)
    return path


@pytest.fixture(scope="module")
def alone(kernel):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(kernel.parent)
        return findings(kernel, "--device", "cpu", "--no-isolate")


@contextlib.contextmanager
def worker(address, **variables):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in LOCAL.items()]
    command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny", "--no-dashboard", *flags]
    with subprocess.Popen(command, env=environment(**variables), stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_loses_nothing(kernel, alone):
    distributed = pytest.importorskip("distributed")
    marker = Path("doomed").absolute()
    with (
        distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **LOCAL) as cluster,
        worker(address := cluster.scheduler_address, DOOMED=str(marker)) as doomed,
        worker(address),
        ThreadPoolExecutor() as pool,
    ):
        cluster.wait_for_workers(2, timeout=120)
        run = pool.submit(findings, kernel, "--device", "cpu", "--scheduler", address)
        while not (marker.exists() or run.done()):
            time.sleep(0.05)
        doomed.kill()
        assert run.result() == alone
    assert marker.exists()


def test_devices_of_one_type_share_the_work(kernel, alone, monkeypatch):
    used = []

    def backwards(tasks, devices):
        for (index, task), device in reversed(list(zip(enumerate(tasks), devices))):
            assignment = task.open()
            yield from ((index, record) for record in assignment.run(device))
            used.append(assignment.worker.setup.device)

    monkeypatch.setattr("accel.validation.run.in_processes", backwards)
    assert findings(kernel, "--device", "cpu:0", "--device", "cpu:1") == alone
    assert used == ["cpu:1", "cpu:0"]


def test_each_type_of_device_gets_the_whole_run():
    placed = select(abs, ["mish"], ["cuda", "cpu", "CUDA"], {}, remote=["cuda", "cpu"])
    assert [device for _, device in placed] == ["cuda", "cpu"]


def test_a_scheduler_that_does_not_answer_is_bad_usage(kernel, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("accel.runtime.dask._CONNECT_TIMEOUT", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = validate(kernel, "--scheduler", f"127.0.0.1:{closed.getsockname()[1]}")
    assert (done.exit_code, "cannot reach a Dask scheduler" in done.output) == (2, True)


def test_a_missing_extra_is_bad_usage(kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    done = validate(kernel, "--scheduler", "unused")
    assert (done.exit_code, "needs the `dask` extra" in done.output) == (2, True)
