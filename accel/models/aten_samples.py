"""Cutting a large aten call down to a smaller one whose results are a part of its own.

A rule labels the dimensions along which results do not mix. Dimensions with one label are cut alike.
"""

import math
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accel.reference.tape import name_of_operator
from accel.reference.trees import leaves

Labels = Sequence[object]  # one for each dimension, counted from the right. None is never cut

_USUAL = 1 << 17  # elements in the largest tensor of a sample, if the call can be cut that small
_NARROWEST = 8
_MEMBERS = 4  # of each list
_COPIES = {"clone", "copy", "to_copy", "fill", "zero", "masked_fill", "zeros_like", "ones_like", "full_like"}
_PRODUCTS = {
    "mm": {"self": "m.", "mat2": ".n"},
    "addmm": {"self": "mn", "mat1": "m.", "mat2": ".n"},
    "bmm": {"self": "bm.", "mat2": "b.n"},
    "baddbmm": {"self": "bmn", "batch1": "bm.", "batch2": "b.n"},
}
_ALONG_DIM = {
    *("softmax", "log_softmax", "safe_softmax", "softmax_backward_data", "log_softmax_backward_data", "cumsum"),
    *("cumprod", "sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp", "var", "std"),
    *("var_mean", "linalg_vector_norm", "cat", "sort", "topk"),
}
_BY_IMAGE = re.compile(r"(adaptive_)?(max|avg)_pool\dd(_with_indices)?(_backward)?|upsample_[a-z]+\dd")


@dataclass(frozen=True)
class _Rule:
    of_operand: Callable[[str, Tensor], Labels]
    of_result: Callable[[Tensor], Labels]
    results: tuple[int, ...] | None = None  # the positions of those that the cut call decides, if not all


@dataclass(frozen=True)
class Part:
    """A part of a call. Without a rule it is the whole."""

    rule: _Rule | None = None
    spans: Mapping[object, slice] = field(default_factory=dict)
    members: Sequence[int] | None = None  # of the lists of a `_foreach_` operator

    def operands(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        def cut(name: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._cut(value, self.rule.of_operand(name, value)) if self.rule else value
            if not isinstance(value, list | tuple):
                return value
            return [cut(name, x) for x in (value if self.members is None else [value[i] for i in self.members])]

        return {name: cut(name, value) for name, value in arguments.items()}

    def results(self, returned: Any) -> list[Tensor | None]:
        """With None for each that this part does not decide."""
        parts = list(returned) if isinstance(returned, list | tuple) else [returned]
        parts = parts if self.members is None or returned is None else [parts[i] for i in self.members]
        rule, tensors = self.rule, [x if isinstance(x, Tensor) else None for x in parts]
        if rule is None:
            return tensors
        kept = range(len(tensors)) if rule.results is None else rule.results
        return [self._cut(y, rule.of_result(y)) if y is not None and i in kept else None for i, y in enumerate(tensors)]

    def _cut(self, x: Tensor, labels: Labels) -> Tensor:
        for dim, label in _labelled(x, labels):
            if label in self.spans:
                span = self.spans[label] if self.members is None else slice(-self.spans[label].stop, None)
                x = x[(slice(None),) * dim + (span,)]
        return x


def _labelled(x: Tensor, labels: Labels) -> Iterator[tuple[int, object]]:
    """A dimension of size 1 is broadcast."""
    pairs = zip(reversed(range(x.ndim)), reversed(labels))
    return ((dim, label) for dim, label in pairs if label not in (None, ".") and x.shape[dim] > 1)


def parts_of(operator: Any, arguments: Mapping[str, Any], rng: random.Random) -> list[Part]:
    """Half of all cuts are at the end, where tiles run over."""
    name = name_of_operator(operator)
    if name.startswith("foreach_"):
        return [_of_lists(name, arguments, rng)]
    parts = [Part(rule, _spans(rule, arguments, rng)) for rule in _rules(operator, name, arguments)]
    return parts if any(each.spans for each in parts) else [Part()]


def _of_lists(name: str, arguments: Mapping[str, Any], rng: random.Random) -> Part:
    """A few tensors of each list, and of those the last rows and columns."""
    count = len(next(iter(arguments.values())))
    if any(isinstance(x, Tensor) and x.ndim for x in arguments.values()):  # a scalar for each member
        return Part()
    members = sorted(rng.sample(range(count), min(count, _MEMBERS)))
    if name in ("foreach_norm", "foreach_max", "foreach_powsum"):
        return Part(members=members)
    rule = _Rule(lambda _, x: "mn", lambda y: "mn")
    return Part(rule, dict.fromkeys("mn", slice(0, math.isqrt(_USUAL // _MEMBERS))), members)


def _spans(rule: _Rule, arguments: Mapping[str, Any], rng: random.Random) -> dict[object, slice]:
    tensors = [(x, dict(_labelled(x, rule.of_operand(n, x)))) for n in arguments for x in leaves(arguments[n], Tensor)]
    sizes = {label: x.shape[dim] for x, labels in tensors for dim, label in labels.items()}
    kept = dict(sizes)

    def largest() -> tuple[int, list[object]]:
        """The elements of the largest tensor that can still be cut, a result included, and its labels that can."""
        shapes = [
            ([kept.get(labels.get(d), n) for d, n in enumerate(x.shape)], labels.values()) for x, labels in tensors
        ]
        found = [
            (math.prod(shape), [label for label in labels if kept[label] > (1 if label in (0, "b") else _NARROWEST)])
            for shape, labels in (*shapes, (list(kept.values()), kept))
        ]
        return max((each for each in found if each[1]), key=lambda each: each[0], default=(0, []))

    while (found := largest())[0] > _USUAL:
        widest = max(found[1], key=kept.__getitem__)
        kept[widest] = (kept[widest] + 1) // 2
    starts = {label: round(rng.choice([1.0, rng.random()]) * (sizes[label] - n)) for label, n in kept.items()}
    return {label: slice(starts[label], starts[label] + n) for label, n in kept.items() if n < sizes[label]}


def _rules(operator: Any, name: str, arguments: Mapping[str, Any]) -> list[_Rule]:
    if "out" in arguments and "attention" not in name:
        return []
    if torch.Tag.pointwise in operator.tags or name in _COPIES:
        return [_Rule(lambda _, x: range(-x.ndim, 0), lambda y: range(-y.ndim, 0))]
    if name in _PRODUCTS:
        return [_Rule(lambda operand, _: _PRODUCTS[name][operand], lambda y: "bmn"[-y.ndim :])]
    if name in _ALONG_DIM and arguments.get("dim") not in (None, []):
        return _along(arguments["dim"], list(leaves(arguments, Tensor)))
    if name in ("embedding", "embedding_dense_backward"):
        return [_Rule(lambda operand, _: "" if operand == "indices" else "n", lambda _: "n")]
    if name == "native_layer_norm":
        rank = arguments["input"].ndim - len(arguments["normalized_shape"])
        labels = [*range(rank), *[None] * len(arguments["normalized_shape"])]
        return [_Rule(lambda operand, _: labels if operand == "input" else "", lambda _: labels)]
    if "batch_norm" in name:
        channels = _Rule(lambda _, x: _only(x, min(x.ndim - 1, 1)), lambda y: _only(y, min(y.ndim - 1, 1)))
        return [channels] if not {"reserveSpace", "reserve"} & arguments.keys() else []
    if name == "convolution" or _BY_IMAGE.fullmatch(name):
        return [_Rule(_by_image, lambda y: _only(y, 0))]
    if name == "convolution_backward" and arguments["groups"] == 1 and not arguments["transposed"]:
        dims = {"grad_output": 1, "weight": 0}
        by_filter = _Rule(lambda operand, x: _only(x, dims.get(operand, -1)), lambda y: _only(y, 0), (1, 2))
        return [_Rule(_by_image, lambda y: _only(y, 0), (0,)), by_filter]
    return []


def _only(x: Tensor, dim: int) -> Labels:
    return ["b" if each == dim else None for each in range(x.ndim)]


def _by_image(operand: str, x: Tensor) -> Labels:
    return "" if operand in ("weight", "bias") else _only(x, 0)


def _along(dim: Any, tensors: list[Tensor]) -> list[_Rule]:
    rank = tensors[0].ndim
    if not rank or any(x.ndim != rank for x in tensors):
        return []
    mixed = {each % rank for each in ([dim] if isinstance(dim, int) else dim)}
    labels = [None if each in mixed else each for each in range(rank)]
    return [_Rule(lambda _, x: labels, lambda y: labels if y.ndim == rank else [x for x in labels if x is not None])]
