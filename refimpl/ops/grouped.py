"""Grouped matrix products, as the experts of a mixture make them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.operands import unspecified
from refimpl.cases.distributions import Dims, Draft
from refimpl.core.arrays import pairwise_sum
from refimpl.core.axes import Reading
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.products import addmm

# By the two factors' numbers of dimensions: what the groups divide, and its axis.
FORMS = {(2, 3): "rows", (3, 3): "batch", (2, 2): "terms", (3, 2): "columns"}
_CUT_AXES = {"rows": "M", "terms": "K", "columns": "N"}
_TILE = 16


class GroupedGradients(NamedTuple):
    mat_a: Array
    mat_b: Array
    bias: Array | None


@reference
def grouped_mm(
    mat_a: Array, mat_b: Array, *, offs: Array | None = None, bias: Array | None = None, out_dtype: str | None = None
) -> Array:
    """A product for each of G groups. `offs` holds each group's end along the axis that the groups divide.

        (M, K) by (G, K, N) → (M, N):        each group of rows meets its own matrix
        (G, M, K) by (K, N) → (M, N):        each group of columns does
        (M, K) by (K, N) → (G, M, N):        each group of terms is added up alone
        (G, M, K) by (G, K, N) → (G, M, N):  a batch, with no offsets

    Groups may be empty. Rows or columns past the last end may hold anything, and here they are 0.

    >>> grouped_mm([[1.0], [1.0], [1.0]], [[[2.0]], [[3.0]]], offs=[1, 3]).ravel()
    array([2., 3., 3.])
    """
    return _product(mat_a, mat_b, offs, bias)


@reference
def grouped_mm_backward(
    grad_output: Array,
    mat_a: Array,
    mat_b: Array,
    *,
    offs: Array | None = None,
    bias: Array | None = None,
    out_dtype: str | None = None,
) -> GroupedGradients:
    """The gradients of `grouped_mm`, which are grouped products themselves.

        dA = g Bᵀ,  dB = Aᵀ g

    >>> grouped_mm_backward(np.ones((3, 1)), np.ones((3, 1)), [[[2.0]], [[3.0]]], offs=[1, 3]).mat_b.ravel()
    array([1., 2.])
    """
    g, of_bias = grad_output, None
    if bias is not None:
        of_bias = pairwise_sum(g, 1) if offs is None else np.stack([pairwise_sum(g[rows], 0) for rows in _groups(offs)])
    return GroupedGradients(_product(g, mat_b.mT, offs), _product(mat_a.mT, g, offs), of_bias)


def _product(a: Array, b: Array, offs: Array | None, bias: Array | None = None) -> Array:
    def one(group: int, left: Array, right: Array) -> Array:
        return left @ right if bias is None else addmm(bias[group], left, right)

    if offs is None:
        return np.stack([one(i, a[i], b[i]) for i in range(len(a))])
    if b.ndim == 3:
        rest = unspecified(np.zeros_like(a, shape=(len(a) - offs[-1], b.shape[-1])))
        return np.concatenate([*(one(i, a[rows], b[i]) for i, rows in enumerate(_groups(offs))), rest])
    if a.ndim == 3:
        return _product(b.T, a.mT, offs).T
    return np.stack([a[:, terms] @ b[terms] for terms in _groups(offs)])


def _groups(offs: Array) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *offs])]


# What the spec names.


def offsets_cut_a_matrix(form: str, offs: str | None) -> bool:
    return (offs is None) == (form == "batch")


def bias_has_groups(form: str, bias: str | None) -> bool:
    return bias is None or form in ("rows", "batch")


def result_is_no_narrower(dtype: str, out_dtype: str | None) -> bool:
    return out_dtype in (None, dtype) or (out_dtype == "float32" and dtype != "float64")


def measure_groups(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """A factor that is a matrix is read as if it had been given once for each group."""
    a, b = reading.shapes["mat_a"], reading.shapes["mat_b"]
    if (len(a), len(b)) not in FORMS:
        raise InvalidInput(f"the factors have shapes {a} and {b}; each must have 2 or 3 dimensions.")
    reading.state("form", FORMS[len(a), len(b)], "mat_a")
    count = (*a[:-2], *b[:-2], *reading.shapes.get("offs", ()), 1)[0]
    reading.shapes |= {"mat_a": (count, *a)[-3:], "mat_b": (count, *b)[-3:]}


def shape_groups(draft: Draft) -> None:
    ranks = next(ranks for ranks, form in FORMS.items() if form == draft.recipe["form"])
    for name, rank in zip(("mat_a", "mat_b"), ranks):
        draft.shapes[name] = draft.shapes[name][-rank:]


def grouped_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    return tuple(facts[axis] for axis in ("GMN" if facts["form"] in ("terms", "batch") else "MN"))


def grouped_dtype(facts: Mapping[str, Any]) -> str:
    return str(facts["out_dtype"] or facts["dtype"])


def check_offsets(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    if (offs := arguments["offs"]) is not None:
        size = facts[_CUT_AXES[facts["form"]]]
        if (np.diff(offs, prepend=0, append=size) < 0).any():
            raise InvalidInput(f"offs must not fall, and must lie from 0 to {size}, the number of {facts['form']}.")


def group_ends(draft: Draft, shape: Dims, dtype: str) -> Array:
    size, rng, pattern = draft.facts[_CUT_AXES.get(draft.recipe["form"], "M")], draft.rng, draft.recipe["ends"]
    ends = np.sort(rng.integers(size + 1, size=shape))
    if pattern == "empty groups":
        ends = np.sort(rng.choice([0, size // 2, size], shape))
    if pattern == "whole tiles":
        ends = ends // _TILE * _TILE
    return ends if pattern == "short" else np.append(ends[:-1], size)


# Wrong grouped products.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    offs, b = arguments["offs"], arguments["mat_b"]
    if offs is not None:
        yield "offsets that are read as the groups' starts", lambda: compute(offs=np.append(offs[1:], offs[-1]))
        yield "groups of equal size", lambda: compute(offs=offs[-1] * np.arange(1, len(offs) + 1) // len(offs))
    if b.ndim == 3:
        yield "the first group's matrix for all", lambda: compute(mat_b=np.broadcast_to(b[:1], b.shape))
        if b.shape[1] == b.shape[2]:
            yield "`mat_b` transposed", lambda: compute(mat_b=b.mT)
    if b.ndim == 3 and offs is not None:
        order = np.argsort(np.diff(offs, prepend=0) == 0, kind="stable")
        yield "matrices that are counted without the empty groups", lambda: compute(mat_b=b[np.argsort(order)])
