"""What came of one case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from accel.runtime.messages import Activity
from refimpl.core.arrays import owner
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.verdict.answer_key import AnswerKey
from refimpl.verdict.verdict import Judgement, Verdict

BATCH_VARIANCE = "batch variance"
DECLINING = ("refusal", "exception")  # how a kernel meets a call that it was not written for
UNSTEADY, UNRECORDED_WRITE = CAUTIONS = ("unsteady", "unrecorded write")  # symptoms that are only ever warnings


@dataclass
class Outcome:
    status: Literal["pass", "inconclusive", "fail", "untested"]
    case: Case
    symptom: str = ""
    text: str = ""
    tag: str = ""  # the cause, where the symptom alone tells it
    operand: str = ""  # the one that the tag is about
    signature: str = ""  # of an exception
    verdict: Verdict = field(default_factory=lambda: Verdict(()))
    key: AnswerKey | None = None
    results: Mapping[str, Array] = field(default_factory=dict)
    cautions: dict[str, str] = field(default_factory=dict)  # by symptom: what is amiss, though the values are right
    unreturned: tuple[str, ...] = ()
    is_too_slow: bool = False  # for Triton's interpreter, in which it timed out
    is_compared: bool = False  # with some of its rows alone
    is_doubtful: bool = False  # Triton's interpreter computed in bfloat16, so a wrong result would have been excused
    activity: Activity = field(default_factory=Activity)

    @property
    def wrong(self) -> list[Judgement]:
        return [each for each in self.verdict.outputs if each.status == "fail"]

    @property
    def wrong_names(self) -> frozenset[str]:
        return frozenset(owner(each.slot) for each in self.wrong)

    @property
    def kind(self) -> tuple[str, str]:
        """What two failures must share to be the same failure, seen at different inputs."""
        return self.symptom, self.signature or self.tag
