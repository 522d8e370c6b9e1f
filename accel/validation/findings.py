"""Writing faults up as findings, and saving their cases."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from accel.dispatch.conventions import positional_names
from accel.dispatch.registry import Kernel
from accel.reference.forms import Caller, Slot
from accel.reports.finding import Finding
from accel.reports.report import Cell
from accel.reports.script import standalone_script
from accel.runtime.targets import origin
from accel.validation.case_store import CaseStore
from accel.validation.declaration import Declaration
from accel.validation.diagnosis.grouping import Fault
from accel.validation.known import entry_for
from accel.validation.outcome import Outcome
from accel.validation.settings import Settings
from refimpl.core.case_file import SavedKernel, encode_case
from refimpl.core.errors import listing
from refimpl.core.files import write_atomically
from refimpl.verdict.answer_key import NO_BACKWARD, NO_GRADIENT

_MOST_LISTED = 6
_EXCLUDABLE = ("exception", "refusal", "crash", "timeout", "out of memory")  # what a missing limit looks like


class Archive:
    """One kernel's saved cases. Those saved before shrinking are removed once smaller ones stand for them."""

    def __init__(self, kernel: Kernel, device: str, settings: Settings) -> None:
        self.kernel, self.device, self.store = kernel, device, CaseStore(settings.folder)
        self._kept: set[Path] = set()
        self._about: SavedKernel = {
            "name": kernel.name,
            "target": kernel.target,
            "device": device,
            "allow": sorted(kernel.limits.allow),
            "clobbers": kernel.limits.clobbers,
            "forbid_torch": settings.forbid_torch,
            "batch_invariant": kernel.limits.batch_invariant,
            **origin(kernel.operator),
        }

    def save(self, outcome: Outcome, **finding: Unpack[SavedKernel]) -> tuple[Path, str | None]:
        content = encode_case(outcome.case, self._about | finding)
        digest = hashlib.sha256(content + outcome.text.encode(errors="replace")).hexdigest()
        return self.store.save(f"{outcome.case.op}-{digest[:8]}.safetensors", content)

    def keep(self, outcome: Outcome, **finding: Unpack[SavedKernel]) -> tuple[Path, str, str | None]:
        """The case's path; its standalone script, which is saved beside it; and why it is not saved, if so."""
        path, trouble = self.save(outcome, **finding)
        self._kept.add(path)
        script = standalone_script(self.kernel, self.device, outcome, path)
        try:
            write_atomically(path.with_suffix(".py"), script.encode())
        except OSError as error:
            trouble = trouble or f"the case is {path}, but its script could not be saved: {error.strerror}"
        return path, script, trouble

    def tidy(self) -> None:
        for path in self.store.created - self._kept:
            path.unlink(missing_ok=True)


def write_up(
    fault: Fault, faults: Sequence[Fault], archive: Archive, cells: list[Cell], carried: Sequence[str]
) -> Finding:
    """`faults` are all of the kernel's. `carried` names the caller's state and settings that the worker took over."""
    kernel, shown = archive.kernel, fault.shown
    failures = [each for each in fault.failures if each.counted] or fault.failures
    dtypes = tuple(dict.fromkeys([fault.first.space.dtype, *(each.space.dtype for each in failures)]))
    causes = list(_true_causes(fault, faults))
    notes = [fault.note] if fault.note else []
    if shown.symptom == "accepted":
        others = list(dict.fromkeys(each.outcome.case.invalid for each in failures if each.space is fault.first.space))[
            1:
        ]
        notes += [f"also accepted: {each}" for each in others[:_MOST_LISTED]]
    advice = sorted((cause.advice for cause in fault.causes if cause.advice), key=_what_it_gives_up)
    if clean := [
        cell.dtype for cell in cells if cell.passed and cell.dtype not in dtypes and shown.symptom != "accepted"
    ]:
        causes.append(f"does not happen in {listing(clean, 'or')}")
        advice += [] if advice else [f"dtypes={clean}"]
    if shown.symptom == "refusal":
        notes.append("the kernel refused a call that its limits admit, so its declaration is wrong")
    if advice and not kernel.is_native and (shown.symptom in _EXCLUDABLE or advice[0].startswith("clobbers")):
        notes.append(f"if it is not meant for this, declare {advice[0]}")
    if shown.symptom in ("wrong", "exception"):
        notes += _misnamed(kernel)
    if carried:
        notes.append(f"it ran with the caller's {listing(carried[:_MOST_LISTED])}, which a replay does not set")
    entry = entry_for(fault, kernel, archive.device, dtypes)
    path, script, trouble = archive.keep(shown, suite=fault.first.suite, causes=entry.causes)
    return Finding(
        op=kernel.operator.name,
        kernel=kernel.name,
        device=archive.device,
        dtypes=dtypes,
        suite=fault.first.suite,
        symptom=shown.symptom,
        summary=shown.text,
        causes=tuple(causes),
        notes=tuple(notes),
        count=len(failures),
        case=shown.case,
        path=path,
        replay=_replay_command(path, kernel),
        script=script,
        tags=tuple(dict.fromkeys(tag for cause in fault.causes for tag in (cause.tag, *cause.extra_tags))),
        heat_map=fault.heat_map,
        entry=entry,
        unsaved=trouble,
    )


def _what_it_gives_up(advice: str) -> int:
    """To do without a tensor leaves more untested than most limits do, and to do without gradients still more."""
    return 2 if advice == "grad=False" else int(advice.endswith("[None]}"))


def _misnamed(kernel: Kernel) -> list[str]:
    """A note if the kernel calls one of its arguments by the name of another."""
    function, operator = kernel.function, kernel.operator
    sent, names = list(operator.required), set(operator.signature.parameters)
    if isinstance(caller := kernel.function, Caller):
        function, sent = caller.code.source, [x if isinstance(x, Slot) else "" for x in caller.form.args]
    for own, given in zip(positional_names(function), sent):
        if given and own != given and own in names:
            order = listing(filter(None, sent))
            return [f"its parameter `{own}` is sent `{given}`, since {operator.name} takes {order} by position"]
    return []


def _true_causes(fault: Fault, faults: Sequence[Fault]) -> Iterator[str]:
    """A cause was tested on the case that is shown. Its word "only" must also stand up to the run's other failures."""
    alike = [failure for each in faults for failure in each.failures if failure.outcome.kind == fault.shown.kind]
    for cause in (each for each in fault.causes if each.text):
        has_it, failures = cause.holds or cause.observed, fault.failures if cause.identity else alike
        others = (each for each in failures if each.suite == fault.first.suite)
        if not (cause.text.startswith("fails only") and has_it) or all(has_it(x.space, x.recipe) for x in others):
            yield cause.text
        elif cause.holds:
            yield f"this case {cause.text}"


def _in_brief(finding: Finding) -> str:
    summary = finding.summary.partition(f". {NO_BACKWARD}")[0]
    return summary if finding.symptom == NO_GRADIENT else "; ".join([*finding.causes[:1], summary])


def gathered(faults: Sequence[Fault], findings: Sequence[Finding], declaration: Declaration) -> list[Finding]:
    """The findings, with one in the place of all those that the declaration would remove."""
    parts = [
        finding
        for fault, finding in zip(faults, findings)
        if finding.symptom in ("exception", NO_GRADIENT)
        and finding.suite == "core"
        and all(declaration.excludes(x.space, x.recipe) for x in fault.failures if x.counted and x.suite == "core")
    ]
    if len(parts) < 2:
        return list(findings)
    notes = [f"if it is not meant for these, declare {declaration.as_python()}"]
    notes += [f"on the command line: {flags}"] if (flags := declaration.as_flags()) else []
    whole = replace(
        parts[0],
        dtypes=tuple(dict.fromkeys(dtype for each in parts for dtype in each.dtypes)),
        summary=f"it does not take {len(parts)} kinds of call that its limits admit",
        causes=tuple(map(_in_brief, parts)),
        notes=tuple(notes),
        count=sum(each.count for each in parts),
        tags=tuple(dict.fromkeys(tag for each in parts for tag in each.tags)),
        parts=tuple(parts),
    )
    return [whole, *(each for each in findings if not any(each is part for part in parts))]


def _replay_command(path: Path, kernel: Kernel) -> str:
    """With a blank for each piece of code that the case cannot name."""
    words, oracle = ["accel", "replay", str(path)], kernel.operator.oracle
    if kernel.target is None:
        words.append("TARGET")
    if oracle and oracle.target is None:
        words += ["--reference", "REFERENCE"]
    return shlex.join(words)
