"""How a run goes, whatever the kernel."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accel.validation.budget import Budget, parse_budget
from accel.validation.known_file import KnownList, load_known
from refimpl.cases.plan import SUITES
from refimpl.core.errors import InvalidInput, unknown

_DEFAULT_SUITES = ("core", "extreme")
DEFAULT_EXAMPLES = 40
DEFAULT_TIMEOUT = 120.0
_MOST_EXAMPLES = 1_000_000


@dataclass(frozen=True)
class Settings:
    seed: int
    suites: tuple[str, ...] = _DEFAULT_SUITES
    strict: bool = False
    examples: int = DEFAULT_EXAMPLES
    timeout: float = DEFAULT_TIMEOUT
    isolate: bool = True
    forbid_torch: bool = False
    jobs: int | None = None  # None leaves it to the run
    folder: Path = Path(".accel/failures")
    environment: Mapping[str, str] = field(default_factory=dict)  # further variables for the worker
    known: KnownList | None = None
    scheduler: str | None = None
    devices: tuple[str, ...] = ()  # all that were named; those of one type share its work
    is_fresh_import: bool = False  # the kernel's modules are as a worker's import leaves them, as on the command line
    budget: Budget | None = None
    quick: bool = False
    fail_fast: bool = False
    may_add_huge: bool = False  # no suites were named, so a device with the memory gets that one too
    heat_maps: bool = False  # they take further runs of the kernel


def parse_settings(
    *,
    seed: int | None = None,
    suites: Iterable[str] | None = None,
    strict: bool = False,
    examples: int | None = None,
    timeout: float | None = None,
    isolate: bool = True,
    forbid_torch: bool = False,
    jobs: int | None = None,
    known: Any = None,
    scheduler: str | None = None,
    budget: Any = None,
    quick: bool = False,
    fail_fast: bool = False,
) -> Settings:
    """A seed that is not given is drawn afresh, so that no kernel can be fitted to the cases."""
    names = _DEFAULT_SUITES if suites is None else (suites,) if isinstance(suites, str) else tuple(suites)
    for name in names or ("",):
        if name not in SUITES:
            raise unknown("suite", name, SUITES)
    seed = secrets.randbelow(10**6) if seed is None else seed
    examples, timeout = (
        DEFAULT_EXAMPLES if examples is None else examples,
        DEFAULT_TIMEOUT if timeout is None else timeout,
    )
    if not hasattr(seed, "__index__"):
        raise InvalidInput(f"seed={seed!r}; it must be a whole number.")
    if not hasattr(examples, "__index__") or not 0 <= examples <= _MOST_EXAMPLES:
        raise InvalidInput(f"examples={examples!r}; it must be a whole number from 0 to {_MOST_EXAMPLES:,}.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidInput(f"timeout={timeout!r}; it must be a positive number of seconds.")
    if jobs is not None and (not hasattr(jobs, "__index__") or jobs < 1):
        raise InvalidInput(f"jobs={jobs!r}; it must be a whole number from 1 up.")
    if (jobs or 1) > 1 and not isolate:
        raise InvalidInput(f"jobs={jobs} needs processes of its own, which isolate=False rules out.")
    if scheduler is not None and not (isinstance(scheduler, str) and scheduler.strip()):
        raise InvalidInput(f"scheduler={scheduler!r}; it must be an address, such as tcp://127.0.0.1:8786.")
    if scheduler and (jobs or not isolate):
        raise InvalidInput("a scheduler's workers are the jobs, so it goes with neither jobs= nor isolate=False.")
    if quick and budget is not None:
        raise InvalidInput("quick runs only the constructed cases, and a budget is for searching on. Give one of them.")
    switches = bool(isolate), bool(forbid_torch)
    settings = Settings(
        int(seed),
        names,
        bool(strict),
        0 if quick else int(examples),
        min(timeout, 1e6),
        *switches,
        jobs,
        scheduler=scheduler,
        budget=parse_budget(budget),
        quick=bool(quick),
        fail_fast=bool(fail_fast),
        may_add_huge=suites is None and not (quick or scheduler),
    )
    return with_known(settings, known)


def with_known(settings: Settings, known: Any) -> Settings:
    if known is None:
        return settings
    if settings.fail_fast:
        raise InvalidInput(
            "known failures are told by their causes, which fail_fast does not look for. Give one of them."
        )
    return replace(settings, known=load_known(known))
