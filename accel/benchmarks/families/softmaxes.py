"""Softmax of a square matrix along each axis, and of as many elements in short rows and in very long ones."""

import functools
from collections.abc import Iterator

from accel.benchmarks.families.activations import DTYPES, side_for
from accel.benchmarks.running import Arguments
from accel.benchmarks.workload import Inputs, Method, Workload, torch_peers

_SHORT_ROW = 128
# torch's own default for `dim` depends on the number of dimensions.
METHODS = {op: Method(torch_peers(op, dim=-1)) for op in ("softmax", "log_softmax")}


def _arguments(shape: tuple[int, int], dim: int, inputs: Inputs) -> Arguments:
    return {"input": inputs.normal(*shape, std=2), "dim": dim}


def workloads(large: bool) -> Iterator[Workload]:
    side, long_row = side_for(large), 400_000 if large else 20_000
    forms = {
        "last": ((side, side), -1),
        "first": ((side, side), 0),
        "short": ((side * side // _SHORT_ROW, _SHORT_ROW), -1),
        "long": ((side * side // long_row, long_row), -1),
    }
    for op, method in METHODS.items():
        for label, (shape, dim) in forms.items():
            make = functools.partial(_arguments, shape, dim)
            yield Workload("softmax", f"{op}-{label}", op, make, method, DTYPES, ("input",))
