"""Batches of transforms at a power of two and at a prime length, and spectrograms of speech."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from accel.benchmarks.running import MOST_WORK, Arguments, Part, Run, last_and_another
from accel.benchmarks.workload import Inputs, Method, Workload, torch_peers
from refimpl.core.operators import UPSTREAM

_LENGTHS = (4096, 1009)
_FRAME, _HOP, _SECOND = 400, 160, 16_000  # 25 ms every 10 ms, at 16 kHz


def _signals(rows: int, length: int, inputs: Inputs) -> Arguments:
    return {"input": inputs.normal(rows, length)}


def _speech(rows: int, length: int, inputs: Inputs) -> Arguments:
    window = torch.hann_window(_FRAME, device=inputs.device)
    return _signals(rows, length, inputs) | {"n_fft": _FRAME, "hop_length": _HOP, "window": window}


def _some_signals(run: Run) -> Iterator[Part]:
    """The last signals, and some others. A window's gradient is a sum over all of them, so they are given it alone."""
    x = run.values["input"]
    if x.ndim == 1 or not x.numel():
        yield run.part(run.values, run.results)
        return
    dimension = int(run.values.get("dim", -1) % x.ndim == 0)
    count = x.shape[dimension]
    width = max(MOST_WORK * count // x.numel(), 1)

    def rows(whole: Tensor) -> Tensor:
        return whole.movedim(dimension, 0)

    for last in last_and_another(run, count):
        span = slice(max(last + 1 - width, 0), last + 1)
        values = {k: rows(x)[span].movedim(0, dimension) for k, x in run.values.items() if k in ("input", UPSTREAM)}
        results = {k: rows(x)[span].movedim(0, dimension) for k, x in run.results.items() if k != "dWindow"}
        if "window" in run.operands.leaves:
            results |= {k: x for k, x in run.gradients_through(span).items() if k == "dWindow"}
        yield run.part(run.values | values, results)


_OPTIONS: dict[str, Arguments] = {"fft": {}, "rfft": {}, "stft": {"return_complex": True}}
METHODS = {op: Method(torch_peers(op, compiled=False, **each), _some_signals) for op, each in _OPTIONS.items()}


def workloads(large: bool) -> Iterator[Workload]:
    rows, seconds = (8192, 30) if large else (64, 1)
    for op, dtype in (("fft", "complex64"), ("rfft", "float32")):
        for length in _LENGTHS:
            make = functools.partial(_signals, rows, length)
            yield Workload("fourier", f"{op}-{rows}x{length}", op, make, METHODS[op], (dtype,), ("input",))
    make = functools.partial(_speech, 32, seconds * _SECOND)
    yield Workload("fourier", f"stft-32x{seconds * _SECOND}", "stft", make, METHODS["stft"], ("float32",), ("input",))
