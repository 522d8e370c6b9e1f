"""One fault that a run found."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from accel.core.text import counted, printable
from accel.reports.heat_map import HeatMap
from refimpl.core.case import Case

if TYPE_CHECKING:
    from accel.validation.known_file import Entry


@dataclass(frozen=True, repr=False)
class Finding:
    """One fault, however many cases hit it. `str()` says all of it.

    Attributes:
        op: The operator.
        kernel: The kernel's name.
        device: Where it ran.
        dtypes: The dtypes in which it shows. A finding of the `core` suite takes in failures of the `extreme` suite
            only in these. In another dtype they are a warning of their own.
        suite: `"core"`, `"extreme"` or `"huge"`.
        symptom: The kind of failure, such as `"wrong"` or `"crash"`. docs/formats.md#known-failures lists them.
        summary: What was seen, in one line.
        causes: What was observed when one thing was varied at a time, with the most telling first.
        notes: Further remarks.
        count: How many cases hit it.
        case: The smallest of them, as a `refimpl.Case`.
        path: The file in which that is saved. It is under `.accel/failures`, or if that cannot be written, in a
            temporary folder.
        replay: The command that runs it again.
        script: A script for a bug report, which needs only torch and the kernel.
        reason: Why it is accepted, if it is a known failure. Otherwise None.
    """

    op: str
    kernel: str
    device: str
    dtypes: tuple[str, ...]
    suite: str
    symptom: str
    summary: str
    causes: tuple[str, ...]
    notes: tuple[str, ...]
    count: int
    case: Case
    path: Path
    replay: str
    script: str
    reason: str | None = None
    tags: tuple[str, ...] = ()
    is_error: bool = True
    entry: "Entry | None" = None  # the known failure that would accept it
    heat_map: HeatMap | None = None
    unsaved: str | None = None  # why nothing is at `path`
    parts: tuple["Finding", ...] = ()  # if it stands for several that one declaration would remove

    @property
    def entries(self) -> str:
        """What a list of known failures needs to accept it, as TOML."""
        return "\n\n".join(each.entry.as_toml() for each in self.parts or [self] if each.entry)

    @property
    def level(self) -> str:
        return "known" if self.reason is not None else "fail" if self.is_error else "warn"

    def __str__(self) -> str:
        title = f"{self.level.upper()}  {self.op} · {self.kernel} · {', '.join(self.dtypes)} · {self.device}"
        lines = [self.summary, f"smallest case: {self.case.describe()}", *(f"cause: {cause}" for cause in self.causes)]
        files = [f"replay: {self.replay}", f"script: {self.path.with_suffix('.py')}"]
        lines += [*self.notes, *([self.unsaved] if self.unsaved else files)]
        lines += [] if self.reason is None else [f"reason: {self.reason}"]
        return "\n  ".join(map(printable, [f"{title} · {counted(self.count, 'case')}", *lines]))

    def __repr__(self) -> str:
        return f"<Finding {self}>"
