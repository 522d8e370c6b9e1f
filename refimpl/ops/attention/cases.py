"""What attention's spec names."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from scipy.special import bdtr, bdtrc

from refimpl.cases.distributions import Dims, Draft
from refimpl.cases.probing import Probe, Untestable, Wrong
from refimpl.cases.space import Recipe, Space
from refimpl.core.axes import Reading
from refimpl.core.dtypes import FORMATS, Array
from refimpl.core.errors import InvalidInput
from refimpl.ops.attention.reference import Rules

_OPERANDS = ("query", "key", "value")
_MOST_PROBES = 40
_UNLIKELY = 1e-10  # a keep rate that honest dropout reaches this rarely is wrong
_RATE_STEP = 1 / 256  # FlashAttention compares random bytes, so its keep rate is a multiple of this


def mask_or_causal(is_causal: bool, attn_mask: str | None) -> bool:
    return attn_mask is None or not is_causal


def groups_need_enable_gqa(enable_gqa: bool, G: int) -> bool:
    return enable_gqa or G == 1


def groups_need_heads(enable_gqa: bool, ndim: int) -> bool:
    return ndim >= 3 or not enable_gqa


def measure_heads(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """Write out the broadcasting of the leading axes, and note which operands it stretches."""
    shapes = {name: reading.shapes[name] for name in _OPERANDS}
    seen = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
    grouped = arguments["enable_gqa"]
    if min(map(len, shapes.values())) < 2 + grouped:
        raise InvalidInput(f"{seen}; each needs at least {2 + grouped} dimensions{' with enable_gqa=True' * grouped}.")
    own = 2 + grouped  # the dimensions that do not broadcast
    try:
        leading = np.broadcast_shapes(*(shape[:-own] for shape in shapes.values()))
    except ValueError:
        hint = "" if grouped else " For fewer key heads than query heads, pass enable_gqa=True."
        raise InvalidInput(f"{seen}; the axes before the last {own} must be equal or 1.{hint}") from None
    full = {name: (*leading, *shape[-own:]) for name, shape in shapes.items()}
    if grouped:
        heads = [full[name][-3] for name in _OPERANDS]
        if any(heads[0] % each if each else heads[0] for each in heads[1:]):
            raise InvalidInput(f"{seen}; the numbers of key and value heads must divide that of query heads.")
        full |= {name: (*leading, math.lcm(*heads[1:]), *shapes[name][-2:]) for name in _OPERANDS[1:]}
    reading.stretched |= {name for name in _OPERANDS if full[name] != shapes[name]}
    reading.shapes |= full


def check_dropout_mask(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    if 0 < facts["dropout_p"] < 1 and facts["dropout_mask"] is None:
        raise InvalidInput(
            f"dropout_p={facts['dropout_p']} needs dropout_mask, which is True where the kernel kept a probability."
        )


def shape_broadcasts(draft: Draft) -> None:
    """Give an operand a batch or head axis of size 1, as long as another still has the full size."""
    if "sinks" in draft.shapes and len(draft.shapes["query"]) == 2:  # no head axis means one head
        draft.shapes["sinks"] = (1,)
    for word, dims in (("batch", slice(None, -3)), ("heads", slice(-3, -2))):
        asked = [name for name in _OPERANDS if draft.recipe.get(f"layout:{name}") == f"broadcast:{word}"]
        kept = 1 if word == "heads" and draft.facts["enable_gqa"] else 2
        # A mask and dropout apply to the scores, which have the full size only if the queries or the keys have it.
        if "value" not in asked and ("attn_mask" in draft.shapes or draft.facts["dropout_p"]):
            kept = 1
        for name in [] if draft.recipe["same"] else asked[-kept:]:
            shape = list(draft.shapes[name])
            shape[dims] = [min(size, 1) for size in shape[dims]]
            draft.shapes[name] = tuple(shape)


def shift_scores(draft: Draft, keys: str, by: float) -> None:
    """Add to the scaled scores of some keys, through the first coordinate of every query and key."""
    q, k = draft.values["query"], draft.values["key"]
    scale = Rules(scale=draft.facts["scale"]).scale_for(q.shape[-1])
    if scale and q.size and k.size:
        length, position = k.shape[-2], np.arange(k.shape[-2])
        share = {
            "all": position >= 0,
            "last": position == length - 1,
            "first": position == 0,
            "rising": position / length,
        }
        root = math.sqrt(abs(by / scale))
        q[..., 0], k[..., 0] = root, math.copysign(root, by * scale) * share[keys]


def attention_sinks(draft: Draft, shape: Dims, dtype: str) -> Array:
    """A sink matters when it is near its rows' lse, and ordinary scores give one of about log S."""
    near = math.log(max(draft.facts["S"], 1)) + draft.rng.standard_normal(shape)
    return {"near": near, "high": near + 100, "low": near - 100}[draft.recipe["sink_level"]]


def attention_mask(draft: Draft, shape: Dims, dtype: str) -> Array:
    rng, (*_, rows, keys) = draft.rng, (1, 1, *shape)
    full, position = (*shape[:-2], rows, keys), np.arange(keys)
    patterns: dict[str, Callable[[], Any]] = {
        "random": lambda: rng.random(full) < 0.6,
        "nothing": lambda: np.ones(full, bool),
        "padding": lambda: position < rng.integers(1, max(keys, 1) + 1, (*full[:-2], 1, 1)),
        "whole rows": lambda: (
            (rng.random(full) < 0.8) & (np.arange(rows) % 3 != rng.integers(min(rows, 3) or 1))[:, None]
        ),
        "leading keys": lambda: position >= keys - rng.integers(1, keys // 8 + 2, (*full[:-1], 1)),
        "all but one": lambda: position == rng.integers(max(keys, 1), size=(*full[:-1], 1)),
    }
    visible = np.broadcast_to(patterns[draft.recipe["hidden"]](), full).reshape(shape)
    if dtype == "bool":
        return visible.copy()
    fill = draft.recipe["hidden_by"]
    return np.where(
        visible, rng.standard_normal(shape), -FORMATS[dtype].largest if fill == "finfo.min" else float(fill)
    )


def settle_dropout(space: Space, recipe: Recipe, pinned: Collection[str]) -> None:
    """Keep dropout to the cases in which `recover_dropout` can work."""
    if 0 < recipe["dropout_p"] < 1:
        if space.operator.is_backward or recipe["S"] > _MOST_PROBES * recipe["Ev"]:
            recipe["dropout_p"] = 0.0 if space.allows("dropout_p", 0.0) else recipe["dropout_p"]
        if recipe["layout:value"] in ("broadcast", "broadcast:last", "broadcast:all"):
            recipe["layout:value"] = "contiguous"
        recipe["same"] = ()


def recover_dropout(probe: Probe) -> dict[str, Any]:
    """Find which probabilities the kernel keeps, by calling it under the same seed with values that show them.

    Queries of zero make the probabilities equal, and values cut from an identity matrix copy Ev of them at a time to
    the output. Shapes and strides stay as they were, so a generator that counts elements draws the same numbers.
    """
    arguments = probe.arguments
    if not 0 < arguments["dropout_p"] < 1:
        return {}
    q, v, mask = arguments["query"], arguments["value"], arguments["attn_mask"]
    keys, width = v.shape[-2:]
    if not (q.size and v.size):
        return {"dropout_mask": np.array(True)}
    if keys > _MOST_PROBES * width:
        raise Untestable(f"dropout with more than {_MOST_PROBES} keys to each column of the values")
    flat = {"query": np.zeros_like(q), "key": np.zeros_like(arguments["key"])}
    if arguments["sinks"] is not None:
        flat["sinks"] = np.zeros_like(arguments["sinks"])
    if mask is not None and mask.dtype != bool:
        flat["attn_mask"] = np.where(mask == -np.inf, mask, np.zeros_like(mask))

    def shown(first: int) -> Array:
        columns = np.eye(keys, width, -first, v.dtype)
        return np.asarray(probe.call(flat | {"value": np.broadcast_to(columns, v.shape).copy()}) != 0)

    kept = np.concatenate([shown(first) for first in range(0, keys, width)], -1)[..., :keys]
    if (shown(0)[..., :keys] != kept[..., :width]).any():
        raise Untestable("dropout, as the kernel's random numbers do not follow torch.manual_seed")
    rules = Rules(**{name: arguments[name] for name in ("is_causal", "causal_align", "window_size")})
    bias = rules.bias(q.shape[-2], keys, None if mask is None else mask if mask.dtype == bool else mask != -np.inf)
    _check_rate(kept[np.broadcast_to(bias == 0, kept.shape)], 1 - arguments["dropout_p"])
    return {"dropout_mask": kept}


def _check_rate(kept: Array, rate: float) -> None:
    count, total = int(kept.sum()), kept.size
    if total and (
        bdtr(count, total, max(rate - _RATE_STEP, 0)) < _UNLIKELY
        or (count and bdtrc(count - 1, total, min(rate + _RATE_STEP, 1)) < _UNLIKELY)
    ):
        raise Wrong(
            f"dropout kept {count:,} of {total:,} probabilities ({count / total:.1%}); it should keep {rate:.1%}"
        )
