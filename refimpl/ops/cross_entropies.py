"""Cross-entropy with class labels, of given logits or of a linear layer's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.operands import stored
from refimpl.cases.distributions import Dims, Draft, normal
from refimpl.core.arrays import pairwise_sum
from refimpl.core.axes import Reading
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.defining.references import reference
from refimpl.ops.linear import as_matrix
from refimpl.ops.mistakes import Compute, Variants, scaled
from refimpl.ops.softmaxes import log_softmax, row_log_sums, softmax

IGNORED = -100


class LinearCrossEntropyGradients(NamedTuple):
    input: Array
    linear_weight: Array
    linear_bias: Array | None


@dataclass(frozen=True)
class Loss:
    """The labels and the options, and what they make of logits whose classes lie along the last axis."""

    target: Array
    weight: Array | None
    ignore_index: int | None
    reduction: str
    label_smoothing: float
    softcap: float | None
    z_loss: float

    @property
    def kept(self) -> Array:
        return np.asarray(self.target != (IGNORED if self.ignore_index is None else self.ignore_index))

    @property
    def labels(self) -> Array:
        return np.where(self.kept, self.target, 0)

    @property
    def label_weights(self) -> Array:
        return self.kept * 1.0 if self.weight is None else self.weight[self.labels] * self.kept

    def capped(self, logits: Array) -> Array:
        return logits if self.softcap is None else self.softcap * np.tanh(logits / self.softcap)

    def of(self, logits: Array, *, by_sums: bool = False) -> Array:
        """Kernels take the smoothing term `by_sums`, as lse · Σ w − Σ w z, which cancels."""
        z, s, w = self.capped(logits), self.label_smoothing, self._class_weights(logits)
        surprise = -log_softmax(z)
        losses = self.label_weights * np.take_along_axis(surprise, self.labels[..., None], -1)[..., 0]
        if s:
            of_all = row_log_sums(z) * w.sum() - (w * z).sum(-1) if by_sums else (w * surprise).sum(-1)
            losses = (1 - s) * losses + s / len(w) * of_all
        total = self._reduced(losses, self.label_weights.sum())
        return total + self._reduced(self.z_loss * row_log_sums(z) ** 2, self.kept.sum()) if self.z_loss else total

    def gradient(self, g: Array, logits: Array) -> Array:
        z, s, w = self.capped(logits), self.label_smoothing, self._class_weights(logits)
        p, own = softmax(z), self.label_weights[..., None]
        wanted = np.where(np.arange(len(w)) == self.labels[..., None], own, 0.0)
        slopes = (
            p * ((1 - s) * own + s / len(w) * w.sum()) - ((1 - s) * wanted + s / len(w) * w) if s else p * own - wanted
        )
        dz = self._share(g, self.label_weights.sum()) * slopes
        if self.z_loss:
            dz = dz + self._share(g, self.kept.sum()) * (2 * self.z_loss * row_log_sums(z)[..., None]) * p
        return dz if self.softcap is None else dz * (1 - np.tanh(logits / self.softcap) ** 2)

    def _class_weights(self, logits: Array) -> Array:
        return np.ones(logits.shape[-1]) if self.weight is None else self.weight

    def _reduced(self, losses: Array, count: Any) -> Array:
        losses = np.where(self.kept, losses, 0.0)
        return (
            losses if self.reduction == "none" else losses.sum() / count if self.reduction == "mean" else losses.sum()
        )

    def _share(self, g: Array, count: Any) -> Array:
        """Each row's upstream gradient."""
        is_mean = self.reduction == "mean" and self.kept.any()
        return ((g / count if is_mean else g) * self.kept)[..., None]


@reference
def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Array:
    """Cross-entropy of logits z, whose V classes lie along dimension 1, with a label t for each row.

        loss = (1 − s) · w_t · ℓ_t + s/V · Σ w_j ℓ_j + λ · lse(z)²,  ℓ_j = lse(z) − z_j

    s is the smoothing and λ is `z_loss`. `softcap` first makes each logit c · tanh(z / c). An ignored row has no loss.
    The mean divides by Σ w_t over the other rows, and the last term by their number. With none of those it is NaN.

    >>> float(cross_entropy([[0.0, 0.0], [9.0, 0.0]], [1, -100]).round(4))
    0.6931
    """
    loss = Loss(target, weight, ignore_index, reduction, label_smoothing, softcap, z_loss)
    return loss.of(_classes_last(input))


@reference
def cross_entropy_backward(grad_output: Array, input: Array, target: Array, *arguments: Any, **options: Any) -> Array:
    """The gradient of `cross_entropy`. After `grad_output` come the forward's arguments. An ignored row's is 0.

        dz = p · ((1 − s) w_t + s/V · Σ w + 2λ · lse) − (1 − s) w_t · onehot(t) − s/V · w,  p = softmax(z)

    >>> cross_entropy_backward(1.0, [[0.0, 0.0], [9.0, 0.0]], [1, -100]) + 0.0
    array([[ 0.5, -0.5],
           [ 0. ,  0. ]])
    """
    dz = Loss(target, *arguments, **options).gradient(grad_output, _classes_last(input))
    return np.moveaxis(dz, -1, min(input.ndim - 1, 1))


def _classes_last(x: Array) -> Array:
    return np.moveaxis(x, min(x.ndim - 1, 1), -1)


@reference
def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Array:
    """`cross_entropy` of the logits x Wᵀ + b, where W is (V, K). `ignore_index=None` means −100.

    A kernel may keep the logits, and their gradient, in the storage type.

    >>> float(linear_cross_entropy([[1.0]], [[2.0], [2.0]], [0]).round(4))
    0.6931
    """
    loss = Loss(target, weight, ignore_index, reduction, label_smoothing, softcap, z_loss)
    return loss.of(_logits(input, linear_weight, linear_bias))


@reference
def linear_cross_entropy_backward(
    grad_output: Array,
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    **options: Any,
) -> LinearCrossEntropyGradients:
    """The gradients of `linear_cross_entropy`, from that of the logits. After `grad_output` come its arguments.

        dx = dz W,  dW = dzᵀ x,  db = Σ dz

    >>> linear_cross_entropy_backward(1.0, [[1.0]], [[2.0], [2.0]], [0]).linear_weight.ravel()
    array([-0.5,  0.5])
    """
    dz = stored(as_matrix(Loss(target, **options).gradient(grad_output, _logits(input, linear_weight, linear_bias))))
    dx, dw = (dz @ linear_weight).reshape(input.shape), dz.T @ as_matrix(input)
    return LinearCrossEntropyGradients(dx, dw, None if linear_bias is None else pairwise_sum(dz, 0))


def _logits(x: Array, weight: Array, bias: Array | None) -> Array:
    z = stored(x @ weight.T)
    return z if bias is None else stored(z + bias)


def cross_entropy_by_sums(input: Array, **options: Any) -> Array | None:
    return Loss(**options).of(_classes_last(input), by_sums=True) if options["label_smoothing"] else None


# What the specs name.


def is_reduced(facts: Mapping[str, Any]) -> bool:
    return bool(facts["reduction"] != "none")


def softcap_is_positive(softcap: float | None) -> bool:
    return softcap is None or softcap > 0


def measure_classes(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """With the classes last."""
    shape = reading.shapes["input"]
    reading.shapes["input"] = (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else shape


def put_classes_second(draft: Draft) -> None:
    if (logits := draft.values["input"]).ndim > 2:
        draft.values["input"] = np.moveaxis(logits, -1, 1)


def check_labels(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    labels, ignored = arguments["target"], _ignored(facts)
    if (outside := labels[((labels < 0) | (labels >= facts["V"])) & (labels != ignored)]).size:
        raise InvalidInput(f"target holds {outside[0]}; a label is from 0 to {facts['V'] - 1}, or else {ignored}.")


def _ignored(facts: Mapping[str, Any]) -> int:
    return IGNORED if facts["ignore_index"] is None else int(facts["ignore_index"])


def labels(draft: Draft, shape: Dims, dtype: str, ignored: float = 0.2) -> Array:
    """This share is ignored, but the first only if all are. One in five is the last class."""
    count, rng = draft.facts["V"], draft.rng
    drawn = np.where(rng.random(shape) < 0.2, count - 1, rng.integers(count, size=shape))
    is_ignored = np.asarray(rng.random(shape) < ignored)
    is_ignored.reshape(-1)[:1] = ignored == 1
    return np.where(is_ignored, _ignored(draft.facts), drawn)


def class_vectors(draft: Draft, shape: Dims, dtype: str) -> Array:
    """So small that the logits are of the input's size."""
    return normal(draft, shape, dtype, std=max(shape[-1], 1) ** -0.5)


def favour_labels(draft: Draft, by: float) -> None:
    draft.values["input"] = draft.values["input"] + by * _is_label(draft)


def hide_classes(draft: Draft) -> None:
    """A run of them at the start of each row, as masks of a vocabulary do. A label's stays, and so does the last."""
    count = draft.facts["V"]
    hidden = np.arange(count) < draft.rng.integers(count, size=(*draft.shapes["target"], 1))
    if not any(draft.recipe[f"layout:{name}"].startswith("broadcast") for name in ("input", "target")):
        draft.values["input"] = np.where(hidden & ~_is_label(draft), -np.inf, draft.values["input"])


def _is_label(draft: Draft) -> Array:
    return np.asarray(np.arange(draft.facts["V"]) == draft.values["target"][..., None])


# Wrong cross-entropies.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    loss = Loss(**{name: arguments[name] for name in Loss.__dataclass_fields__})
    total, is_backward = loss.label_weights.sum(), op.endswith("_backward")
    if loss.reduction == "mean":
        yield "a mean that counts the ignored rows", lambda: scaled(compute(), loss.kept.mean())
        yield "a mean that leaves out the class weights", lambda: scaled(compute(), total / loss.kept.sum())
    yield "ignored rows that count as class 0", lambda: compute(target=loss.labels, ignore_index=IGNORED)
    if loss.target.ndim:
        yield "labels that are shifted by one", lambda: compute(target=np.roll(loss.target, -1, -1))
    yield "logarithms to base 2", lambda: scaled(compute(), 1 / np.log(2))
    for name in ("label_smoothing", "z_loss"):
        yield f"a gradient that leaves out `{name}`", lambda n=name: compute(**{n: 0.0}) if is_backward else compute()  # type: ignore[misc]
    ones = {"grad_output": np.ones(np.shape(arguments["grad_output"]))} if is_backward else {}
    yield "a backward that takes the upstream gradient for 1", lambda: compute(**ones)
    if loss.softcap is not None and op.startswith("cross"):
        capped = {"input": loss.capped(arguments["input"]), "softcap": None}
        yield "a gradient without the cap's derivative", lambda: compute(**capped)
