"""Matching findings to known failures, by the facts that neither a seed nor shrinking changes."""

import fnmatch
import math
import re
from collections.abc import Collection, Sequence

from accel.core.text import printable
from accel.dispatch.registry import Kernel
from accel.reports.finding import Finding
from accel.reports.report import Cell
from accel.validation.diagnosis.grouping import Fault
from accel.validation.known_file import Entry, KnownList
from refimpl.core.operators import find_operator
from refimpl.verdict.answer_key import NO_GRADIENT

_WORDY = ("exception", "refusal", "crash", "bad result", "fallback")  # symptoms that only their text tells apart
_NEVER_STUDIED = ("accepted", "unsteady", "unrecorded write")
_TAIL = re.compile(r"; its last words: .*| \([^()]*:\d+\)$|[^ -~].*", re.DOTALL)
_VARYING = re.compile(
    r"(?:[(\[][\d, -]*[)\]]|0x[\da-f]+|-?\d[\d.]*(?:e[+-]?\d+)?|\b(?:b?float|half|double)(?:\d+|\b))+", re.I
)


def entry_for(fault: Fault, kernel: Kernel, device: str, dtypes: tuple[str, ...]) -> Entry:
    """The narrowest entry that accepts a fault whatever the seed. Its reason is left to fill in."""
    shown, causes = fault.shown, _causes(fault)
    return Entry(
        op=kernel.operator.name,
        kernel=_without_folders(kernel),
        device=device.partition(":")[0],
        dtypes=dtypes,
        suite=fault.first.suite,
        symptom=shown.symptom,
        causes=causes,
        message=_stable(shown.text) if shown.symptom in _WORDY or "form" in causes else None,
        reason="",
    )


def _causes(fault: Fault) -> tuple[str, ...]:
    """The identities by which faults are told apart, and what else distinguishes those that have none."""
    causes = {each.tag if each.identity == "allowance" else each.identity for each in fault.causes if each.identity}
    shown, operator = fault.shown, fault.shown.case.operator
    if shown.symptom == "wrong" and shown.wrong:
        if shown.wrong[0].worst is None and math.isinf(shown.wrong[0].usage):
            causes.add("form")
        if not causes and not shown.wrong_names & set(operator.outputs):
            causes.add("gradients")
    if not fault.claims and shown.symptom not in _NEVER_STUDIED:
        causes.add("unexplained")
    return tuple(sorted(_essential(causes)))


def _essential(causes: Collection[str]) -> set[str]:
    """Once the wrong formula is known, the options that seem to matter depend on which case was studied."""
    has_formula = any(each.startswith("variant:") for each in causes)
    return {each for each in causes if not (has_formula and each.startswith("option:"))}


def _stable(text: str) -> str:
    """A message with `*` for what depends on the case.

    >>> _stable("raised ValueError: got (3, 17) in float16, not 64 (kernels.py:12)")
    'raised ValueError: got * in *, not *'
    """
    return _VARYING.sub("*", _TAIL.sub("", text))


def _without_folders(kernel: Kernel) -> str:
    return kernel.name if kernel.backend else kernel.name.rpartition("/")[2]


def _is_about(entry: Entry, kernel: Kernel, device: str) -> bool:
    """A function has the same entry whether it was passed in Python or named on the command line."""
    names = {kernel.name}
    for name in () if kernel.backend else (kernel.name, kernel.target or kernel.name):
        names |= {name.removeprefix("./"), name.rpartition("/")[2], name.rpartition(":")[2]}
    is_placed = entry.device in (None, device, device.partition(":")[0])
    return entry.op == kernel.operator.name and is_placed and any(_fits(entry.kernel, name) for name in names)


def _fits(pattern: str, text: str) -> bool:
    """Only `*` is special."""
    return fnmatch.fnmatchcase(text, re.sub(r"[?\[]", r"[\g<0>]", pattern))


class Ledger:
    """A list's entries, and what a run has made of them."""

    def __init__(self, known: KnownList | None) -> None:
        self.known, self.entries = known, known.entries if known else ()
        self._used: set[Entry] = set()
        self._covered: set[Entry] = set()

    def reason_for(self, finding: Finding, kernel: Kernel) -> str | None:
        """Why a finding is accepted, if it is so in each of its dtypes."""
        matches = [each for each in self.entries if _is_about(each, kernel, finding.device) and _matches(each, finding)]
        self._used.update(matches)
        accepted = {dtype for each in matches for dtype in each.dtypes or finding.dtypes}
        return "; ".join(dict.fromkeys(each.reason for each in matches)) if accepted >= set(finding.dtypes) else None

    def cover(self, kernel: Kernel, cells: Sequence[Cell], suites: Sequence[str]) -> None:
        """Note the entries whose faults these cells would have shown."""
        for entry in (each for each in self.entries if (each.suite or "core") in suites):
            own = (
                cell for cell in cells if _is_about(entry, kernel, cell.device) and cell.evidence and not cell.errors
            )
            able = {cell.dtype for cell in own if all(_was_tried(cause, cell) for cause in entry.causes or ())}
            if able and able >= set(entry.dtypes or ()):
                self._covered.add(entry)

    def stale(self) -> list[str]:
        return [
            printable(f"entry {number} of {self.known.path} matches nothing: {each.op} · {each.kernel}: {each.reason}")
            for number, each in enumerate(self.entries, 1)
            if self.known and each in self._covered - self._used
        ]


def _matches(entry: Entry, finding: Finding) -> bool:
    causes = finding.entry and finding.entry.causes
    return (
        entry.suite in (None, finding.suite)
        and (entry.symptom in (None, finding.symptom) or _is_missing_backward(entry, finding))
        and (entry.causes is None or _essential(entry.causes) == _essential(causes or ()))
        and (entry.message is None or _fits(f"*{entry.message}*", finding.summary))
        and (entry.dtypes is None or bool(set(entry.dtypes) & set(finding.dtypes)))
    )


def _is_missing_backward(entry: Entry, finding: Finding) -> bool:
    """Lists of the first release call it a refusal, and give the backward's error as the message."""
    return (entry.symptom, finding.symptom) == ("refusal", NO_GRADIENT) and entry.message is not None


def _was_tried(cause: str, cell: Cell) -> bool:
    """Whether the run's limits left in the cases that a cause needs."""
    kind, _, name = cause.partition(":")
    layouts = {value for knob, values in cell.tried.items() if knob.startswith("layout:") for value in values}
    sizes = {size for axis in find_operator(cell.op).spec.axes if axis != "ndim" for size in cell.tried.get(axis, ())}
    needs = {
        "layout": bool(layouts - {"contiguous", "unaligned"}),
        "alignment": "unaligned" in layouts,
        "empty": 0 in sizes,
        "one": 1 in cell.tried.get(name, ()),
        "residue": any(size % 2 and size > 1 for size in sizes),
        "beyond": name.isdecimal() and max(sizes, default=0) > int(name),
    }
    knob = {"option": name, "unequal": name, "size": name, "shape": cause, "ndim": "ndim"}.get(kind)
    knob = "grad" if "grad" in kind else knob
    return len(cell.tried.get(knob, ())) > 1 if knob else needs.get(kind, True)
