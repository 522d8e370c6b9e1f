"""Memory layouts: making strides of each kind, and telling which kinds some strides are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

LAYOUTS = {
    "contiguous": "row-major and dense; every kernel must take it",
    "permuted": "dense, with a unit last stride but the other axes in another order, as BSHD memory",
    "transposed": "dense, with some other axis innermost",
    "row_strided": "with a unit last stride and gaps between rows, as a slice of a fused QKV",
    "sliced": "with gaps anywhere, as any slice of a larger tensor; it includes row_strided",
    "broadcast": "with a stride of 0, or an axis of size 1 that is stretched without being asked",
    "unaligned": "with its start, or its rows, off a 16-byte boundary",
}
ALIGNMENT = 16  # bytes

# Each is named after a layout that it belongs to.
VARIANTS = (
    "contiguous",
    "transposed",
    "permuted",
    "sliced",
    "sliced:step",
    "broadcast",
    "unaligned",
    "transposed:channels_last",
    "permuted:reversed",
    "sliced:outer",
    "broadcast:last",
    "broadcast:all",
    "unaligned:rows",
    "row_strided",
    "row_strided:permuted",
)
_NEEDS = {
    "sliced": {"row_strided"},
    "sliced:outer": {"row_strided"},
    "unaligned:rows": {"unaligned", "row_strided"},
    "row_strided:permuted": {"permuted", "row_strided"},
}
_FUSED = 3  # a query, a key and a value lie side by side


class View(NamedTuple):
    """Where a tensor lies in its buffer, in elements."""

    strides: tuple[int, ...]
    offset: int = 0

    def span(self, shape: Sequence[int]) -> int:
        """The elements that the buffer needs."""
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides))
        return self.offset + (last + 1 if math.prod(shape) else 0)


def needs(variant: str) -> set[str]:
    """The layouts that a kernel must take to be given this variant."""
    return _NEEDS.get(variant, {variant.partition(":")[0]})


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a dense tensor whose axes lie in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def make_view(variant: str, shape: Sequence[int], itemsize: int) -> View:
    """A view of the given variant. Where the shape has too few dimensions for it, it is contiguous.

    >>> make_view("transposed", (2, 3), 4), make_view("sliced", (2, 3), 4)
    (View(strides=(1, 2), offset=0), View(strides=(7, 1), offset=0))
    """
    axes, vector = list(range(len(shape))), ALIGNMENT // itemsize
    orders = {
        "transposed": axes[:-2] + axes[-2:][::-1],
        "transposed:channels_last": axes[:1] + axes[2:] + axes[1:2],
        "permuted": axes[:-3] + axes[-3:-1][::-1] + axes[-1:],
        "permuted:reversed": axes[:-1][::-1] + axes[-1:],
    }
    room = {"sliced": (-1, vector), "unaligned:rows": (-1, 1), "sliced:outer": (-2, 3)}
    if variant in room and len(shape) >= -room[variant][0]:
        wider = list(shape)
        wider[room[variant][0]] += room[variant][1]
        return View(dense_strides(wider))
    if variant.startswith("row_strided") and len(shape) > 1:  # the middle third of each row, or of each token's heads
        order = orders["permuted"] if variant != "row_strided" else axes
        cut = order[-2] if order != axes else axes[-1]
        strides = dense_strides([size * (_FUSED if i == cut else 1) for i, size in enumerate(shape)], order)
        start = shape[cut] * strides[cut]
        return View(strides, 0 if start % vector else start)
    if variant == "sliced:step":
        return View(tuple(2 * stride for stride in dense_strides(shape)))
    repeated = {"broadcast": [i for i in axes if shape[i] > 1][:1], "broadcast:last": axes[-1:], "broadcast:all": axes}
    if variant in repeated:
        strides = dense_strides([1 if i in repeated[variant] else size for i, size in enumerate(shape)])
        return View(tuple(0 if i in repeated[variant] else stride for i, stride in enumerate(strides)))
    return View(dense_strides(shape, orders.get(variant)), int(variant == "unaligned"))


def classify(shape: Sequence[int], strides: Sequence[int], address: int, itemsize: int) -> set[str]:
    """The layouts, beyond "contiguous", that a kernel must take to be given this tensor.

    >>> classify((2, 3), (1, 2), 0, 4), classify((2, 3), (3, 1), 0, 4)
    ({'transposed'}, set())
    """
    if 0 in shape:
        return set()
    real = [(stride, size) for size, stride in zip(shape, strides) if size > 1]
    found = {"broadcast"} if any(stride == 0 for stride, _ in real) else set()
    real = [(stride, size) for stride, size in real if stride]
    ordered = sorted(real, reverse=True)
    if tuple(stride for stride, _ in ordered) != dense_strides([size for _, size in ordered]):
        found.add("row_strided" if strides[-1] == 1 or shape[-1] == 1 else "sliced")
        rows_could_align = strides[-1] == 1 and shape[-1] * itemsize % ALIGNMENT == 0
        if rows_could_align and any(stride * itemsize % ALIGNMENT for stride, _ in real[:-1]):
            found.add("unaligned")
    if real != ordered:
        found.add("permuted" if shape[-1] == 1 or real[-1] == ordered[-1] else "transposed")
    return found | {"unaligned"} if address % ALIGNMENT else found
