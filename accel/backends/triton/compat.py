"""Everything that differs between Triton's releases, and every private name of Triton's that we use.

Two *fast paths* rest on these: the direct launcher and the Hopper attention kernels. Under a release that is not in
`TESTED`, each is checked once before it is used. The check runs in a child process, because a wrong guess about a
launcher can crash Python, and a wrong barrier hangs the GPU or spoils the CUDA context.
"""

import hashlib
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

TESTED = ("3.6.0", "3.7.1", "3.8.0", "3.9.0")
RELEASE = tuple(int(number) for number in re.findall(r"\d+", triton.__version__)[:2])

# Gluon

# Whether `mbarrier.arrive` first waits for the warpgroup by itself. A second barrier only costs time, so an untested
# release is assumed not to.
ARRIVE_SYNCHRONIZES = triton.__version__ in TESTED and RELEASE >= (3, 8)


class GluonNames(NamedTuple):
    """The builtins that have been renamed or added, under their newest names."""

    barrier: Any
    async_load: Any
    async_store: Any
    async_add: Any
    reinterpret: Any  # a method of shared memory: pass that first


def gluon_names() -> GluonNames:
    """Imported on demand, so that a release that moves Gluon costs only the Hopper kernels."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import tma

    shared = gl.shared_memory_descriptor
    return GluonNames(
        gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier,
        tma.async_load if RELEASE >= (3, 8) else tma.async_copy_global_to_shared,
        tma.async_store if RELEASE >= (3, 8) else tma.async_copy_shared_to_global,
        getattr(tma, "async_atomic_add", None) or _async_add(),
        shared.reinterpret if RELEASE >= (3, 9) else shared._reinterpret,
    )


def _async_add() -> Any:
    """The earlier releases' compilers have the TMA's addition, but Gluon has no word for it."""
    from triton._C.libtriton import ir
    from triton.experimental.gluon.language._core import builtin

    def async_add(target: Any, place: Any, source: Any, _semantic: Any = None) -> None:
        place = _semantic._convert_to_ir_values(place, require_i64=False)
        _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, place, source.handle)

    return builtin(async_add)


# The launcher

Launcher = Callable[[int, Sequence[Any]], None]  # takes a raw stream and the kernel's leading arguments


def direct_launcher(compiled: Any, programs: int, fixed: Sequence[Any]) -> Launcher:
    """Launch a compiled kernel as torch.compile does: without the hooks for profilers, which cost as much again.

    `fixed` are its trailing arguments. A TMA descriptor is passed as what `encode_descriptor` returns.
    """
    run, function, metadata = compiled.run, compiled.function, (compiled.packed_metadata, None, None, None)
    if not has_bare_launcher(compiled):
        return lambda stream, leading: run(programs, 1, 1, stream, function, *metadata, *leading, *fixed)
    launch, scratch = run.launch, (None, None)
    if inspect.isfunction(launch):  # a wrapper that encodes the descriptors
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    head: tuple[Any, ...] = function, run.launch_cooperative_grid, run.launch_pdl
    if RELEASE < (3, 7):  # a C function for each kernel
        head += *scratch, *metadata
        return lambda stream, leading: launch(programs, 1, 1, stream, *head, *leading, *fixed)
    head += *metadata, *scratch, run.arg_annotations, run.kernel_signature
    return lambda stream, leading: launch(programs, 1, 1, stream, *head, (*leading, *fixed))


def has_bare_launcher(compiled: Any) -> bool:
    """Whether we can skip the Python around NVIDIA's C launcher, which serves scratch memory and sanitizers."""
    run = compiled.run
    if type(run).__name__ != "CudaLauncher":
        return False
    return not (run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False))


def encode_descriptor(compiled: Any, index: int, descriptor: Any) -> list[Any]:
    """The C launcher's arguments for a kernel's `index`-th TMA descriptor."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = (None,) if RELEASE >= (3, 8) else ()
    return list(make_tensordesc_arg(descriptor, compiled.metadata.tensordesc_meta[index], *unused))


# Other releases


class FastPath(NamedTuple):
    name: str
    module: str  # whose `check()` raises unless the path works on the current GPU
    fallback: str


LAUNCHER = FastPath("the direct launcher", f"{__package__}.launching", "Triton's own launcher")
HOPPER = FastPath("the Hopper attention kernels", f"{__package__}.flash.hopper", "the portable attention kernels")


class Decision(NamedTuple):
    is_used: bool
    reason: str


_CHECK_SECONDS = 300  # compiling takes most of it
_CHECK_BYTES = 1 << 29
_STARTED, _FAILED = "accel: the check has started", "accel: the check has failed: "
_decisions: dict[FastPath, Decision] = {}


def decide(path: FastPath, device: int) -> Decision:
    """Whether to use a fast path under this Triton. `device` is the index of a GPU on which it could be checked."""
    if path not in _decisions:
        if triton.__version__ in TESTED:
            _decisions[path] = Decision(True, f"Triton {triton.__version__} is a tested release")
        else:
            _decisions[path] = _decide_by_check(path, device)
            if not _decisions[path].is_used:
                warnings.warn(f"accel uses {describe(path, device)}", RuntimeWarning, stacklevel=2)
    return _decisions[path]


def describe(path: FastPath, device: int) -> str:
    is_used, reason = decide(path, device)
    return f"{path.name}: {reason}" if is_used else f"{path.fallback}, not {path.name}: {reason}"


def _decide_by_check(path: FastPath, device: int) -> Decision:
    untested, record = f"Triton {triton.__version__} is not a tested release", _record(path, device)
    try:
        failure = json.loads(record.read_text())["failure"]
    except (OSError, ValueError, KeyError, TypeError):
        has_started, failure = _check_in_child(path, device)
        if not has_started:  # a full or exclusive GPU says nothing about Triton, so the next process tries again
            return Decision(False, f"{untested}, and the check could not start ({failure})")
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps({"failure": failure}))
    if failure is None:
        return Decision(True, f"{untested}, but the check passed")
    return Decision(False, f"{untested}, and the check failed ({failure}). Delete {record} to check again")


def _record(path: FastPath, device: int) -> Path:
    """The file that keeps a check's result for this Triton, torch and GPU, and this source of the backend."""
    key = hashlib.sha256(repr((path, triton.__file__, torch.__version__, torch.cuda.get_device_name(device))).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        key.update(source.read_bytes())
    key.update(str(Path(triton.__file__).stat().st_mtime_ns).encode())  # nightly builds share a version
    return Path(triton.knobs.cache.dir, "accel", f"{triton.__version__}-{key.hexdigest()[:16]}.json")


def _check_in_child(path: FastPath, device: int) -> tuple[bool, str | None]:
    """Whether the child got as far as the check, and why it failed, if it did."""
    is_direct = path == LAUNCHER or decide(LAUNCHER, device).is_used
    code = f"import {__name__} as compat; compat._check({path.module!r}, {device}, {is_direct})"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
            env=environment, timeout=_CHECK_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired as error:
        return _STARTED.encode() in (error.stdout or b""), f"no result within {_CHECK_SECONDS} s"
    except OSError as error:
        return False, str(error)
    has_started = _STARTED in done.stdout
    if has_started and done.returncode == 0:
        return True, None
    failure = re.search(f"{_FAILED}(.*)", done.stdout)
    return has_started, failure[1][:200] if failure else f"its process ended with status {done.returncode}"


def _check(module: str, device: int, is_direct: bool) -> None:
    """The child's work."""
    _decisions.update({LAUNCHER: Decision(is_direct, "as in the parent"), HOPPER: Decision(True, "being checked")})
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(device)
            torch.empty(_CHECK_BYTES, dtype=torch.uint8, device="cuda")  # torch's allocator keeps it for the check
        print(_STARTED, flush=True)
        importlib.import_module(module).check()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps an error once for each function that it was compiling
            cause = cause.__cause__
        last_line = str(cause).strip().rpartition("\n")[2]
        print(f"{_FAILED}{type(cause).__name__}: {last_line}", flush=True)
        sys.exit(1)
