"""The right answers to one case: outputs and gradients, with their bounds."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.model import LONGEST_SUM
from refimpl.core.case import Case
from refimpl.core.dtypes import Array, Format, format_of, name_of, round_to
from refimpl.core.host_calls import read_call
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.core.results import flatten, learned
from refimpl.verdict.expected import Expectation, Truth, expectation_of
from refimpl.verdict.judge import failure, judge
from refimpl.verdict.recall import Recall
from refimpl.verdict.verdict import Judgement, Verdict

NO_GRADIENT = "no gradient"
NO_BACKWARD = "If the kernel has no backward, declare grad=False"
_Results = Mapping[str, Array]


class AnswerKey:
    def __init__(self, case: Case, known: Mapping[str, Any] | None = None, recall: Recall | None = None) -> None:
        self.case, self.operator, self._recall = case, case.operator, recall
        self._learned = dict(known or {})
        arguments = case.arguments | self._learned
        self.expectations = [self._expectation(self.operator, arguments)]
        if case.requires_grad and not case.no_grad:
            upstream = {UPSTREAM: case.values[UPSTREAM]}
            self.expectations.append(self._expectation(self.operator.backward, arguments | upstream))
        self.dtype = self.expectations[0].call.facts["dtype"] or "float64"

    def _expectation(self, operator: Operator, arguments: Mapping[str, Any]) -> Expectation:
        if self._recall:
            return self._recall.expectation(operator, arguments)
        return expectation_of(read_call(operator, (), arguments))

    def knowing(self, results: _Results) -> "AnswerKey":
        """Where several answers are right, the key to the one that these results chose."""
        found = learned(self.operator, self.expectations[0].call.arguments, results)
        if all(self._learned.get(name) is array for name, array in found.items()):
            return self
        return AnswerKey(self.case, self._learned | found, self._recall)

    @functools.cached_property
    def dtypes(self) -> dict[str, str]:
        """Not before it is needed: the bounds of a large case find its values on their way."""
        return {slot: e.dtype_of(slot) for e in self.expectations for slot in e.values}

    def truths(self, allow: frozenset[str]) -> dict[str, Truth]:
        truths = [each.truths(self.dtype, allow) for each in self.expectations]
        if self.case.tiling:  # the least and greatest of many errors are not spread as one error is
            truths = [{slot: replace(truth, variance=None) for slot, truth in each.items()} for each in truths]
        return self.merged(truths, lambda a, b: a.plus(b, format_of(self.dtype)))

    def merged(self, parts: list[dict[str, Any]], add: Callable[[Any, Any], Any]) -> dict[str, Any]:
        """The forward's slots, and the gradients that were asked for. One tensor in several places has their sum."""
        merged, same = dict(parts[0]), self.case.same
        for name in self.case.requires_grad if len(parts) > 1 else ():
            if name not in same[1:]:
                slots = [
                    self.operator.spec.operands[each].gradient or "" for each in (same if name in same else [name])
                ]
                merged[slots[0]] = functools.reduce(add, (parts[1][slot] for slot in slots))
        return merged

    def forward_only(self) -> "AnswerKey":
        return AnswerKey(replace(self.case, requires_grad=()), self._learned, self._recall)

    def judge(self, results: _Results, allow: frozenset[str], truths: Mapping[str, Truth] | None = None) -> Verdict:
        verdict = self._verdict(results, truths or self.knowing(results).truths(allow))
        if verdict.status != "fail" or truths:
            return verdict
        if any(each.is_beyond_doubt(self.case, verdict) for each in self.expectations):
            return verdict
        has_changed = [each.look_closer(self.case) for each in self.expectations]
        return self._verdict(results, self.truths(allow)) if any(has_changed) else verdict

    def _verdict(self, results: _Results, truths: Mapping[str, Truth]) -> Verdict:
        judged = [self._judge(slot, results.get(slot), truth) for slot, truth in truths.items()]
        # A backward kernel may well return a gradient for a mask that has none.
        extra = (
            [] if self.operator.is_backward else [slot for slot, x in results.items() if slot not in truths and x.size]
        )
        unasked = [failure(slot, f"the kernel returned {slot}, which this call does not ask for") for slot in extra]
        return Verdict((*filter(None, judged), *unasked))

    def _judge(self, slot: str, result: Array | None, truth: Truth) -> Judgement | None:
        if result is None:
            return self._missing(slot, truth)
        wanted, seen = self.dtypes[slot], name_of(result.dtype)
        output = self.operator.outputs.get(slot)
        if seen != wanted and not (output and (seen in output.dtypes or (output.wide and seen == "float64"))):
            return failure(slot, f"{slot} has dtype {seen}; it must be {wanted}")
        if (bits := (result.shape, seen, result.tobytes())) not in truth.judged:
            truth.judged.clear()
            truth.judged[bits] = judge(slot, result, truth)
        found: Judgement = truth.judged[bits]
        if found.status == "fail" and (shared := self._shared_dimensions(slot)) and result.shape == truth.value.shape:
            averaged = judge(slot, result, _averaged(truth, shared, format_of(wanted)))
            return found if averaged.status == "fail" else averaged
        return found

    def _shared_dimensions(self, slot: str) -> tuple[int, ...]:
        """If the slot is a gradient that autograd gave, the dimensions along which its operand has a stride of 0."""
        name = next((x for x in self.case.requires_grad if self.operator.spec.operands[x].gradient == slot), None)
        view = self.case.views.get(name) if name else None
        return tuple(i for i, stride in enumerate(view.strides) if stride == 0) if view else ()

    def _missing(self, slot: str, truth: Truth) -> Judgement | None:
        if slot in self.expectations[0].values:
            is_optional = self.operator.is_backward and slot != next(iter(self.operator.outputs))
            return None if is_optional else failure(slot, f"the kernel returned no {slot}")
        if not (np.abs(truth.value) > truth.bound(format_of(self.dtypes[slot]))).any():
            return None  # to autograd, no gradient is a gradient of zero
        name = self.operator.backward.outputs[slot].like
        return replace(failure(slot, f"{NO_GRADIENT} reached `{name}`. {NO_BACKWARD}"), is_missing_gradient=True)


def _averaged(truth: Truth, dimensions: tuple[int, ...], storage: Format) -> Truth:
    """Elements that share memory may share their gradient evenly, as after `as_strided`. Only its sum is ever used."""

    def mean(x: Array) -> Array:
        return np.broadcast_to(x.mean(dimensions, keepdims=True), x.shape)

    count = math.prod(truth.value.shape[i] for i in dimensions)
    with np.errstate(all="ignore"):
        error = mean(truth.bound(storage) + min(count, LONGEST_SUM) * storage.unit * np.abs(truth.value))
        return Truth(mean(truth.value), error, is_sampled=truth.is_sampled)


def saved_outputs(case: Case, wanted: tuple[tuple[str, str], ...]) -> dict[str, Array]:
    """The forward's rounded truth, for a backward kernel that takes it."""
    if not wanted:
        return {}
    forward = case.operator.forward
    arguments = {name: value for name, value in case.arguments.items() if name != UPSTREAM}
    arguments |= {when: True for _, output in wanted if (when := forward.outputs[output].when)}
    expectation = Expectation(read_call(forward, (), arguments))
    values = flatten(forward, expectation.result)
    return {name: round_to(values[slot], expectation.dtype_of(slot)) for name, slot in wanted}
