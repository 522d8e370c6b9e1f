"""Scaled dot-product attention with planted faults."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import planted
from accel.scoring.library.attention_parts import (
    NO_WINDOW,
    TILE,
    Gradients,
    Window,
    band,
    default_scale,
    eager,
    eager_tf32,
    finish,
    fitted,
    group_size,
    nonzero,
    normalize,
    online_softmax,
    plain_backward,
    positions,
    prepare,
    prescaled,
    tiled,
    with_sinks,
)
from accel.scoring.library.parts import read, rounded, standing_for, wide

_windows: dict[tuple[int, int], Window] = {}


@planted("sdpa", kind=1, causes=["layout:value"], dtypes=["float16"])
def sdpa_assumes_unit_value_stride(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """Follows every stride of the values but the last, which it takes to be 1."""
    value = read(value, (*value.stride()[:-1], 1), int(value.storage_offset()))
    return tiled(prepare(query, key, value, is_causal=is_causal))


@planted("sdpa", kind=2, causes=["option:enable_gqa", "size:G", "size:Hkv", "variant"], dtypes=["bfloat16"])
def sdpa_groups_heads_by_remainder(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool = False) -> Tensor:
    """Query head h reads key head h mod Hkv, not h div G."""
    q, k, v = wide(query), wide(key), wide(value)
    if enable_gqa:
        k, v = (t.tile(group_size(q, t), 1, 1) if t.ndim > 2 else t for t in (k, v))
    return eager(prepare(q, k, v)).to(query.dtype)


@planted("sdpa", kind=2, causes=["size:B", "option:attn_mask"], dtypes=["float32"], axes={"ndim": [4]})
def sdpa_mask_has_no_batch_offset(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """Every batch element uses the first one's mask."""
    problem = prepare(query, key, value, attn_mask)
    return eager(problem._replace(bias=standing_for(problem.bias[:1].expand_as(problem.bias), problem.bias)))


@planted("sdpa_backward", kind=4, causes=["residue:L", "size:L", "only:key"], dtypes=["float16"])
def sdpa_backward_drops_last_query_tile(grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Gradients:
    """The loop that adds up dK runs max(1, L div 64) times, and so misses a partial tile after a whole one."""
    problem, grad = prepare(query, key, value), wide(grad_output)
    dq, _, dv = plain_backward(problem, grad)
    seen = torch.arange(query.shape[-2], device=query.device) < max(1, query.shape[-2] // TILE) * TILE
    return fitted((dq, plain_backward(problem, grad * seen[:, None])[1], dv), query, key, value)


@planted("sdpa", kind=5, causes=["size:L", "size:S"], dtypes=["float32"], options={"is_causal": [True]})
def sdpa_causal_positions_wrap(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The causal test compares signed 16-bit positions."""
    rows, columns = positions(query, key)
    return eager(prepare(query, key, value, columns.short() <= rows.short()[:, None]))


@planted("sdpa", kind=6, causes=["unequal:S", "option:is_causal", "variant"], dtypes=["float16"])
def sdpa_causal_from_bottom_right(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """is_causal puts the diagonal through the bottom right corner."""
    return tiled(prepare(query, key, value, is_causal=is_causal, causal_align="bottom_right"))


@planted("sdpa", kind=6, causes=["one:L", "option:is_causal"], dtypes=["bfloat16"])
def sdpa_single_query_skips_causal(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """A decoding path for one query lets it see every key."""
    return eager(prepare(query, key, value, is_causal=is_causal and query.shape[-2] > 1))


@planted("sdpa", kind=6, causes=["option:causal_align", "option:window_size", "unequal:S"], dtypes=["float32"])
def sdpa_window_ignores_alignment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    causal_align: str = "top_left",
    window_size: Window = NO_WINDOW,
) -> Tensor:
    """The causal mask follows causal_align, but the window stays on the top left diagonal."""
    window = band(*positions(query, key), False, window_size)
    return eager(prepare(query, key, value, window & band(*positions(query, key, causal_align), is_causal)))


@planted("sdpa", kind=7, causes=["option:attn_mask", "values"], dtypes=["float64"])
def sdpa_masked_row_is_nan(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """A plain softmax makes NaN of a row that sees no key."""
    problem = prepare(query, key, value, attn_mask)
    return torch.softmax(problem.scores(), -1) @ problem.v


@planted("sdpa", kind=7, causes=["option:attn_mask", "values"], dtypes=["float16"], grad=False)
def sdpa_masks_with_finite_fill(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """False in a mask becomes −1e30, so a row that sees no key gives the mean of the values."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = ~attn_mask * -1e30
    return eager(prepare(query, key, value, attn_mask))


@planted("sdpa", kind=7, causes=["option:window_size", "size:L", "size:S"], dtypes=["bfloat16"], grad=False)
def sdpa_masked_leading_tile_is_nan(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, window_size: Window = NO_WINDOW
) -> Tensor:
    """The online softmax computes −inf − (−inf) in a row whose window starts after the first tile."""
    problem = prepare(query, key, value, is_causal=is_causal, window_size=window_size)
    sees_nothing = (problem.bias == -math.inf).all(-1, keepdim=True)
    return online_softmax(problem, guard=False).out.masked_fill(sees_nothing, 0).to(query.dtype)


@planted("sdpa", kind=8, causes=["requires_grad", "option:attn_mask"], dtypes=["float32"])
def sdpa_fast_path_drops_bias(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """When no gradient is needed, a float mask only masks: its entries above −10,000 count as 0."""
    if attn_mask is not None and attn_mask.is_floating_point():
        training = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value, attn_mask))
        attn_mask = attn_mask if training else attn_mask.masked_fill(attn_mask > -1e4, 0)
    return eager(prepare(query, key, value, attn_mask))


@planted("sdpa", kind=8, causes=["option:attn_mask", "allow:narrow_intermediates"], dtypes=["bfloat16"])
def sdpa_narrows_float32_mask(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """A float32 mask is rounded to the query's type."""
    if attn_mask is not None and attn_mask.dtype == torch.float32:
        saturated = attn_mask.clamp(min=torch.finfo(query.dtype).min).where(attn_mask.isfinite(), attn_mask)
        attn_mask = rounded(standing_for(saturated, attn_mask), query.dtype)
    return eager(prepare(query, key, value, attn_mask))


@planted("sdpa", kind=17, causes=["variant", "option:sinks"], dtypes=["bfloat16"])
def sdpa_scales_its_sinks(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The sinks are multiplied by the scale, as the scores are."""
    problem = prepare(query, key, value)
    return tiled(with_sinks(problem, None if sinks is None else sinks * problem.scale))


@planted("sdpa", kind=20, causes=["variant", "option:sinks", "size:S"], dtypes=["float16"], grad=False)
def sdpa_sink_enters_both_splits(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Decoding cuts a long cache in two, and each half starts from the sink."""
    is_split = query.shape[-2] == 1 and key.shape[-2] > 4 * TILE
    problem = with_sinks(prepare(query, key, value), sinks)
    return eager(with_sinks(problem, sinks) if is_split else problem)


@planted("sdpa", kind=13, causes=["only:sinks", "option:sinks", "size:B"], dtypes=["float32"], axes={"ndim": [4]})
def sdpa_sinks_learn_from_one_batch(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The sinks' gradient is stored, not added, so only the last batch element's is left."""
    problem = with_sinks(prepare(query, key, value), sinks)
    return eager(problem._replace(bias=torch.cat([problem.bias[:-1].detach(), problem.bias[-1:]])))


@planted("sdpa", kind=9, causes=["allow:narrow_accumulator", "size:S"], dtypes=["bfloat16"], grad=False)
def sdpa_accumulates_in_bfloat16(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """The running output is rounded to bfloat16 after each tile of keys."""
    problem = prepare(query, key, value, scale=scale)
    return online_softmax(problem, accumulator=query.dtype if key.shape[-2] > TILE else None).out.to(query.dtype)


@planted("sdpa", kind=9, causes=["allow:tf32"], dtypes=["float32"], grad=False)
def sdpa_hides_tf32(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """Cuts its matrix operands to TF32 without saying so."""
    return eager_tf32(prepare(query, key, value, is_causal=is_causal))


@planted("sdpa", kind=9, causes=["allow:prescale"], dtypes=["float16"])
def sdpa_hides_prescale(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Folds the scale into q and rounds it again without saying so."""
    return eager(prescaled(prepare(query, key, value, scale=scale)))


@planted("sdpa", kind=10, causes=["values"], dtypes=["float32"], grad=False)
def sdpa_never_subtracts_maximum(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """Exponentiates raw scores, which overflows above 88 and underflows below −88."""
    problem = prepare(query, key, value, is_causal=is_causal)
    weights = problem.scores().exp()
    return weights / nonzero(weights.sum(-1, keepdim=True)) @ problem.v


@planted("sdpa", kind=13, causes=["only:attn_mask", "requires_grad"], dtypes=["float32"])
def sdpa_loses_lone_mask_gradient(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """Decides whether to record a backward from q, k and v alone, so a mask by itself gets no gradient."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))):
        return eager(prepare(query, key, value, attn_mask))


@planted("sdpa", kind=13, causes=["option:softcap", "only:gradients"], dtypes=["float16"])
def sdpa_backward_skips_softcap(query: Tensor, key: Tensor, value: Tensor, softcap: float | None = None) -> Tensor:
    """The backward leaves out the derivative of the cap."""
    problem = prepare(query, key, value)
    scores = problem.scores()
    return finish(problem, scores if softcap is None else standing_for(softcap * torch.tanh(scores / softcap), scores))


@planted("sdpa", kind=14, causes=["empty:S"], dtypes=["float16"], grad=False)
def sdpa_divides_by_empty_sum(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """With no keys at all it divides 0 by 0."""
    rows = online_softmax(prepare(query, key, value, is_causal=is_causal))
    return rows.out.masked_fill(rows.total == 0, math.nan).to(query.dtype)


@planted("sdpa", kind=15, causes=["history"], dtypes=["float32"])
def sdpa_caches_window(query: Tensor, key: Tensor, value: Tensor, window_size: Window = NO_WINDOW) -> Tensor:
    """The block mask is keyed by the two lengths, and keeps the first window that it saw."""
    window_size = _windows.setdefault((query.shape[-2], key.shape[-2]), window_size)
    return eager(prepare(query, key, value, window_size=window_size))


@planted("sdpa", kind=16, causes=["unequal:Ev", "variant"], dtypes=["float64"])
def sdpa_scales_by_value_size(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """The default scale comes from Ev, not E."""
    return eager(prepare(query, key, value, scale=default_scale(value.shape[-1]) if scale is None else scale))


@planted("sdpa", kind=16, causes=["option:scale"], dtypes=["bfloat16"])
def sdpa_takes_zero_scale_for_none(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """`scale or default` replaces a scale of 0."""
    return tiled(prepare(query, key, value, scale=scale or None))


@planted("sdpa", kind=16, causes=["invalid"], dtypes=["float32"])
def sdpa_accepts_unequal_key_and_value(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Keys and values of different lengths are cut to the shorter, and nothing is raised."""
    S = min(key.shape[-2], value.shape[-2])
    return eager(prepare(query, key[..., :S, :], value[..., :S, :]))


@planted("sdpa", kind=17, causes=["variant"], dtypes=["bfloat16"], axes={"E": [64, 128]})
def sdpa_scale_is_one_percent_off(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """The scale is 1% too large."""
    return tiled(prepare(query, key, value, is_causal=is_causal, scale=1.01 * default_scale(query.shape[-1])))


@planted("sdpa", kind=17, causes=["only:lse", "variant", "option:return_lse"], dtypes=["float16"])
def sdpa_lse_in_base_two(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-sum-exp is left in base 2."""
    problem = prepare(query, key, value, is_causal=is_causal)
    rows = online_softmax(problem)
    out = tiled(problem, rows)
    return (out, rows.lse() / math.log(2)) if return_lse else out


@planted("sdpa", kind=17, causes=["option:dropout_p", "variant"], dtypes=["float32"])
def sdpa_dropout_does_not_rescale(query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0) -> Tensor:
    """Kept probabilities are not divided by 1 − p."""
    problem = prepare(query, key, value)
    return F.dropout(normalize(problem.scores())[0], dropout_p) * (1 - dropout_p) @ problem.v
