"""What `compare` found."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from accel.core.text import counted, printable
from accel.models.namesakes import some
from refimpl.verdict.verdict import SAMPLED, Status, Verdict, as_share

_MOST_LINES = 3  # of one verdict


@dataclass
class ModuleFailure:
    """A module that is wrong, and not only through another that is named."""

    module: str  # its dotted name, which is "" for the whole model
    kind: str  # its class
    verdict: Verdict
    notes: list[str] = field(default_factory=list)
    path: Path | None = None  # of its case
    unsaved: str | None = None  # why there is none
    targets: tuple[str, str] = ("", "")  # how `accel replay` finds the module and its namesake

    @property
    def resolution(self) -> float:
        """The smallest relative error that would have been rejected, in the coarsest of its wrong results."""
        return Verdict(tuple(each for each in self.verdict.outputs if each.status == "fail")).resolution

    def __str__(self) -> str:
        wrong = [each for each in self.verdict.outputs if each.status == "fail"]
        lines = [f"FAIL  {_name(self.module)} · {self.kind}", *(each.text for each in wrong[:_MOST_LINES])]
        if wrong[_MOST_LINES:]:
            lines.append(f"also wrong: {some(each.slot for each in wrong[_MOST_LINES:])}")
        command = ["accel", "replay", str(self.path), self.targets[0], "--reference", self.targets[1]]
        lines += [*filter(None, [self.verdict.note]), *self.notes, self.unsaved or f"replay: {shlex.join(command)}"]
        return "\n  ".join(map(printable, lines))


@dataclass
class Comparison:
    """What `compare` found. Each module is under one heading, by its dotted name, which is `""` for the whole model.

    Attributes:
        status: `"pass"`, `"fail"` or `"inconclusive"`.
        ok: Whether nothing failed, and no module is `undecided`.
        failures: One for each wrong module, with `module`, `verdict`, `resolution` and the `path` of its case.
        identical: The modules whose own code gave the reference's very numbers.
        passed: Those that agree within rounding, each with its resolution.
        undecided: Those that were not shown to agree and could get no verdict, each with why. The reference may be
            random or unable to run in float64, the verdict too coarse, or only one of the two in training mode.
        unjudged: Those that were never called, have no namesake, or are called differently in the two models, each with
            why. If one runs, it is judged as part of its caller.
        differing: The parameters and buffers whose values differ. That is no fault of a kernel, so both models are run
            with the reference's.
        resolution: The smallest relative error that would have been rejected, in the coarsest module. It is 0 if all
            are identical.
    """

    failures: list[ModuleFailure] = field(default_factory=list)
    identical: list[str] = field(default_factory=list)
    passed: dict[str, float] = field(default_factory=dict)
    undecided: dict[str, str] = field(default_factory=dict)
    unjudged: dict[str, str] = field(default_factory=dict)
    differing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Status:
        if self.failures:
            return "fail"
        return "pass" if (self.identical or self.passed) and not self.undecided else "inconclusive"

    @property
    def ok(self) -> bool:
        """Nothing failed, and all the code that ran was shown to agree with the reference."""
        return self.status == "pass"

    @property
    def resolution(self) -> float:
        """The smallest relative error that would have been rejected, in whichever module got a verdict."""
        found = [*self.passed.values(), *(each.resolution for each in self.failures)]
        return max(found, default=0.0 if self.identical else float("inf"))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Comparison {self._total()}>"

    def __str__(self) -> str:
        lines = [*_by_reason("no verdict", self.undecided), *_by_reason("not judged alone", self.unjudged)]
        if self.differing:
            lines.append(
                f"The two models hold different values in {some(self.differing)}. That is no fault of a kernel, though "
                "it changes the results. Both were run with the reference's."
            )
        return "\n".join([*self._failures(), *map(printable, [*lines, *self.notes, self._total()])])

    def _failures(self) -> Iterable[str]:
        """The same module of other layers takes one line."""
        groups = defaultdict(list)
        for each in self.failures:
            groups[_pattern(each.module), each.kind].append(each)
        for first, *others in groups.values():
            yield str(first)
            if others:
                yield "  " + printable(f"likewise: {some(each.module for each in others)}")

    def _total(self) -> str:
        counts = {
            "wrong": self.failures,
            "within rounding": self.passed,
            "identical to the reference": self.identical,
            "without a verdict": self.undecided,
            "not judged alone": self.unjudged,
        }
        total = sum(map(len, counts.values()))
        words = ", ".join(f"{len(each):,} {word}" for word, each in counts.items() if each)
        text = f"{self.status.upper()}: {counted(total, 'module')}: {words}."
        if not self.passed:
            return text
        coarsest = max(self.passed, key=self.passed.__getitem__)
        share = as_share(self.passed[coarsest])
        return f"{text} Resolution {share} in {_name(coarsest)}, the coarsest that passes ({SAMPLED})."


def _name(module: str) -> str:
    return module or "the model itself"


def _pattern(module: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def _by_reason(heading: str, reasons: Mapping[str, str]) -> list[str]:
    groups = defaultdict(list)
    for module, reason in reasons.items():
        groups[reason].append(_name(module))
    return [f"{heading}: {some(modules)}: {reason}" for reason, modules in groups.items()]
