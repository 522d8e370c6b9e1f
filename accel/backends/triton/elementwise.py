"""Applying a formula to operands of any strides, in one pass and without copies.

A formula is a Triton function from a tuple of float32 inputs and a scalar, or a tuple of those, to a tuple of results.
Inputs share the first one's dtype and broadcast to its shape, and an absent one is 1. An operand from `new_bits` holds
a flag for each element. `elementwise_kernel` explains walks and forms.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from accel.backends.triton.addressing import WIDE_FROM, Axis, coalesced, has_vectors, hidden, vector_length
from accel.backends.triton.elementwise_kernel import INPUTS, OUTPUTS, apply_formula
from accel.backends.triton.launching import Launch, planned
from accel.backends.triton.sums import column_sums

Operands = Sequence[Tensor | None]
Scalars = float | tuple[float, ...]

_ABSENT = (None,) * INPUTS

# Bytes of each operand for one program, and its warps.
_RUN = (4096, 4)
_SUMMED_RUN = (8192, 8)
# Rows, columns and warps, by the bytes in an element and whether the results are summed. Found by search on an H200.
_TILES = {(2, False): (128, 64, 8), (2, True): (64, 64, 8), (4, False): (64, 64, 8), (4, True): (128, 64, 8)}
_SCATTERED_RUN = (1024, 4)  # in elements, where each has an address of its own
_NARROWEST_TILE = 32
_STRIP = (4, 256, 4)  # a tile for long rows that do not divide into vectors

# Up to this many elements the launch takes longer than the work, so two variants serve every layout and option.
_SMALL = 4096
_SMALL_RANKS = (2, 6)
_SMALL_RUN = (1024, 16)


def mapped(formula: Any, inputs: Operands, scalar: Scalars = 0.0, wanted: Sequence[bool] = (True,)) -> list[Any]:
    """The formula's results, dense and with their axes in the first input's order. One that is not wanted is None."""
    first: Any = inputs[0]
    outputs = [torch.empty_like(first) if each else None for each in wanted]
    apply(formula, inputs, outputs, scalar)
    return outputs


def apply(formula: Any, inputs: Operands, outputs: Operands, scalar: Scalars) -> None:
    """As `mapped`, into outputs that are dense and have one order."""
    operands: list[Any] = [*inputs, *_ABSENT[len(inputs) : INPUTS], *outputs, *_ABSENT[len(outputs) : OUTPUTS]]
    plan = _plan(_Task(formula, len(inputs), len(outputs)), *operands)
    if plan.is_small:  # an absent operand is then a pointer that is never followed
        operands = [*_padded(inputs, INPUTS, inputs[0]), *_padded(outputs, OUTPUTS, inputs[0])]
    plan.launch(*operands, scalar)


def new_bits(like: Tensor) -> Tensor | None:
    """Room for a bit for each element of a dense tensor. None if it is small, or its rows are not whole bytes."""
    if like.numel() <= _SMALL or not any(step == 1 and size % 8 == 0 for size, step in zip(like.shape, like.stride())):
        return None
    return like.new_empty((-(-like.numel() // _RUN[0]) * _RUN[0] // 8,), dtype=torch.uint8)


def summed(formula: Any, inputs: Operands, scalar: float) -> Tensor:
    """The sum of the formula's results, added in an order that depends on the layout alone."""
    first: Any = inputs[0]
    plan = _plan(_Task(formula, len(inputs), 0), *_padded(inputs, INPUTS), *_padded((), OUTPUTS))
    partial = first.new_empty((plan.programs,), dtype=torch.float32)
    plan.launch(*_padded(inputs, INPUTS, first if plan.is_small else None), *_padded((partial,), OUTPUTS), scalar)
    return column_sums(partial, first.dtype)


def _padded(operands: Operands, count: int, stand_in: Tensor | None = None) -> list[Any]:
    given = operands if stand_in is None else [stand_in if x is None else x for x in operands]
    return [*given, *(None,) * (count - len(operands))]


class _Task(NamedTuple):
    formula: Any
    inputs: int
    outputs: int  # 0 for a sum

    def __hash__(self) -> int:
        return id(self.formula)  # its own hash takes a lock


class _Plan(NamedTuple):
    launch: Launch
    programs: int
    is_small: bool


class _Walk(NamedTuple):
    name: str
    forms: str
    rows: int
    columns: int
    warps: int
    programs: int
    height: int
    width: int
    vector: int = 1
    axes: Sequence[Axis] = ()  # a column, a row, and then those that number the runs or tiles


@planned
def _plan(task: _Task, first: Tensor, *others: Tensor | None) -> _Plan:
    operands, sums = (first, *others), not task.outputs
    lead = next((i for i, x in enumerate(operands) if i >= INPUTS and x is not None), 0)
    placed = [operands[lead] if _is_bits(x) else x for x in operands]
    strides = [(0,) * first.ndim if x is None else x.expand(first.shape).stride() for x in placed]
    axes = coalesced(first.shape, strides, lead)
    is_small = first.numel() <= _SMALL
    walk = _small_walk(task, axes) if is_small else _large_walk(operands, axes, sums)
    present = sum(1 << i for i, x in enumerate(operands) if x is not None)
    sizes = [axis.size for axis in walk.axes[2:]]
    units = {"c": walk.vector, "r": walk.vector, "b": 8}
    steps = [
        [axis.strides[i] // units.get(form, 1) for axis in walk.axes if form not in "s-"] or [0]
        for i, form in enumerate(walk.forms)
    ]
    reach = (walk.programs * walk.rows, walk.height * walk.vector, walk.width * walk.vector)
    is_wide = walk.name != "flat" and max(*reach, *map(max, steps)) >= WIDE_FROM
    geometry = (present, walk.height, walk.width, hidden(sizes or [0]), tuple(map(hidden, steps)))
    constants = (task.formula, walk.forms, walk.name, sums, walk.rows, walk.columns, walk.vector, is_wide)
    launch = Launch(apply_formula, walk.programs, *geometry, *constants, num_warps=walk.warps)
    return _Plan(launch, walk.programs, is_small)


def _small_walk(task: _Task, axes: list[Axis]) -> _Walk:
    rank = next((rank for rank in _SMALL_RANKS if rank >= len(axes)), len(axes))
    padding = [Axis(1, (0,) * (INPUTS + OUTPUTS))] * (rank - len(axes))
    forms = "a".ljust(task.inputs, "o").ljust(INPUTS, "-") + ("o" * task.outputs).ljust(OUTPUTS, "-")
    return _vector_walk(axes + padding, forms, 1, *_SMALL_RUN)


def _large_walk(operands: Operands, axes: list[Axis], sums: bool) -> _Walk:
    first: Any = operands[0]
    vector, (run, warps) = vector_length(first), _SUMMED_RUN if sums else _RUN
    block, count = run // first.element_size(), first.numel()
    forms = _forms(operands, axes, vector, "c")
    if len(axes) == 1 and "a" not in forms:
        return _Walk("flat", forms, 1, block, warps, cdiv(count, block), 1, count, vector)
    if across := _crossing_axis(axes):
        ordered = [axes[0], axes[across], *axes[1:across], *axes[across + 1 :]]
        return _tile_walk(operands, ordered, vector, *_TILES[first.element_size(), sums])
    if axes[0].size % vector == 0:
        return _vector_walk(axes, forms, vector, block, warps)
    if len(axes) > 1 and axes[0].size >= 2 * _STRIP[1]:
        return _tile_walk(operands, axes, 1, *_STRIP)
    return _vector_walk(axes, _forms(operands, axes, 1, ""), 1, *_SCATTERED_RUN)


def _forms(operands: Operands, axes: list[Axis], vector: int, letters: str) -> str:
    """`letters` are the forms for runs along the first axes."""

    def form(i: int, x: Tensor) -> str:
        strides = [axis.strides[i] for axis in axes]
        if _is_bits(x):
            return "b"
        if not any(strides) and (i or any(map(_is_bits, operands[:INPUTS]))):  # some input must give the shape
            return "s"
        return next((letter for axis, letter in enumerate(letters) if has_vectors(x, strides, axis, vector)), "a")

    return "".join("-" if x is None else form(i, x) for i, x in enumerate(operands))


def _is_bits(x: Tensor | None) -> bool:
    return x is not None and x.dtype == torch.uint8


def _crossing_axis(axes: list[Axis]) -> int:
    """An axis along which some operand is contiguous, though not along the first. 0 if tiles would not help."""
    for i, axis in enumerate(axes):
        is_crossed = any(here == 1 and there > 1 for here, there in zip(axis.strides, axes[0].strides))
        if is_crossed and min(axis.size, axes[0].size) >= _NARROWEST_TILE:
            return i
    return 0


def _vector_walk(axes: list[Axis], forms: str, vector: int, block: int, warps: int) -> _Walk:
    runs, rows = math.prod(axis.size for axis in axes) // vector, block // vector
    numbered = [axes[0], axes[0], _in_steps(axes[0], vector), *axes[1:]]
    return _Walk("vectors", forms, rows, vector, warps, cdiv(runs, rows), runs, 1, vector, numbered)


def _tile_walk(operands: Operands, axes: list[Axis], vector: int, rows: int, columns: int, warps: int) -> _Walk:
    along, across, *rest = axes
    if along.size % vector or across.size % vector or "a" in _forms(operands, axes, vector, "cr"):
        vector = 1  # still contiguous, so neighbouring threads read neighbouring elements
    tiles = [_in_steps(along, columns), _in_steps(across, rows), *rest]
    forms, programs = _forms(operands, axes, vector, "cr"), math.prod(axis.size for axis in tiles)
    extent = across.size // vector, along.size // vector
    return _Walk("tiles", forms, rows, columns, warps, programs, *extent, vector, [along, across, *tiles])


def _in_steps(axis: Axis, step: int) -> Axis:
    return Axis(cdiv(axis.size, step), tuple(stride * step for stride in axis.strides))
