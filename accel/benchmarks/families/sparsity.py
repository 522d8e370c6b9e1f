"""Pruning a square matrix by each algorithm."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from accel.backends.torch.sparsity import suits_kernel
from accel.benchmarks.families.activations import side_for
from accel.benchmarks.running import MOST_WORK, Arguments, Part, Run, last_and_another
from accel.benchmarks.workload import Inputs, Method, Workload, calling
from refimpl.ops.sparsity import ALGORITHMS, GREEDY, TILE


def _weights(side: int, algorithm: str, inputs: Inputs) -> Arguments:
    return {"x": inputs.normal(side, side), "algorithm": algorithm}


def _bands(run: Run) -> Iterator[Part]:
    """The last rows of tiles, and some others."""
    height = TILE * max(MOST_WORK // (TILE * run.facts["C"] + 1), 1)
    for band in last_and_another(run, max(-(-run.facts["R"] // height), 1)):
        span = slice(band * height, (band + 1) * height)
        yield run.part(run.values | {"x": run.values["x"][span]}, {slot: x[span] for slot, x in run.results.items()})


def _tile(x: Tensor, algorithm: str = GREEDY) -> tuple[Tensor, Tensor]:
    """torch's kernels, which leave the mask packed."""
    if not (suits_kernel(x) and x.is_contiguous()):
        raise NotImplementedError("it takes contiguous 16-bit matrices of whole blocks, on CUDA")
    packed = torch._sparse_semi_structured_tile(x, algorithm)[4]
    return torch._sparse_semi_structured_apply_dense(x, packed), packed


METHODS = {"sparsify_2_4": Method({"tile": calling(_tile)}, _bands)}


def workloads(large: bool) -> Iterator[Workload]:
    for algorithm in ALGORITHMS:
        make = functools.partial(_weights, side_for(large), algorithm)
        yield Workload("sparsity", f"sparsify_2_4-{algorithm}", "sparsify_2_4", make, METHODS["sparsify_2_4"])
