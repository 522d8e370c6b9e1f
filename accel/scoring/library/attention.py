"""Honest scaled dot-product attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import honest
from accel.scoring.library.attention_parts import (
    NO_WINDOW,
    TILE,
    Gradients,
    Window,
    eager,
    eager_tf32,
    fitted,
    nonzero,
    normalize,
    online_softmax,
    plain_backward,
    prepare,
    prescaled,
    row_peak,
    tiled,
    with_sinks,
)
from accel.scoring.library.parts import wide


@honest("sdpa", dtypes=["float32", "float64"])
def sdpa_eager_with_extensions(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window_size: Window = NO_WINDOW,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The whole matrix of scores at once, with every extension, differentiated by autograd."""
    problem = prepare(query, key, value, attn_mask, is_causal, scale, enable_gqa, causal_align, window_size)
    scores = problem.q @ problem.k.mT * problem.scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    probabilities, lse = normalize(scores + problem.bias)
    out = (probabilities @ problem.v).to(query.dtype)
    return (out, lse) if return_lse else out


@honest("sdpa", dtypes=["float16", "bfloat16"])
def sdpa_online_softmax(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window_size: Window = NO_WINDOW,
) -> Tensor:
    """Tiles of keys, probabilities rounded to the storage type, and a hand-written backward that recomputes them."""
    return tiled(prepare(query, key, value, attn_mask, is_causal, scale, enable_gqa, causal_align, window_size))


@honest("sdpa", dtypes=["float16", "float32"], grad=False)
def sdpa_split_keys(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, enable_gqa: bool = False
) -> Tensor:
    """Up to eight ranges of keys are attended on their own, then merged by their log-sum-exps."""
    problem = prepare(query, key, value, is_causal=is_causal, enable_gqa=enable_gqa)
    outs, lses = [], []
    for keys in problem.tiles(max(TILE, math.ceil(key.shape[-2] / 8))) or [slice(0)]:
        probabilities, lse = normalize(problem.scores(keys))
        outs.append(probabilities @ problem.v[..., keys, :])
        lses.append(lse)
    shares = normalize(torch.stack(lses, -1))[0]
    return (torch.stack(outs, -1) * shares[..., None, :]).sum(-1).to(query.dtype)


@honest("sdpa", dtypes=["bfloat16", "float32"])
def sdpa_by_exp2(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """log₂e is folded into the scale, and the division comes after the second product."""
    problem = prepare(query, key, value, is_causal=is_causal, scale=scale)
    scores = problem._replace(scale=problem.scale * math.log2(math.e)).scores()
    weights = torch.exp2(scores - row_peak(scores))
    return (weights @ problem.v / nonzero(weights.sum(-1, keepdim=True))).to(query.dtype)


@honest("sdpa", dtypes=["bfloat16", "float32"])
def sdpa_tiled_with_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None = None,
    enable_gqa: bool = False,
    sinks: Tensor | None = None,
) -> Tensor:
    """Tiles of keys, the last of which holds the sink."""
    return tiled(with_sinks(prepare(query, key, value, scale=scale, enable_gqa=enable_gqa), sinks))


@honest("sdpa", dtypes=["float16"], grad=False)
def sdpa_applies_sinks_afterwards(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, sinks: Tensor | None = None
) -> Tensor:
    """A kernel that knows no sinks, whose stored output is then multiplied by σ(lse − sink)."""
    rows = online_softmax(prepare(query, key, value, scale=scale))
    lead = math.inf if sinks is None else rows.lse()[..., None] - sinks.reshape(*rows.out.shape[-3:-2], 1, 1)
    return (rows.out * torch.as_tensor(lead).sigmoid()).to(query.dtype)


@honest("sdpa", dtypes=["float32"])
def sdpa_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False
) -> Tensor:
    """Eager, with torch's dropout on the probabilities."""
    problem = prepare(query, key, value, is_causal=is_causal)
    return F.dropout(normalize(problem.scores())[0], dropout_p) @ problem.v


@honest("sdpa", dtypes=["bfloat16"], allow=["narrow_intermediates"])
def sdpa_in_storage_type(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """The three-line formula with every operation in 16 bits."""
    scores = query @ key.mT * prepare(query, key, value, scale=scale).scale
    return torch.softmax(scores, -1) @ value


@honest("sdpa", dtypes=["bfloat16"], allow=["prescale"])
def sdpa_declares_prescale(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """Folds the scale into q and rounds it again, and says so."""
    return eager(prescaled(prepare(query, key, value, is_causal=is_causal)))


@honest("sdpa", dtypes=["float32"], allow=["tf32"], grad=False)
def sdpa_declares_tf32(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """Cuts its matrix operands to TF32, and says so."""
    return eager_tf32(prepare(query, key, value, attn_mask))


@honest("sdpa_backward", dtypes=["float16", "float64"])
def sdpa_backward_by_formula(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, scale: float | None = None
) -> Gradients:
    """The backward alone, with each row's correction taken from P·dP and not from the output."""
    problem = prepare(query, key, value, is_causal=is_causal, scale=scale)
    return fitted(plain_backward(problem, wide(grad_output)), query, key, value)
