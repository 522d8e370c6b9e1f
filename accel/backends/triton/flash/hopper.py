"""Planning the Hopper kernels' launches. They take the same leading arguments as the portable ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.triton.flash import hopper_backward, hopper_forward, passes, portable_backward
from accel.backends.triton.flash.hopper_descriptors import TiledLaunch, tiles_of, tiles_of_pieces
from accel.backends.triton.flash.hopper_work import ROWS, Tiling, divisor
from accel.backends.triton.flash.operands import Form, Formed, Pattern, head_size, layout, unbroadcast
from accel.backends.triton.launching import Launch, multiprocessors

# By head size; found by search on an H200.
TILINGS = {
    "forward": {
        16: Tiling(4, 1, 64, 4, 2),
        32: Tiling(4, 1, 64, 4, 2),
        64: Tiling(2, 1, 128, 2, 2),
        128: Tiling(1, 2, 128, 2, 2, turns=True),
        256: Tiling(1, 2, 64, 2, 1, turns=True),
    },
    "query_gradient": {
        16: Tiling(2, 2, 64, 4, 2),
        32: Tiling(2, 2, 64, 4, 2),
        64: Tiling(3, 1, 64, 2, 1),
        128: Tiling(1, 2, 64, 4, 1, turns=True, in_registers=True),
    },
    "key_gradients": {
        16: Tiling(3, 1, 64, 4, 2),
        32: Tiling(3, 1, 64, 4, 2),
        64: Tiling(2, 1, 64, 4, 2),
        128: Tiling(1, 2, 64, 2, 2),
    },
    "all_gradients": {
        64: Tiling(1, 2, 64, 4, 2, turns=True, adder=72),
        128: Tiling(1, 2, 64, 2, 1, adds_by_tma=True),
        256: Tiling(1, 2, 64, 2, 1, shares_keys=True),
    },
}
# A mask needs shared memory, and both it and dropout need registers.
CROWDED_TILINGS = {
    "forward": {
        16: Tiling(3, 1, 64, 3, 2),
        32: Tiling(3, 1, 64, 3, 2),
        64: Tiling(3, 1, 64, 2, 1),
        128: Tiling(1, 2, 64, 3, 1, turns=True),
    },
    "query_gradient": {
        16: Tiling(3, 1, 64, 3, 2),
        32: Tiling(3, 1, 64, 3, 2),
        64: Tiling(2, 1, 64, 3, 1),
        128: Tiling(1, 2, 64, 2, 1, turns=True, in_registers=True),
    },
    "key_gradients": {
        16: Tiling(2, 1, 64, 4, 2),
        32: Tiling(2, 1, 64, 4, 2),
        64: Tiling(2, 1, 64, 3, 1),
        128: Tiling(1, 2, 64, 2, 1),
    },
    "all_gradients": {64: Tiling(1, 2, 64, 3, 1, adder=72)},
}
_TILINGS_TO_96 = {  # for head sizes that are padded to 128
    "forward": Tiling(1, 2, 128, 2, 2, turns=True, is_padded=True),
    "all_gradients": Tiling(1, 2, 64, 2, 1, is_padded=True),
}
# Queries and keys, by head size. With fewer, clearing and rounding the sums of dQ cost more than two products do.
FEWEST_TO_ADD = {64: 768, 128: 2048, 256: 0}
_MOST_DIFFERENCE = 2**-8  # in `check`, as a share of the largest value: eight float16 roundings


class Call(NamedTuple):
    """What a plan depends on."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    sums: Form
    pattern: Pattern

    def tiling(self, name: str) -> Tiling | None:
        size = head_size(self.q, self.v)
        is_roomy = self.mask is None and (not self.pattern.dropout or (name, size) == ("all_gradients", 128))
        if is_roomy and name in _TILINGS_TO_96 and size == 128 and max(self.q.shape[3], self.v.shape[3]) <= 96:
            return _TILINGS_TO_96[name]
        return (TILINGS if is_roomy else CROWDED_TILINGS)[name].get(size)


def takes(call: Call, name: str, *others: Tensor) -> bool:
    """Whether there is a kernel of that name for the call. The TMA needs operands that are not empty or broadcast."""
    operands = call.q, call.k, call.v, *others
    return (
        call.q.element_size() == 2
        and (call.mask is None or (call.mask.dtype == call.q.dtype and not call.pattern.cap))
        and call.tiling(name) is not None
        and all(size == 1 or (size and step) for x in operands for size, step in zip(x.shape, x.stride()))
        and (name != "all_gradients" or min(call.pattern[:2]) >= FEWEST_TO_ADD[head_size(call.q, call.v)])
    )


def plan_forward(call: Call, out: Form) -> Callable[..., None]:
    launch = _launch("forward", call, (call.q, out), (call.k, call.v))
    return lambda q, k, v, out, sums, mask, sinks, words, *_: launch(sums, sinks, words, q, out, k, v, _tall(mask))


def plan_query_gradient(call: Call, g: Tensor, dq: Form) -> Callable[..., None]:
    launch = _launch("query_gradient", call, (call.q, g, dq), (call.k, call.v))
    return lambda q, k, v, g, sums, deltas, dq, d_mask, mask, words, *_: launch(
        sums, deltas, words, q, g, dq, k, v, _tall(mask)
    )


def plan_key_gradients(call: Call, g: Tensor, dk: Form, dv: Form) -> Callable[..., None]:
    launch = _launch("key_gradients", call, (call.k, call.v, dk, dv), (call.q, g, *_lines(call)))
    return lambda q, k, v, g, sums, deltas, dk, dv, mask, words, *_: launch(
        sums, words, None, k, v, dk, dv, q, g, sums, deltas, _tall(mask)
    )


def plan_all_gradients(call: Call, g: Tensor, dq: Form, dk: Form, dv: Form) -> Callable[..., None]:
    """The result takes q, k, v, g, sums, deltas, dq, dk, dv, the mask and dropout's words."""
    (_, heads, queries, _), size = call.q.shape, head_size(call.q, call.v)
    rows = _rows_of_pieces(call.q)
    launch = _launch("all_gradients", call, (call.k, call.v, dk, dv), (call.q, g, *_lines(call)))
    fixed = layout(dq), heads, queries, call.pattern.scale, size
    finish = Launch(portable_backward.round_pieces, rows // ROWS.value, *fixed)

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, sums: Tensor, deltas: Tensor, *rest: Any) -> None:
        (dq, dk, dv, mask, words), pieces = rest, sums.new_zeros(rows * size)
        launch(sums, words, pieces, k, v, dk, dv, q, g, sums, deltas, _tall(mask))
        finish(pieces, dq)

    return run


def _rows_of_pieces(q: Tensor) -> int:
    return q.shape[:2].numel() * (q.shape[2] + -q.shape[2] % int(ROWS.value))


def _has_one_row(mask: Tensor) -> bool:
    return mask.shape[2] == 1 or not mask.stride(2)


def _tall(mask: Tensor | None) -> Tensor | None:
    """A row that all queries share is copied to fill a tile. Reading it for each would crowd one line of the cache."""
    if mask is None or not _has_one_row(mask):
        return mask
    return unbroadcast(mask).expand(-1, -1, ROWS.value, -1).clone(memory_format=torch.contiguous_format)


def _lines(call: Call) -> list[Form]:
    """The rows' sums and their deltas, each with a line for every plane of every head."""
    (planes, batch, heads, queries), step = call.sums.shape, call.sums.strides[2]
    return [Form((count * batch * heads, queries), (step, 1), call.sums.dtype) for count in (planes, 1)]


def _launch(name: str, call: Call, owned: Sequence[Formed], streamed: Sequence[Formed]) -> Launch:
    q, k, v, mask, sums, pattern = call
    tiling, size, by_keys = call.tiling(name), head_size(q, v), name.endswith("gradients")
    assert tiling
    kernel = getattr(hopper_forward if name == "forward" else hopper_backward, "key_gradients" if by_keys else name)
    own, other, band = (k, q, (-pattern.last, -pattern.first)) if by_keys else (q, k, (pattern.first, pattern.last))
    per_head, room = -(-own.shape[2] // (tiling.owners * ROWS.value)), multiprocessors(q) * tiling.programs
    blocks = own.shape[:2].numel() * per_head
    paired = int(pattern.is_banded and blocks > room)
    sizes = sums.strides[2], own.shape[1], q.shape[1] // k.shape[1], own.shape[2], other.shape[2]
    work = *sizes, *band, blocks, paired, divisor(per_head), divisor(own.shape[1])
    fixed = (
        *work,
        q.shape[:2].numel(),
        int(mask is None or not _has_one_row(mask)),
        pattern.scale,
        *pattern.keeping,
        tiling,
    )
    leaving = 64 if tiling.shares_keys else min(size, 128)  # columns at a time, of the results, which are still forms
    tiles = [tiles_of(x, ROWS.value, leaving if isinstance(x, Form) else size) for x in owned]
    tiles += [tiles_of(x, tiling.step, size) for x in streamed]
    if tiling.adds_by_tma:
        tiles.insert(0, tiles_of_pieces(_rows_of_pieces(q) * size))
    block = (tiling.step, ROWS.value) if by_keys else (ROWS.value, tiling.step)
    tall = _tall(mask)
    of_mask = None if tall is None else tiles_of(tall.expand(*q.shape[:2], -1, -1), *block)
    settings = {"num_warps": 4, "maxnreg": tiling.launch_registers, "enable_fp_fusion": False}
    return TiledLaunch([*tiles, of_mask], kernel, min(room, blocks + paired >> paired), *fixed, **settings)


def check() -> None:
    """Raise unless the kernels agree with the portable ones, forward and backward. `compat` calls this."""
    short, long = (300, 700), (max(FEWEST_TO_ADD.values()) + 50,) * 2
    calls = [*((size, short, False) for size in TILINGS["forward"]), (64, short, True)]
    calls += [(size, long, False) for size in (*TILINGS["all_gradients"], 96)]
    for seed in range(2):  # through Triton, then directly
        for size, (queries, keys), is_crowded in calls:
            torch.manual_seed(seed)
            pattern = Pattern(queries, keys, -100, 500, size**-0.5, dropout=0.25 * is_crowded)
            # More blocks than programs, and early keys so large that the forward has to do their tile again.
            q, g = torch.randn(2, 2, 48 if queries < 999 else 12, queries, size, dtype=torch.float16, device="cuda")
            k, v = torch.randn(2, 2, q.shape[1] // 2, keys, size, dtype=torch.float16, device="cuda")
            k[:, :, :20] *= 9
            mask = q.new_zeros(1, 1, queries, keys).normal_(0, int(is_crowded))
            found = _results(q, k, v, g, mask if is_crowded else None, pattern)
            expected = _results(q, k, v, g, mask.float(), pattern)  # only the portable kernels take that dtype
            for name, ours, theirs in zip(("the output", "dQ", "dK", "dV"), found, expected):
                if not (ours - theirs).abs().max() <= _MOST_DIFFERENCE * theirs.abs().max():
                    raise ArithmeticError(f"{name} differs from the portable kernels' at head size {size}")


def _results(q: Tensor, k: Tensor, v: Tensor, g: Tensor, mask: Tensor | None, pattern: Pattern) -> list[Tensor]:
    torch.manual_seed(0)
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out, _ = passes.attend(q, k, v, mask, pattern)
    return [x.float() for x in (out, *torch.autograd.grad(out, (q, k, v), g))]
