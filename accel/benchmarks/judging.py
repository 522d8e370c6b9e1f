"""The verdict on the slices of a result. It needs no torch, so it can run in other processes."""

from collections.abc import Mapping
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.verdict.answer_key import AnswerKey
from refimpl.verdict.check import allowance_note, curing_allowance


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
