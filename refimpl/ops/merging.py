"""Merging the results of attention over two disjoint sets of keys."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.operands import stored, value_of
from refimpl.cases.distributions import Draft
from refimpl.core.dtypes import Array, round_to
from refimpl.core.operators import UPSTREAM
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.softmaxes import row_log_sums, softmax


class MergeGradients(NamedTuple):
    out_a: Array
    lse_a: Array
    out_b: Array
    lse_b: Array


@reference
def merge_attention_states(out_a: Array, lse_a: Array, out_b: Array, lse_b: Array) -> tuple[Array, Array]:
    """Attention over two sets of keys, from the output (…, E) and the natural log-sum-exp (…) of each.

        lse = log(exp(a) + exp(b)),  out = exp(a − lse) · out_a + exp(b − lse) · out_b

    A part with an lse of −inf is empty, and its output is not read. Two such parts give 0 and −inf.

    >>> merge_attention_states([[1.0]], [0.0], [[np.nan]], [-np.inf])
    (array([[1.]]), array([0.]))
    """
    (share_a, a), (share_b, b) = _parts(out_a, lse_a, out_b, lse_b)
    return share_a * a + share_b * b, row_log_sums(np.stack([lse_a, lse_b], -1))


@reference
def merge_attention_states_backward(
    grad_output: list[Array], out_a: Array, lse_a: Array, out_b: Array, lse_b: Array
) -> MergeGradients:
    """The gradients of `merge_attention_states`, from g and h, those of its two results. With w = exp(a − lse):

        dout_a = w g,  dlse_a = w · (⟨g, out_a⟩ − ⟨g, out⟩ + h)

    >>> merge_attention_states_backward([[[1.0]], [0.0]], [[1.0]], [0.0], [[3.0]], [0.0]).lse_a
    array([-0.5])
    """
    g, of_lse = grad_output
    parts = _parts(out_a, lse_a, out_b, lse_b)
    mean = (g * stored(parts[0][0] * parts[0][1] + parts[1][0] * parts[1][1])).sum(-1)
    pairs = ((share * g, share[..., 0] * ((g * out).sum(-1) - mean + of_lse)) for share, out in parts)
    return MergeGradients(*(gradient for pair in pairs for gradient in pair))


def _parts(out_a: Array, lse_a: Array, out_b: Array, lse_b: Array) -> list[tuple[Array, Array]]:
    """Each part's share of the whole, and its output."""
    sums = np.stack([lse_a, lse_b], -1)
    is_empty = value_of(sums) == -np.inf
    shares = np.where(is_empty, 0.0, softmax(np.where(is_empty.all(-1, keepdims=True), 0.0, sums)))
    outputs = enumerate((out_a, out_b))
    return [(shares[..., i, None], np.where(is_empty[..., i, None], 0.0, out)) for i, out in outputs]


# What the spec names.


def empty_parts(draft: Draft, both: bool = False, holding: float = 0.0) -> None:
    """A third of the rows lack each part."""
    lacking = draft.rng.integers(3, size=draft.shapes["lse_a"])
    is_repeated = any(value.startswith("broadcast") for knob, value in draft.recipe.items() if "layout:" in knob)
    for i, part in enumerate("" if is_repeated else "ab"):
        is_empty = (lacking == i) | (both & (lacking == 2))
        draft.values[f"lse_{part}"] = np.where(is_empty, -np.inf, draft.values[f"lse_{part}"])
        draft.values[f"out_{part}"] = np.where(is_empty[..., None], holding, draft.values[f"out_{part}"])


def round_upstream(draft: Draft) -> None:
    """Autograd casts the gradient of the lse to its dtype."""
    if upstream := draft.values.get(UPSTREAM):
        upstream[1] = round_to(round_to(upstream[1], draft.dtypes[UPSTREAM]), draft.dtypes["lse_a"])


# Wrong merges.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    if op.endswith("_backward"):
        return
    a, b = arguments["lse_a"], arguments["lse_b"]

    def in_base_two() -> tuple[Array, Array]:
        out, lse = compute(lse_a=a * math.log(2), lse_b=b * math.log(2))
        return out, lse / math.log(2)

    yield "a merge in which the log-sum-exp is in base 2", in_base_two
    yield "the two parts' shares swapped", lambda: compute(lse_a=b, lse_b=a)
    yield "the larger lse in the place of their sum's", lambda: (compute()[0], np.maximum(a, b))
    yield "the plain mean of the two outputs", lambda: ((arguments["out_a"] + arguments["out_b"]) / 2, compute()[1])
