"""What a reference does along its batch, and so how a large example can be folded."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from accel.reference.axes import Axes
from accel.reference.examples import Example
from accel.reference.folding import POOLS, WHOLE, Folding
from accel.reference.tape import as_numbers

_ROWS_AT_ONCE = 1 << 22  # numbers in the largest intermediate of the distinct rows
_ALIKE = 2e-2  # a repeated batch moves a norm's running variance a little, and 16-bit sums by their order


def plan_folding(example: Example, *, vary_sizes: bool) -> Folding:
    """With sizes that vary, only a module's own tensors are folded."""
    every = example.tensors | example.results
    held = {name: x for name, x in every.items() if name in example.form.state or not vary_sizes}
    trial = None if vary_sizes else example.tried({})
    largest = max(trial.sizes, default=0) if trial else 0
    if sum(x.numel() for x in held.values()) <= WHOLE and largest <= WHOLE:
        return Folding()
    folding = Folding() if vary_sizes else _repeating(example, max(largest, *(x.numel() for x in held.values())))
    folding = replace(folding, shapes={name: tuple(x.shape) for name, x in held.items()})
    sizes = [math.prod(folding.short_shape(name)) for name in held]
    pool = max((each for each in POOLS if sum(min(size, each) for size in sizes) <= WHOLE), default=POOLS[0])
    folding = replace(folding, pool=pool)
    kept = {name: x for name, x in folding.shapes.items() if name in folding.batched or folding.is_pooled(name)}
    return replace(folding, shapes=kept)


def _repeating(example: Example, largest: int) -> Folding:
    """As many distinct rows as are cheap, if repeating them repeats, keeps or multiplies each result."""
    first = next((x for name in example.inputs if (x := example.tensors[name]).ndim), None)
    count = 0 if first is None else len(first)
    divisors = [each for each in range(2, min(count // 2, 4096) + 1) if count % each == 0]
    if not divisors or largest <= _ROWS_AT_ONCE:
        return Folding()
    # Where the weights are the largest tensor, fewer rows save little, and a norm over the batch wants several.
    rows = max((each for each in divisors if each * largest <= count * _ROWS_AT_ONCE), default=divisors[0])
    rows = max(rows, *(each for each in divisors if each <= 64 and first is not None and first.ndim == 2), 2)
    having = [name for name in example.inputs if example.tensors[name].shape[:1] == (count,)]
    for batched in dict.fromkeys([tuple(having), tuple(having[:1])]):
        once, twice = (
            example.tried({name: torch.cat([example.tensors[name][:rows]] * times) for name in batched})
            for times in (1, 2)
        )
        if once and twice:
            kinds = {name: _kind(y, twice.results[name], rows) for name, y in once.results.items()}
            repeated = [name for name, kind in kinds.items() if kind == "repeated"]
            if all(kinds.values()) and all(example.results[name].shape[:1] == (count,) for name in repeated):
                summed = tuple(name for name, kind in kinds.items() if kind == "summed")
                return Folding(0, rows, count // rows, {}, (*batched, *repeated), summed)
    return Folding()


def _kind(once: Tensor, twice: Tensor, rows: int) -> str | None:
    if once.shape == twice.shape:
        return "kept" if _is_close(once, twice) else "summed" if _is_close(2 * as_numbers(once), twice) else None
    is_longer = once.shape[:1] == (rows,) and twice.shape == (2 * rows, *once.shape[1:])
    return "repeated" if is_longer and _is_close(torch.cat([once, once]), twice) else None


def _is_close(first: Tensor, second: Tensor) -> bool:
    numbers = map(as_numbers, (first, second))
    a, b = (x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(0.0, 0.0, 0.0) for x in numbers)
    return a.shape == b.shape and bool(torch.linalg.vector_norm(a - b) <= _ALIKE * torch.linalg.vector_norm(a))


def rows_stand_alone(example: Example, axes: Axes) -> bool:
    """Whether the first input's first dimension is an axis along which every result is computed row by row."""
    factor, axis = axes.factors.get((example.inputs[0], 0), (0, ""))
    dims = [dim for dim, (_, each) in axes.factors.items() if each == axis]
    if factor != 1 or axes.sizes[axis] < 2 or any(dim[1] or axes.factors[dim][0] != 1 for dim in dims):
        return False
    for rows in (slice(0, 1), slice(-1, None)):
        part = example.tried({name: example.tensors[name][rows] for name, _ in dims})
        whole = example.results
        if not part or not all(y.ndim and _is_close(y[rows], part.results[name]) for name, y in whole.items()):
            return False
    return all(len(y) == axes.sizes[axis] for y in example.results.values())
