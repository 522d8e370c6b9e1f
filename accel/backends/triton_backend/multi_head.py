"""Multi-head attention. The heads are read and written where the projections have them, so nothing is copied."""

from torch import Tensor

from accel.backends.multi_head_layer import register_layer
from accel.backends.triton_backend import declaration
from accel.backends.triton_backend.attention import HEAD_SIZES, pattern
from accel.backends.triton_backend.flash import passes


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, wanted: str | None
) -> tuple[Tensor, Tensor | None]:
    _, _, tokens, size = q.shape
    seen = pattern(tokens, tokens, size)
    mask = visible if visible is None or visible.ndim == 4 else visible[None, None]
    heads, sums = passes.attend(q, k, v, mask, seen)
    if wanted is None:
        return heads, None
    weights = passes.weights(q.detach(), k.detach(), sums, mask, seen.scale, wanted == "mean")
    return heads, weights[:, 0] if wanted == "mean" else weights


register_layer(_attend, axes={"E": HEAD_SIZES[1:]}, **declaration())
