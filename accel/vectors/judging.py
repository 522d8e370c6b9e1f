"""The full verdict on a folder of output files. The truth is derived again from the inputs, variances included."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import safetensors
from rich.console import Console
from rich.text import Text

from accel.core.text import printable
from accel.reports.terminal import say, show_table, table
from accel.vectors.manifest import Manifest, Vector, file_of
from refimpl.core.arrays import from_pairs, is_complex, slots
from refimpl.core.case import Case
from refimpl.core.case_file import load_case, read_arrays
from refimpl.core.dtypes import Array, name_of
from refimpl.core.errors import InvalidInput, listing
from refimpl.verdict.answer_key import AnswerKey
from refimpl.verdict.check import allowance_note, curing_allowance
from refimpl.verdict.expected import Truth

_HEADER_ROOM = 1 << 20  # bytes
_MOST_SHOWN = 3  # of each status, for each operator and dtype
_STATUSES = ("pass", "inconclusive", "warn", "fail")


class Ruling(NamedTuple):
    name: str
    case: Case
    status: Literal["pass", "inconclusive", "warn", "fail"]
    lines: tuple[str, ...] = ()
    usage: float = 0.0
    is_evidence: bool = False  # whether it passed with something to judge


class _Malformed(Exception):
    """An output file is not what the manifest asks for."""


def judge_outputs(folder: Path, manifest: Manifest, outputs: Path, *, strict: bool) -> Iterator[Ruling]:
    if not outputs.is_dir():
        raise InvalidInput(f"{outputs} is not a folder. It must hold NAME.safetensors for each vector.")
    for vector in manifest.vectors:
        case, _ = load_case(file_of(folder / "inputs", vector.name))
        yield _rule(vector, AnswerKey(case), file_of(outputs, vector.name), manifest.allow, strict)


def _rule(vector: Vector, key: AnswerKey, path: Path, allow: frozenset[str], strict: bool) -> Ruling:
    truths = key.truths(allow)
    try:
        results = {slot: _as_meant(slot, x, truths) for slot, x in _read(path, truths).items()}
        _check_form(results, truths, key)
    except _Malformed as error:  # in any suite
        return Ruling(vector.name, key.case, "fail", (str(error),))
    verdict = key.judge(results, allow)
    if verdict.status != "fail":
        is_evidence = verdict.is_evidence(in_place=bool(key.operator.spec.in_place))
        return Ruling(vector.name, key.case, verdict.status, (), verdict.usage, is_evidence)
    lines = [each.text for each in verdict.outputs if each.status == "fail"]
    if cure := curing_allowance(lambda more: key.judge(results, more), allow):
        lines.append(allowance_note(cure))
    return Ruling(vector.name, key.case, "warn" if vector.suite == "extreme" and not strict else "fail", tuple(lines))


def _read(path: Path, truths: Mapping[str, Truth]) -> dict[str, Array]:
    most = _HEADER_ROOM + sum(truth.value.nbytes for truth in truths.values())
    try:
        if path.stat().st_size > most:
            raise _Malformed(f"{path} is larger than its outputs can be, at most {most:,} bytes")
        return read_arrays(path)
    except FileNotFoundError:
        raise _Malformed(f"{path} is missing") from None
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Malformed(f"{path} is not a whole safetensors file ({error})") from None


def _as_meant(slot: str, stored: Array, truths: Mapping[str, Truth]) -> Array:
    """A complex output comes as pairs of parts, or in safetensors' own complex64."""
    if slot not in truths or not is_complex(truths[slot].value) or is_complex(stored):
        return stored
    try:
        return from_pairs(stored)
    except InvalidInput as error:
        raise _Malformed(f"{slot}: {str(error).rstrip('.')}") from None


def _check_form(results: Mapping[str, Array], truths: Mapping[str, Truth], key: AnswerKey) -> None:
    if results.keys() != truths.keys():
        raise _Malformed(f"the file holds {listing(sorted(results)) or 'no tensor'}; it must hold {listing(truths)}")
    for slot, result in results.items():
        seen, wanted = (name_of(result.dtype), result.shape), (key.dtypes[slot], truths[slot].value.shape)
        if seen != wanted:
            raise _Malformed(f"{slot} is {seen[0]} of shape {seen[1]}; it must be {wanted[0]} of shape {wanted[1]}")


class Summary:
    """It keeps words and counts only, since the vectors together may not fit in memory."""

    def __init__(self) -> None:
        self.counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.usage: dict[tuple[str, str], float] = defaultdict(float)
        self.judged: set[str] = set()
        self.shown: list[Sequence[str]] = []

    def add(self, ruling: Ruling) -> None:
        case = ruling.case
        first = case.operator.spec.first
        row = (case.op, next((str(x.dtype) for _, x in slots({first: case.values[first]})), ""))
        self.counts[row][ruling.status] += 1
        self.usage[row] = max(self.usage[row], ruling.usage)
        if ruling.is_evidence:
            self.judged.add(case.op)
        if ruling.lines and self.counts[row][ruling.status] <= _MOST_SHOWN:
            self.shown.append([f"{ruling.status.upper()}  {ruling.name}", *ruling.lines, f"case: {case.describe()}"])

    @property
    def status(self) -> str:
        if any(counts["fail"] for counts in self.counts.values()):
            return "fail"
        return "pass" if self.judged and self.judged == {op for op, _ in self.counts} else "nothing judged"

    def show(self, console: Console) -> None:
        for lines in self.shown:
            say(console, "\n  ".join(map(printable, lines)) + "\n")
        rows = table("operator", "dtype", *_STATUSES, "bound used")
        for row, counts in self.counts.items():
            used = f"{self.usage[row]:.0%}" if counts["pass"] else "–"
            rows.add_row(*map(Text, (*row, *(f"{counts[each]:,}" for each in _STATUSES), used)))
        show_table(console, rows)
        totals = sum(self.counts.values(), Counter[str]())
        counted = ", ".join(f"{totals[each]:,} {each}" for each in _STATUSES if totals[each])
        say(console, f"{self.status.upper()}. Vectors: {counted or 'none'}.")
