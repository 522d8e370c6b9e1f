"""Many candidates, on several devices or a cluster, with a log from which an interrupted batch resumes."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.grading.grader import Grader
from accel.runtime.dask import Cluster
from accel.runtime.pool import in_processes
from accel.runtime.serialization import wrap
from accel.runtime.targets import has_name
from accel.validation.settings import parse_settings
from refimpl.core.errors import InvalidInput
from refimpl.core.files import writing

Line = dict[str, Any]

_START = b'{"format": 1, "candidate"'  # of every line


@dataclass(frozen=True, eq=False)
class _Job:
    task: str
    settings: dict[str, Any]
    candidate: str
    device: str | None  # for a cluster, whose workers are given none

    def run(self, device: str | None) -> Iterator[str]:
        """Each process makes its grader once."""
        key = repr((self.task, self.settings, device))
        if key not in _graders:
            _graders[key] = Grader(self.task, device=device or self.device, **self.settings)
        yield _graders[key].grade(self.candidate).to_json()


_graders: dict[str, Grader] = {}


def grade_all(
    task: str,
    settings: dict[str, Any],
    candidates: Sequence[str],
    devices: Sequence[str],
    cluster: Cluster | None,
    log: Path | None,
) -> Iterator[Line]:
    """Each candidate's line, as soon as it is known. Those that the `log` has already are not graded again."""
    _check_files(candidates)
    kinds = sorted({each.partition(":")[0] for each in devices})
    exam = repr((_content(task), _content(settings["inputs"]), kinds, sorted(settings.items())))
    keys = {each: hashlib.sha256(repr((exam, each, _content(each))).encode()).hexdigest()[:32] for each in candidates}
    earlier = _read(log) if log else {}
    yield from (done := [earlier[key] for key in keys.values() if key in earlier])
    # The whole batch meets the same cases, on every device and after an interruption.
    settings = settings | {"seed": done[0]["seed"] if done else parse_settings(seed=settings["seed"]).seed}
    jobs = [_Job(task, settings, each, next(iter(devices), None)) for each, key in keys.items() if key not in earlier]
    with contextlib.closing(_run(jobs, devices, cluster)) as answers:
        for index, text in answers:
            line = json.loads(text) | {"task": task, "key": keys[jobs[index].candidate]}
            if log:
                with writing(log, "the grades"), log.open("a", encoding="utf-8") as file:
                    print(json.dumps(line), file=file)
            yield line


def _run(jobs: list[_Job], devices: Sequence[str], cluster: Cluster | None) -> Any:
    if cluster or len(devices) > 1:
        run = cluster.run if cluster else functools.partial(in_processes, devices=devices)
        return run([wrap(each) for each in jobs])
    return ((index, text) for index, each in enumerate(jobs) for text in each.run(None))


def _content(target: str | None) -> bytes | None:
    """Of the file that a target names, if it names one."""
    files = (Path(each) for each in (target, target.rpartition(":")[0])) if target else ()
    return next((each.read_bytes() for each in files if each.is_file()), None)


def _check_files(candidates: Sequence[str]) -> None:
    """A mistyped path is no fault of a candidate's."""
    for place in (each.rpartition(":")[0] if has_name(each) else each for each in candidates):
        if (place.endswith(".py") or "/" in place or os.path.isdir(place)) and not os.path.isfile(place):
            raise InvalidInput(f"the candidate {place} is not a file. Give file.py, or file.py:name.")


def _read(log: Path) -> dict[str, Line]:
    """A last line that an interruption has cut short is removed. A file that holds anything else is left as it is."""
    if not log.is_file():
        return {}
    found, lines = dict[str, Line](), log.read_bytes().splitlines(keepends=True)
    for number, text in enumerate(lines, 1):
        try:
            found |= {line["key"]: line} if text.strip() and (line := json.loads(text)) else {}
        except (ValueError, KeyError, TypeError):
            if text.endswith(b"\n") or not (text.startswith(_START) or _START.startswith(text)):
                raise InvalidInput(f"line {number} of {log} is no grade. Give --out a file of its own.") from None
            with writing(log, "the grades"):
                os.truncate(log, sum(map(len, lines[:-1])))
            return found
    if lines and not lines[-1].endswith(b"\n"):
        with writing(log, "the grades"), log.open("ab") as file:
            file.write(b"\n")
    return found
