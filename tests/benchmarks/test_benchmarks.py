import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import environment
from typer.testing import CliRunner

import accel
from accel.benchmarks import families, oracle, running, timing
from accel.benchmarks.families import attention, multi_head
from accel.benchmarks.results import Request, Timing
from accel.benchmarks.running import Operands, WrongResult, judge, worst
from accel.benchmarks.session import Session
from accel.benchmarks.workload import Inputs
from accel.cli import app
from accel.core.discovery import torch_function
from accel.dispatch import registry
from refimpl.core.operators import FIRST_RELEASE, all_operators, find_operator

KERNELS = """
import os, torch, accel
import torch.nn.functional as F

accel.register("mish", backend="[red]right\\x1b")(lambda x: F.mish(x))
accel.register("mish", backend="wrong")(lambda x: F.silu(x))
accel.register("mish", backend="crashes")(lambda x: os.abort())
accel.register("mish", backend="forward", grad=False)(lambda x: F.mish(x))

@accel.register("mish")
def shy(x):
    raise NotImplementedError("not today")
"""


@pytest.fixture(autouse=True)
def small_slices_and_one_thread(monkeypatch):
    """So that small workloads are sampled as large ones are."""
    accel.gelu(torch.ones(1))
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())
    monkeypatch.setattr(attention, "MOST_SCORES", 1 << 10)
    for module in (running, multi_head):
        monkeypatch.setattr(module, "MOST_WORK", 1 << 11)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    registry.CACHE.clear()


def verdicts(**request):
    session = Session(Request(device="cpu", **request))
    for index, entry in enumerate(session.entries):
        parts = session.check(index).parts
        yield session, index, entry, worst([judge(part, entry.allow) for part in parts]) if parts else None


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", *map(str, arguments)])


def test_every_workload_passes_and_its_peers_run():
    ran = set()
    for session, index, entry, mark in verdicts(skip=["bfloat16", "attention/*x128/", "x512x"]):
        assert mark is None or mark.status == "pass", (entry.name, mark)
        cuda_peers = {"cudnn", "efficient", "flex", "liger", *(["flash"] if "dropout" in entry.name else [])}
        for peer in (None, *(name for name in entry.peers if name not in cuda_peers)):
            try:
                session.time(index, peer)
                ran.add((entry.workload.op, peer))
            except NotImplementedError:
                assert (entry.workload.op, peer) in {("varlen_attention", "flash"), ("multi_head_attention", "eager")}
    on_cuda_only = {"sparsify_2_4"}  # torch has no CPU kernel to be its peer
    in_torch = {each.name for each in all_operators() if torch_function(each)}
    written_out = {"add_rms_norm", "swiglu", "geglu", "rope", "quantize"}
    assert {op for op, peer in ran if peer} == (FIRST_RELEASE | in_torch | written_out) - on_cuda_only
    assert {op for op, _ in ran} == {each.name for each in all_operators()} - on_cuda_only


def test_the_large_workloads_are_valid_calls_with_distinct_names():
    workloads = families.workloads(large=True)
    assert len({(each.group, each.label) for each in workloads}) == len(workloads)
    flops = []
    for each in (each for each in workloads if each.group != "varlen"):  # its sizes come from its tensors' values
        arguments = each.make(Inputs(torch.device("meta"), each.dtypes[0], 0))
        call = Operands(find_operator(each.op), arguments, each.leaves).call
        flops += [each.method.flops(call)] if each.group == "attention" else []
    assert len(flops) == 14
    assert flops[:2] == [(n * 4 * 48 * 1024**2 * 16, 2.5 * n * 4 * 48 * 1024**2 * 16) for n in (4, 2)]


def scaled_gradient(x):
    return x + (x - x.detach()) / 8


def lazy_adagrad(*lists, **options):
    accel.fused_adagrad(*(each[:-1] for each in lists), **options)


@pytest.mark.parametrize(
    ("op", "only", "kernel", "wrong"),
    [
        ("gelu", "gelu-transposed", lambda x: F.gelu(x.as_strided(x.shape, (len(x), 1))), "out"),
        ("gelu", "gelu-dense", lambda x: F.gelu(x.detach()), "no gradient"),
        ("gelu", "gelu-dense", lambda x: x.data.zero_() * x, "out"),
        ("binary_cross_entropy", "bce-dense", lambda x, y: F.binary_cross_entropy(x[1:], y[1:]) * 1.01, "out"),
        ("sdpa", "2x2x128x64/", lambda q, k, v: F.scaled_dot_product_attention(q, scaled_gradient(k), v), "dK"),
        ("sdpa", "2x2x128x64-c", lambda q, k, v, is_causal: F.scaled_dot_product_attention(q, k, v), "out"),
        ("sdpa", "padding", lambda q, k, v, attn_mask: accel.sdpa(q, k, v, attn_mask.roll(1, 0)), "out"),
        ("varlen_attention", "x64/", lambda q, k, v, *a: accel.varlen_attention(q, k, scaled_gradient(v), *a), "dV"),
        (
            multi_head.TRANSFORM,
            "dense",
            lambda x, b, h: accel.transform_bias_rescale_qkv(x, scaled_gradient(b), h),
            "dB",
        ),
        ("fused_adagrad", "gpt2", lazy_adagrad, "params"),
    ],
)
def test_a_wrong_kernel_fails_on_the_slices(op, only, kernel, wrong):
    accel.register(op, backend="mine", dtypes=["float32"])(kernel)
    mark = next(verdicts(target="mine", only=[only]))[-1]
    assert (mark.status, mark.text[: len(wrong)]) == ("fail", wrong)


def test_a_result_of_another_shape_fails():
    accel.register("mish", backend="mine")(lambda x: F.mish(x).repeat(2, 1))
    with pytest.raises(WrongResult, match="out has shape"):
        next(verdicts(target="mine"))


@pytest.mark.parametrize("op", [each.name for each in all_operators()])
def test_a_workload_can_be_made_from_the_spec_alone(op, monkeypatch):
    monkeypatch.setattr("accel.benchmarks.planning._written", lambda large: [])
    monkeypatch.setattr("accel.benchmarks.from_spec._ENOUGH", {False: 1 << 13})
    for methods in (families.METHODS, {}):
        monkeypatch.setattr(families, "METHODS", methods)
        ((session, index, entry, mark),) = verdicts(target="torch", ops=[op])
        assert (entry.workload.group, mark.status, session.time(index, None)) == ("spec", "pass", {})


def test_listed_sizes_are_shapes_and_a_backward_is_sent_the_output():
    limits = {"axes": {"B": [1], "H": [2], "L": [9, 20], "E": [8]}, "options": {"is_causal": [True]}}
    session = Session(Request("torch", ["sdpa"], "cpu", limits))
    operands = [each.operands(0) for each in session.entries]
    assert [(*each.arguments["key"].shape, each.arguments["is_causal"]) for each in operands] == [
        (1, 2, length, 8, True) for length in (9, 20)
    ]

    @accel.register("leaky_relu_backward", backend="mine", axes={"M": [4], "N": [8]})
    def backward(g, x, output):
        return torch.where(output > 0, g, g * 0.01)

    assert next(verdicts(target="mine"))[-1].status == "pass"


def test_the_oracle_rows_run(monkeypatch):
    monkeypatch.setattr(oracle, "workloads", lambda rows=oracle.workloads: rows(16, 16, 32))
    assert not any("memory" in each.name for each in Session(Request("oracle")).entries)
    for session, index, entry, mark in verdicts(target="oracle", only=["oracle"], seconds=1e-4):
        assert (mark and mark.status) == ("pass" if "adam" in entry.name else None)
        timings = [session.time(index, peer)["forward"] for peer in (None, *entry.peers)]
        assert bool(timings[0].peak_bytes) == ("memory" in entry.name)


class PretendDevice:
    """A queue of work beside a host, both on a clock that only they move."""

    def __init__(self):
        self.now = self.busy_until = 0.0

    def launch(self, host, device):
        self.now += host
        self.busy_until = max(self.busy_until, self.now) + device

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def zero_(self):
        self.launch(0.1, 1)

    def Event(device, enable_timing):
        class Event:
            def record(self):
                self.at = max(device.busy_until, device.now)

            def elapsed_time(self, end):
                return (end.at - self.at) * 1e3

        return Event()


@pytest.mark.parametrize(("host", "median", "queued"), [(0.5, 2, None), (10, 11, 2)])
def test_device_timing_tells_a_launch_bound_call(host, median, queued, monkeypatch):
    device = PretendDevice()
    monkeypatch.setattr(timing, "perf_counter", lambda: device.now)
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: device)
    found = timing.DeviceTimer(device, torch.device("cpu"))(lambda: device.launch(host, 2), 60)
    approx = pytest.approx
    assert replace(found, low=0, high=0, runs=0) == Timing(
        approx(median, rel=0.2), 0, 0, 0, approx(host), queued and approx(queued)
    )


def test_only_kernels_that_pass_are_timed_and_the_run_goes_on():
    Path("kernels.py").write_text(KERNELS)
    done = bench("kernels.py", "--only", "mish-dense/float32", "--time", 1, "--json", "out/bench.json")
    report = json.loads(Path("out/bench.json").read_text())
    right, wrong, crashes, forward, _ = results = report["results"]
    assert (done.exit_code, report["format"], report["status"], report["interrupted"]) == (1, 1, "fail", False)
    assert [each["status"] for each in results] == ["pass", "fail", "fail", "pass", "refused"]
    assert (wrong["forward"]["time"], crashes["detail"][:7], "backward" in forward) == (None, "crashed", False)
    assert list(right["backward"]["ratios"]) == ["eager", "accel", "fastest"]
    assert report["versions"]["torch"] == torch.__version__ and len(report["groups"]) == 3
    assert "[red]right\\x1b" in done.stdout and "\x1b" not in done.stdout and "not today" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "softmin"], "no workload's name holds 'softmin'"),
        (["--peer", "flush"], "Did you mean 'flash'"),
        (["--time", "nan"], "milliseconds from 0 up"),
        (["--json", "."], "cannot write the report"),
        (["torch.nn:Mish"], "say which operator"),
        (["oracle", "--dtype", "half"], "has no limits"),
        (["--op", "sdpa", "--axis", "L=9999999"], "with over"),
    ],
)
def test_bad_usage_is_one_line(arguments, message):
    done = bench(*arguments)
    assert (done.exit_code, len(done.output.splitlines())) == (2, 1)
    assert message in done.output


def test_an_interrupted_run_leaves_its_figures():
    command = [sys.executable, "-m", "accel", "bench", "torch", "--op", "mish", "--device", "cpu", "--json", "out.json"]
    with subprocess.Popen(
        command,
        env=environment(),
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as process:
        while process.poll() is None and not Path("out.json").exists():
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert b"INTERRUPTED" in process.communicate(timeout=60)[0]
    report = json.loads(Path("out.json").read_text())
    assert (process.returncode, report["status"]) == (130, "interrupted")
    assert report["results"][0]["forward"]["time"]
