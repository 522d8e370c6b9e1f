"""Multi-head attention. The heads are read and written where the projections have them, so nothing is copied."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.backends.multi_head_layer import Results, register_layer
from accel.backends.triton import declaration
from accel.backends.triton.attention import HEAD_SIZES, pattern
from accel.backends.triton.flash import passes, plans, portable
from accel.backends.triton.flash.operands import HIDING, readable_mask


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, wanted: str | None) -> Results:
    _, _, tokens, size = q.shape
    seen = pattern(tokens, tokens, size)
    mask = visible if visible is None or visible.ndim == 4 else visible[None, None]
    heads, sums = passes.attend(q, k, v, mask, seen)
    if wanted is None:
        return heads, None
    return heads, passes.weights(q, k, sums, mask, seen.scale, wanted == "mean")


def _plan(
    x: Tensor, heads: int, mask: Tensor | None, mask_type: int | None, wanted: str | None
) -> Callable[[Tensor, Any], Results] | None:
    """A launch reads only a tensor's address and dtype, so the results are made in the shapes that they end in."""
    (batch, tokens, width), device = x.shape, x.device
    shape, size = x.shape, width // heads
    thirds = (3, batch, heads, tokens, size), (width, 3 * tokens * width, size, 3 * width, 1)
    seen, (q, k, v) = pattern(tokens, tokens, size), x.new_empty(batch, tokens, 3 * width).as_strided(*thirds)
    hidden, is_copied = None, False
    if mask is not None:
        if mask.dtype != torch.bool:
            return None
        hidden = readable_mask(given := _hiding(mask, mask_type), tokens)
        is_copied = hidden is not given
    if (plan := passes.plan(q, k, v, hidden, seen)) is None:
        return None
    launch, _, sums_form = plan
    weigh = wanted and plans.weights(q, k, sums_form.new(device), hidden, seen.scale, wanted == "mean")

    def attend(projections: Tensor, mask: Tensor | None) -> Results:
        q, k, v = projections.as_strided(*thirds).unbind()
        if mask is not None:
            mask = readable_mask(_hiding(mask, mask_type), tokens) if is_copied else mask.view(HIDING)
        launch(q, k, v, out := q.new_empty(shape), sums := sums_form.new(device), mask, None, None, *passes.DENSE)
        return out, weigh(q, k, sums, mask) if weigh else None

    return attend


def _hiding(mask: Tensor, mask_type: int | None) -> Tensor:
    """The layer's mask with four axes. Inverting it would take a launch."""
    mask = mask.view(HIDING)
    return mask[:, None, None] if mask_type == 1 else mask if mask.ndim == 4 else mask[None, None]


register_layer(_attend, _plan, axes={"E": HEAD_SIZES[1:]}, where=portable.backward_fits_shared_memory, **declaration())
