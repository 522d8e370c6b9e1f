"""Calling a contender on a workload's tensors, forward and backward, and judging slices of what it gives."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from accel.core.placement import to_numpy
from refimpl.core.arrays import map_slots, slots
from refimpl.core.calls import inspect_call, upstream_shapes
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.core.results import flatten, result_dtype
from refimpl.verdict.answer_key import AnswerKey
from refimpl.verdict.check import allowance_note, curing_allowance
from refimpl.verdict.sampling import Sample, independent_dimensions, sampled_cuts

Arguments = dict[str, Any]
MOST_WORK = 1 << 16  # in a slice


class Part(NamedTuple):
    """A call small enough for the oracle, and what the kernel gave for it as part of the large one."""

    case: Case
    results: Mapping[str, Array]


class Mark(NamedTuple):
    status: str
    usage: float
    text: str


def judge(part: Part, allow: frozenset[str]) -> Mark:
    with threadpool_limits(1, "blas"):  # the other cores have parts of their own
        key = AnswerKey(part.case)
        verdict = key.judge(part.results, allow)
        cure = verdict.status == "fail" and curing_allowance(lambda more: key.judge(part.results, more), allow)
    lines = verdict.lines
    return Mark(verdict.status, verdict.usage, "; ".join([*lines, allowance_note(cure)] if cure else lines))


def worst(marks: list[Mark]) -> Mark:
    """One part that fails fails the whole, and one that passes is evidence."""
    return max(marks, key=lambda mark: (("inconclusive", "pass", "fail").index(mark.status), mark.usage))


class WrongResult(Exception):
    """A result that need not be judged to be found wrong."""


class Operands:
    """One call's tensors and options, with the upstream gradient if there are leaves."""

    def __init__(self, operator: Operator, arguments: Arguments, leaves: Sequence[str]) -> None:
        given = None if operator.is_backward else arguments.pop(UPSTREAM, None)
        self.operator, self.arguments = operator, arguments
        self.leaves = {name: arguments[name].requires_grad_() for name in leaves}
        self.call = inspect_call(operator, operator.defaults | arguments)
        self.shapes = upstream_shapes(operator, self.call.facts, self.call.readings[0].leading or ())
        self.upstream: list[Tensor] = []
        if leaves:
            like = arguments[operator.spec.first]
            made: list[Any] = given if isinstance(given, list) else [given]
            dtypes = [result_dtype(operator, slot, self.call.dtypes, self.call.facts) for slot in operator.upstream]
            self.upstream = [_random(like, *each) for each in zip(self.shapes, dtypes)] if given is None else made

    def split(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        required = self.operator.required
        return [arguments[name] for name in required], {k: x for k, x in arguments.items() if k not in required}

    def outputs(self, result: Any) -> dict[str, Any]:
        if updated := self.operator.spec.in_place:
            return dict(slots({name: self.arguments[name] for name in updated}))
        return flatten(self.operator, tuple(result) if isinstance(result, list) else result)

    def backward(self, outputs: Mapping[str, Any], upstream: Sequence[Tensor]) -> Callable[[], Any] | None:
        """A call that gives the leaves' gradients, as often as it is made. None if no output has any."""
        pairs = [(outputs.get(name), g) for name, g in zip(self.operator.upstream, upstream)]
        if not (usable := [(out, g) for out, g in pairs if out is not None and out.requires_grad]):
            return None
        roots, gradients = zip(*usable)
        leaves = list(self.leaves.values())
        return functools.partial(torch.autograd.grad, roots, leaves, gradients, retain_graph=True, allow_unused=True)


def _random(like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
    empty = like.new_empty(shape, dtype=getattr(torch, dtype))
    return empty.normal_() if shape else empty.uniform_(0.5, 1.5)


class Run:
    """What a kernel made of the operands. `values` holds them as they were before it ran."""

    def __init__(self, operands: Operands, call: Callable[[], Any], seed: int) -> None:
        self.operands, self.operator, self.facts = operands, operands.operator, operands.call.facts
        self.rng = np.random.default_rng(seed)
        copy = functools.cache(lambda x: x.detach().clone())  # operands that are one tensor stay so
        known = {name: x for name, x in operands.arguments.items() if name in self.operator.signature.parameters}
        self.values = map_slots(known, lambda _, x: copy(x))
        if upstream := [copy(each) for each in operands.upstream]:
            self.values[UPSTREAM] = upstream if len(upstream) > 1 else upstream[0]
        self.outputs = operands.outputs(call())
        self._check_outputs()
        self.results = self.outputs | self.gradients(operands.upstream)

    def _check_outputs(self) -> None:
        """A slice of a result may be right though its shape is not."""
        shapes = {} if self.operator.is_backward else dict(zip(self.operator.upstream, self.operands.shapes))
        for slot, out in self.outputs.items():
            if type(out) is not Tensor:
                raise WrongResult(f"{slot} is a {type(out).__name__}; it must be a plain torch.Tensor")
            if slot in shapes and not out.is_nested and out.shape != shapes[slot]:
                raise WrongResult(f"{slot} has shape {tuple(out.shape)}; the truth has shape {shapes[slot]}")

    def gradients(self, upstream: Sequence[Tensor]) -> dict[str, Tensor]:
        backward, described = self.operands.backward(self.outputs, upstream), self.operator.spec.operands
        found = zip(self.operands.leaves, backward() if backward else ())
        return {str(described[name].gradient): x for name, x in found if x is not None}

    def gradients_through(self, *index: Any, view: Callable[[Tensor], Tensor] = lambda x: x) -> dict[str, Tensor]:
        """The gradients when the upstream one is zero outside `view(upstream)[index]`.

        A gradient that is a sum over everything then has a truth that this slice alone decides.
        """
        thinned = [torch.zeros_like(each) for each in self.operands.upstream]
        for zeros, full in zip(thinned, self.operands.upstream):
            view(zeros)[index] = view(full)[index]
        return self.gradients(thinned)

    def part(self, values: Arguments, results: Mapping[str, Tensor], op: str | None = None) -> Part:
        """A smaller call and the results for it, on the host."""
        first = self.values[self.operator.spec.first]
        same = tuple(name for name, x in self.values.items() if x is first and isinstance(x, Tensor))
        leaves = (*self.operands.leaves, *same[1:]) if self.operands.leaves else ()
        case = Case(
            op or self.operator.name,
            map_slots(values, lambda _, x: to_numpy(x)),
            same=same if len(same) > 1 else (),
            requires_grad=leaves,
        )
        return Part(case, {slot: to_numpy(x) for slot, x in results.items()})

    @staticmethod
    def bytes_of(*groups: Any) -> int:
        """The size of the distinct tensors in some lists or dicts."""
        named = (group if isinstance(group, Mapping) else {"": group} for group in groups)
        distinct = {id(x): x for group in named for x in group.values() for x in (x if isinstance(x, list) else [x])}
        return sum(x.numel() * x.element_size() for x in distinct.values() if isinstance(x, Tensor))


def by_spec(run: Run) -> Iterator[Part]:
    """Slices along the axes that the spec calls independent. With none, the whole result is judged."""
    return along(run, list(independent_dimensions(Case(run.operator.name, run.values))))


def along(run: Run, dimensions: Sequence[tuple[int, int]]) -> Iterator[Part]:
    """The first slice, the last and one other, given dimensions and their numbers of units."""
    places = 0, run.rng.random(), 1
    for cuts in dict.fromkeys(sampled_cuts(dimensions, run.operands.call.work, MOST_WORK, each) for each in places):
        sample = Sample(Case(run.operator.name, run.values), cuts)
        part = run.part(dict(sample.case.values), sample.of(run.results))
        yield Part(replace(part.case, requires_grad=sample.gradients(part.case.requires_grad)), part.results)


def last_and_another(run: Run, count: int) -> list[int]:
    return [count - 1, int(run.rng.integers(count - 1))] if count > 1 else list(range(count))
