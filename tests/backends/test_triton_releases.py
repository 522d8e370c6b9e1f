"""What rests on a release of Triton, tested without a GPU. `make test-tritons` runs this under each tested release.

The Hopper kernels are compiled in a process of their own, where Triton has a stand-in driver: this file, as a script.
"""

import itertools
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import ROOT, accel_command, python

triton = pytest.importorskip("triton", reason="Triton is published for Linux only")

from accel.backends import triton as triton_backend  # noqa: E402
from accel.backends.triton import compat  # noqa: E402
from accel.backends.triton.flash import plans  # noqa: E402

HOPPER_SHARED_BYTES = 228 * 1024  # of a multiprocessor, which sets 1 KiB aside for each program


def compile_hopper_kernels(size, crowded):
    """Plan as on a GPU, and compile for sm_90 in the place of each launch. `crowded` adds a mask, sinks and dropout."""
    from triton.backends.compiler import GPUTarget

    from accel.backends.triton.flash import hopper
    from accel.backends.triton.flash.operands import Pattern, draw_words, result_like, sums_for
    from accel.backends.triton.launching import Launch

    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32))
    triton.runtime.driver.set_active(driver)
    kernels = []

    def compile_only(launch, *arguments):
        kernels.append(launch._kernel.warmup(*arguments, grid=(1,), **launch._settings))

    x, pattern = torch.empty(2, 4, 256, size, dtype=torch.bfloat16), Pattern(256, 256, -255, 0, 0.1, 0.0, 0.1 * crowded)
    mask, sinks, words = (x.new_empty(1, 4, 256, 256), x.new_empty(4), draw_words(x, 256)) if crowded else (None,) * 3
    call, result = hopper.Call(x, x, x, mask, sums_for(x, 1 + crowded), pattern), result_like(x, size)
    rows = call.sums.new(x.device)
    given = x, x, x, x, rows, rows
    runs = {
        "forward": lambda: hopper.plan_forward(call, result)(*given[:5], mask, sinks, words),
        "query_gradient": lambda: hopper.plan_query_gradient(call, x, result)(*given, x, None, mask, words),
        "key_gradients": lambda: hopper.plan_key_gradients(call, x, result, result)(*given, x, x, mask, words),
        "all_gradients": lambda: hopper.plan_all_gradients(call, x, *[result] * 3)(*given, x, x, x, mask, words),
    }
    assert runs.keys() == hopper.TILINGS.keys()
    with mock.patch.object(Launch, "_through_triton", compile_only):
        for name in filter(call.tiling, runs):
            kernels.clear()
            runs[name]()
            assert_sound(kernels[0], call.tiling(name), crowded)


def assert_sound(kernel, tiling, has_mask):
    ptx = kernel.asm["ptx"]
    assert kernel.asm["cubin"]
    assert all(word in ptx for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"))
    assert (kernel.metadata.shared + 1024) * tiling.programs <= HOPPER_SHARED_BYTES
    assert not kernel.metadata.global_scratch_size, "the direct launcher allocates none"
    slots = tiling.own_stages + (2 + has_mask) * tiling.stages + 2 * bool(tiling.adder)
    assert ptx.count("mbarrier.init") == 2 * slots, "an unused barrier would be written over a tile"
    # One thread releases a slot for its warpgroup, so a barrier must lie between that and the last read of a tile.
    steps = re.findall(r"wgmma\.wait_group|ldmatrix|bar(?:rier)?\.sync|mbarrier\.arrive\.shared", ptx)
    releases = [before for before, step in itertools.pairwise(steps) if step.startswith("mbarrier")]
    assert releases
    assert all(before.startswith(("bar", "mbarrier")) for before in releases)


def test_the_hopper_kernels_compile():
    """Between them these have every renamed builtin, and each way of adding up dQ."""
    done = python(
        __file__, "64+", 96, 128, 256, PYTHONPATH=os.pathsep.join(sys.path), TRITON_INTERPRET="0"
    )  # the same Triton
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_makefile_names_the_tested_releases():
    assert f"TRITONS := {' '.join(compat.TESTED)}\n" in (ROOT / "Makefile").read_text()


def test_the_direct_launcher_passes_what_tritons_own_does():
    """Both end in a stand-in for the C function."""
    from triton.backends.nvidia.driver import CudaLauncher

    run = object.__new__(CudaLauncher)
    vars(run).update(global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1)
    vars(run).update(launch_cooperative_grid="cooperative", launch_pdl="pdl", gsan_enabled=False)
    vars(run).update(launch=mock.Mock(), arg_annotations="annotations", kernel_signature="signature")
    compiled = SimpleNamespace(run=run, function="function", packed_metadata="metadata")
    with mock.patch.object(triton.runtime, "driver"):
        run(3, 1, 1, "stream", "function", "metadata", None, None, None, "x", "y", 7, (8, 9))
    compat.direct_launcher(compiled, 3, (7, (8, 9)))("stream", ["x", "y"])
    theirs, ours = run.launch.call_args_list
    assert ours == theirs


@pytest.fixture
def untested(tmp_path, monkeypatch):
    """An unknown release on a Hopper GPU. The result makes a fast path whose check has the given body."""
    monkeypatch.setattr(triton, "__version__", "3.99.0")
    monkeypatch.setattr(compat, "_decisions", {compat.LAUNCHER: compat.Decision(True, "it works")})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)

    def path_with(body):
        (tmp_path / "checked.py").write_text(f"import os\ndef check():\n    {body}\n")
        return compat.FastPath("the fast path", "checked", "the slow path")

    return path_with


def test_a_tested_release_is_not_checked(untested, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    assert compat.describe(untested("os.abort()"), 0) == "the fast path: Triton 3.7.1 is a tested release"


def test_another_release_is_checked_once_for_all_processes(untested, tmp_path):
    path = untested("open('runs', 'a').write('x')")
    for _ in range(2):
        assert compat.describe(path, 0) == "the fast path: Triton 3.99.0 is not a tested release, but the check passed"
        del compat._decisions[path]
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("raise RuntimeError('outer') from AttributeError('no barrier')", "AttributeError: no barrier"),
        ("os.kill(os.getpid(), 9)", "its process ended with status -9"),
    ],
)
def test_a_failed_check_falls_back_and_says_why(untested, tmp_path, monkeypatch, body, words):
    path = untested(body)
    with pytest.warns(RuntimeWarning, match=f"the slow path, not the fast path: .* failed \\({words}\\)"):
        assert not compat.decide(path, 0).is_used
    [record] = (tmp_path / "cache" / "accel").iterdir()
    assert f"Delete {record} to check again" in compat.describe(path, 0)
    monkeypatch.setattr(compat, "HOPPER", path)
    monkeypatch.setattr(plans, "capability", lambda _: 9)
    assert plans.hopper_kernels(torch.empty(1)) is None


def test_a_check_that_hangs_has_failed(untested, monkeypatch):
    hang = subprocess.TimeoutExpired("python", 300, output=compat._STARTED.encode())
    monkeypatch.setattr(subprocess, "run", mock.Mock(side_effect=hang))
    with pytest.warns(RuntimeWarning, match=r"the check failed \(no result within 300 s\)"):
        assert not compat.decide(untested("pass"), 0).is_used


def test_a_check_that_does_not_start_in_time_is_not_recorded(untested, tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "_CHECK_SECONDS", 0.01)
    with pytest.warns(RuntimeWarning, match=r"could not start \(no result within 0.01 s\)"):
        assert not compat.decide(untested("pass"), 0).is_used
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("major", "words"),
    [(9, "the Hopper attention kernels: it passed"), (8, "the portable attention kernels: A100 is not a Hopper GPU")],
)
def test_the_paths_on_a_gpu(monkeypatch, major, words):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    decisions = {
        compat.LAUNCHER: compat.Decision(False, "it failed"),
        compat.HOPPER: compat.Decision(True, "it passed"),
    }
    monkeypatch.setattr(compat, "_decisions", decisions)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    gpu = {"is_available": True, "current_device": 0, "get_device_capability": (major, 0), "get_device_name": "A100"}
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in gpu.items()}):
        assert triton_backend.paths_in_use() == ["Triton's own launcher, not the direct launcher: it failed", words]


def test_the_list_says_which_paths_are_in_use():
    done = accel_command("list", "triton", TRITON_INTERPRET="1")
    assert "triton uses Triton's interpreter and the portable attention kernels" in done.stdout, done.stderr


if __name__ == "__main__":
    for size in sys.argv[1:]:
        compile_hopper_kernels(int(size.removesuffix("+")), size.endswith("+"))
