"""RMSNorm and LayerNorm, over an input's last dimensions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.operands import stored
from refimpl.cases.distributions import Dims, Draft, normal
from refimpl.core.arrays import sum_to_shape
from refimpl.core.axes import Reading
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants

SINGLE_EPSILON = float(np.finfo(np.float32).eps)
Shape = int | tuple[int, ...]


class RmsNormGradients(NamedTuple):
    input: Array
    weight: Array | None


class AddRmsNormGradients(NamedTuple):
    input: Array
    residual: Array
    weight: Array | None


class LayerNormGradients(NamedTuple):
    input: Array
    weight: Array | None
    bias: Array | None


@reference
def rms_norm(input: Array, normalized_shape: Shape, weight: Array | None = None, eps: float | None = None) -> Array:
    """Root mean square normalisation (Zhang and Sennrich 2019), over the last dimensions, which have this shape.

        y = w · x / √(mean(x²) + ε)

    As in PyTorch, `eps=None` is float32's epsilon for every dtype but float64, which gets its own.

    >>> rms_norm([1.0, 7.0], (2,), eps=0.0)
    array([0.2, 1.4])
    """
    h, _ = _normalized(input, _axes(normalized_shape), eps)
    return _weighted(h, weight)


@reference
def rms_norm_backward(
    grad_output: Array, input: Array, normalized_shape: Shape, weight: Array | None = None, eps: float | None = None
) -> RmsNormGradients:
    """The gradients of `rms_norm`. With r = 1/√(mean(x²) + ε), h = r x and u = g w:

        dx = r · (u − h · mean(u h)),  dw = Σ g h

    >>> rms_norm_backward([1.0, 0.0], [1.0, 7.0], (2,), eps=0.0).input
    array([ 0.196, -0.028])
    """
    axes = _axes(normalized_shape)
    (h, r), u = _normalized(input, axes, eps), _weighted(grad_output, weight)
    return RmsNormGradients(r * (u - h * _mean(u * h, axes)), _over_rows(grad_output * h, weight))


@reference
def add_rms_norm(
    input: Array, residual: Array, weight: Array | None = None, eps: float | None = None
) -> tuple[Array, Array]:
    """`rms_norm` of a sum over its last dimension, and that sum. A kernel may normalise it before or after storing it.

        s = x + residual,  y = w · s / √(mean(s²) + ε)

    >>> add_rms_norm([1.0, 3.0], [0.0, 4.0], eps=0.0)
    (array([0.2, 1.4]), array([1., 7.]))
    """
    total = input + residual
    h, _ = _normalized(stored(total), (-1,), eps)
    return _weighted(h, weight), total


@reference
def add_rms_norm_backward(
    grad_output: list[Array], input: Array, residual: Array, weight: Array | None = None, eps: float | None = None
) -> AddRmsNormGradients:
    """The gradients of `add_rms_norm`, from those of its two results. Both addends get the norm's dx, and the sum's.

    >>> add_rms_norm_backward([[1.0, 0.0], [1.0, 1.0]], [1.0, 3.0], [0.0, 4.0], eps=0.0).residual
    array([1.196, 0.972])
    """
    g, of_sum = grad_output
    (h, r), u = _normalized(stored(input + residual), (-1,), eps), _weighted(g, weight)
    dx = r * (u - h * _mean(u * h, (-1,))) + of_sum
    return AddRmsNormGradients(dx, dx.copy(), _over_rows(g * h, weight))


@reference
def layer_norm(
    input: Array, normalized_shape: Shape, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Layer normalisation (Ba et al. 2016), over the last dimensions. The variance divides by their size.

        y = w · (x − μ) / √(mean((x − μ)²) + ε) + b

    >>> layer_norm([1.0, 7.0], (2,), eps=0.0)
    array([-1.,  1.])
    """
    axes = _axes(normalized_shape)
    h, _ = _normalized(input - _mean(input, axes), axes, eps)  # mean(x²) − μ² would cancel
    return _weighted(h, weight) if bias is None else _weighted(h, weight) + bias


@reference
def layer_norm_backward(
    grad_output: Array,
    input: Array,
    normalized_shape: Shape,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> LayerNormGradients:
    """The gradients of `layer_norm`. With r = 1/√(σ² + ε), h = r · (x − μ) and u = g w:

        dx = r · (u − mean(u) − h · mean(u h)),  dw = Σ g h,  db = Σ g

    >>> layer_norm_backward([1.0, 0.0, 0.0], [5.0, 5.0, 5.0], (3,), eps=1 / 9).input
    array([ 2., -1., -1.])
    """
    axes = _axes(normalized_shape)
    (h, r), u = _normalized(input - _mean(input, axes), axes, eps), _weighted(grad_output, weight)
    dx = r * (u - _mean(u, axes) - h * _mean(u * h, axes))
    return LayerNormGradients(dx, _over_rows(grad_output * h, weight), _over_rows(grad_output, bias))


def _normalized(x: Array, axes: Dims, eps: float | None) -> tuple[Array, Array]:
    """x over its root mean square, and the reciprocal of that."""
    r = 1 / np.sqrt(_mean(x * x, axes) + (SINGLE_EPSILON if eps is None else eps))
    return x * r, r


def _mean(x: Array, axes: Dims) -> Array:
    return x.sum(axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * weight


def _over_rows(terms: Array, parameter: Array | None) -> Array | None:
    return None if parameter is None else sum_to_shape(terms, parameter.shape)


def _axes(normalized_shape: Shape) -> Dims:
    return tuple(range(-np.size(normalized_shape), 0))


# What the norms' specs name.


def usual_epsilon(facts: Mapping[str, Any]) -> dict[str, float]:
    is_double = facts["eps"] is None and facts["dtype"] in ("float64", "int64")  # as Python's numbers are read
    return {"eps": float(np.finfo(np.float64).eps)} if is_double else {}


def measure_width(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """The normalised dimensions count as one."""
    normalized, shape = _as_dims(arguments["normalized_shape"]), reading.shapes["input"]
    for name, dims in reading.shapes.items():
        if (dims[-len(normalized) :] if name == "input" else dims) != normalized:
            verb = "end in" if name == "input" else "be"
            raise InvalidInput(f"{name} has shape {dims}; it must {verb} normalized_shape, {normalized}.")
        reading.shapes[name] = (*dims[: -len(normalized)], math.prod(normalized))
    reading.mixed.update(range(len(shape) - len(normalized), len(shape)))
    reading.state("normalized_dims", len(normalized), "normalized_shape")


def normalized_like_input(facts: Mapping[str, Any], leading: Dims) -> Dims:
    return *leading, *_as_dims(facts["normalized_shape"])


def _as_dims(shape: Shape) -> Dims:
    return (shape,) if isinstance(shape, int) else shape


def split_width(draft: Draft) -> None:
    if draft.recipe["normalized_dims"] == 2:
        width = draft.facts["N"]
        first = next((each for each in (2, 3, 5, 7) if width % each == 0), 1)
        draft.facts["normalized_shape"] = dims = first, width // first
        draft.shapes = {name: (*shape[:-1], *dims) for name, shape in draft.shapes.items()}


def scaled_rows(draft: Draft, shape: Dims, dtype: str, by: Dims) -> Array:
    """Each row is normal, times one of these."""
    return np.asarray(normal(draft, shape, dtype) * draft.rng.choice(by, (*shape[:-1], 1)))


def constant_rows(draft: Draft, shape: Dims, dtype: str) -> Array:
    return np.repeat(normal(draft, (*shape[:-1], 1), dtype), shape[-1], -1)


# Wrong norms.

_EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12, 0.0)


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, weight, eps = arguments["input"], arguments["weight"], arguments["eps"]
    eps = SINGLE_EPSILON if eps is None else eps
    if weight is not None:
        yield "a norm whose weight is 1 + w, as Gemma's is", lambda: compute(weight=1 + weight)
    for other in (each for each in _EPSILONS if each != eps):
        yield f"an epsilon of {other:g}", lambda other=other: compute(eps=other)  # type: ignore[misc]
    if "residual" in arguments:
        yield "a norm of the input without the residual", lambda: compute(residual=np.zeros(x.shape))
        yield "a gradient without that of the returned sum", lambda: _without_sums_gradient(arguments, compute)
    axes = _axes(arguments.get("normalized_shape", 0))
    total = x + arguments.get("residual", 0.0)
    centred = total - _mean(total, axes)
    own, other_kind = (centred, total) if op.startswith("layer") else (total, centred)
    squares, count = _mean(own * own, axes), math.prod(x.shape[axis] for axis in axes)
    if op.endswith("_backward"):
        g = arguments["grad_output"][0] if "residual" in arguments else arguments["grad_output"]
        yield _CONSTANT, lambda: (_weighted(g, weight) / np.sqrt(squares + eps),)
        return
    yield _CONSTANT, compute
    normalised = {
        "RMSNorm, which keeps the mean" if own is centred else "LayerNorm, which subtracts the mean": lambda: (
            _normalized(other_kind, axes, eps)[0]
        ),
        "an epsilon that is added outside the root": lambda: own / (np.sqrt(squares) + eps),
        "a sum of squares that is not divided by N": lambda: own / np.sqrt(squares * count + eps),
        "a variance that divides by N − 1": lambda: own / np.sqrt(squares * count / (count - 1) + eps),
        "a mean over N rounded up to a power of two": lambda: (
            own / np.sqrt(squares * count / (1 << (count - 1).bit_length()) + eps)
        ),
    }
    bias = 0.0 if arguments.get("bias") is None else arguments["bias"]
    for text, h in normalised.items():
        yield text, lambda h=h: _weighted(h(), weight) + bias  # type: ignore[misc]


_CONSTANT = "a gradient that takes the statistics for constants"


def _without_sums_gradient(arguments: Mapping[str, Any], compute: Compute) -> Any:
    upstream = arguments.get("grad_output")
    return compute() if upstream is None else compute(grad_output=[upstream[0], np.zeros(upstream[1].shape)])
