"""Sorting and choosing: the largest values of a row, and the experts of a token.

Where several answers are right, the oracle takes the kernel's indices as `chosen`, and what depends on them follows
those. The indices themselves are held to the ranking.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from refimpl.bounds.rules.ranking import ranked
from refimpl.cases.distributions import Dims, Draft
from refimpl.core.axes import Reading
from refimpl.core.dtypes import FORMATS, Array
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.softmaxes import dim_exists, softmax


class Selected(NamedTuple):
    values: Array
    indices: Array


class Routing(NamedTuple):
    weights: Array
    ids: Array


@reference
def topk(
    input: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, chosen: Array | None = None
) -> Selected:
    """The k largest values along `dim`, or the k least, and their indices. NaN is the greatest.

    Ties may come in any order, and so may all k unless they are to be `sorted`.

    >>> topk([3.0, 9.0, 5.0], 2)
    Selected(values=array([9., 5.]), indices=array([1, 2]))
    """
    indices = ranked(input, dim, k, descending=largest, in_order=sorted)
    return Selected(np.take_along_axis(input, _followed(indices, chosen, input.shape[dim]), dim), indices)


@reference
def topk_backward(
    grad_output: Array,
    input: Array,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    chosen: Array | None = None,
) -> Array:
    """The gradient of `topk`: each value's goes to where that came from.

    >>> topk_backward([1.0, 2.0], [3.0, 9.0, 5.0], 2)
    array([0., 1., 2.])
    """
    indices = ranked(input, dim, k, descending=largest, in_order=sorted)
    return _put_back(grad_output, input, _followed(indices, chosen, input.shape[dim]), dim)


@reference
def sort(
    input: Array, dim: int = -1, descending: bool = False, stable: bool = False, *, chosen: Array | None = None
) -> Selected:
    """The values along `dim` in order, and their indices. NaN is the greatest. Ties keep their order if it is `stable`.

    >>> sort([2.0, 1.0, 2.0], descending=True, stable=True).indices
    array([0, 2, 1])
    """
    indices = ranked(input, dim, descending=descending, stable=stable)
    return Selected(np.take_along_axis(input, _followed(indices, chosen, input.shape[dim]), dim), indices)


@reference
def sort_backward(
    grad_output: Array,
    input: Array,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    chosen: Array | None = None,
) -> Array:
    """The gradient of `sort`: each value's goes to where that came from.

    >>> sort_backward([1.0, 2.0], [9.0, 3.0])
    array([2., 1.])
    """
    indices = ranked(input, dim, descending=descending, stable=stable)
    return _put_back(grad_output, input, _followed(indices, chosen, input.shape[dim]), dim)


@reference
def moe_route(
    logits: Array,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    chosen: Array | None = None,
) -> Routing:
    """Each token's k experts, in any order, and their weights.

    The scores are a softmax over the experts, or a sigmoid of each. The k with the highest score + bias are chosen, so
    as in DeepSeek-V3 the bias steers only the choice. The weights are their scores, by default over their sum.

    >>> moe_route([[0.0, 1.0, 1.0]], 2)
    Routing(weights=array([[0.5, 0.5]]), ids=array([[1, 2]]))
    """
    scores, ids = _scores(logits, k, scoring, bias)
    weights = np.take_along_axis(scores, _followed(ids, chosen, logits.shape[-1]), -1)
    return Routing(weights / weights.sum(-1, keepdims=True) if renormalize else weights, ids)


@reference
def moe_route_backward(
    grad_output: Array,
    logits: Array,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    chosen: Array | None = None,
) -> Array:
    """The gradient of `moe_route` for the logits, with the choice of experts held fixed. The bias has none.

    >>> moe_route_backward([[1.0, 0.0]], [[0.0, 1.0, 1.0]], 2).round(12) + 0.0
    array([[ 0.  ,  0.25, -0.25]])
    """
    scores, ids = _scores(logits, k, scoring, bias)
    ids, g = _followed(ids, chosen, logits.shape[-1]), grad_output
    if renormalize:
        weights = np.take_along_axis(scores, ids, -1)
        total = weights.sum(-1, keepdims=True)
        g = (g - (g * (weights / total)).sum(-1, keepdims=True)) / total
    ds = _put_back(g, scores, ids, -1)
    return scores * (ds - (ds * scores).sum(-1, keepdims=True) if scoring == "softmax" else ds * (1 - scores))


def _scores(logits: Array, k: int, scoring: str, bias: Array | None) -> tuple[Array, Array]:
    scores = softmax(logits) if scoring == "softmax" else expit(logits)
    return scores, ranked(scores if bias is None else scores + bias, -1, k, descending=True, in_order=False)


def _followed(own: Array, chosen: Array | None, count: int) -> Array:
    return own if chosen is None else chosen.clip(0, count - 1)


def _put_back(g: Array, like: Array, indices: Array, dim: int) -> Array:
    gradient = np.zeros_like(like)
    np.put_along_axis(gradient, indices, g, dim)
    return gradient


# What the specs name.


def enough_to_choose_from(K: int, N: int) -> bool:
    return K <= N


def measure_along(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """With `dim` last."""
    shape = list(reading.shapes["input"])
    if shape and dim_exists(arguments["dim"], len(shape)):
        length = shape.pop(arguments["dim"])
        reading.shapes["input"] = (*shape, length)


def put_along_dim(draft: Draft) -> None:
    if dim_exists(draft.facts["dim"], draft.facts["ndim"]):
        draft.values["input"] = np.moveaxis(draft.values["input"], -1, draft.facts["dim"])


def selected_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    at = facts["dim"] % (len(leading) + 1)
    return *leading[:at], facts.get("K", facts["N"]), *leading[at:]


def neighbours(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Values that differ in their last bits."""
    return np.asarray(1 + 2 * FORMATS[dtype].unit * draft.rng.integers(64, size=shape))


def ordered(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Rising along each row."""
    return np.sort(draft.rng.standard_normal(shape))


# Wrong choices.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    if op.endswith("_backward"):
        return
    if op == "moe_route":
        yield from _wrong_routes(arguments, compute)
        return
    x, dim, flag = arguments["input"], arguments["dim"], "largest" if op == "topk" else "descending"

    def by(keys: Array) -> Selected:
        indices = compute(input=keys).indices
        return Selected(np.take_along_axis(x, indices, dim), indices)

    yield "the opposite order", lambda: compute(**{flag: not arguments[flag]}, chosen=None)
    yield "an order by magnitude", lambda: by(np.abs(x))
    yield "an order by the floats' bits, which reverses the negative ones", lambda: by(np.where(x < 0, 1 / x, x))


def _wrong_routes(arguments: Mapping[str, Any], compute: Compute) -> Variants:
    other = "sigmoid" if arguments["scoring"] == "softmax" else "softmax"
    yield f"{other} scores", lambda: compute(scoring=other)
    if arguments["renormalize"]:
        yield "weights that are not renormalised", lambda: compute(renormalize=False)
    if (bias := arguments["bias"]) is not None and (chosen := arguments["chosen"]) is not None:

        def biased() -> Array:
            weights = compute(renormalize=False).weights + bias[chosen]
            return np.asarray(weights / weights.sum(-1, keepdims=True) if arguments["renormalize"] else weights)

        yield "weights that include the bias", biased
