"""What a benchmark is asked to do, and what it finds. Times are in seconds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from refimpl.core.limits import LimitWords

FORWARD, BACKWARD = "forward", "backward"
FASTEST, COPY = "fastest", "copy"


@dataclass(frozen=True)
class Request:
    target: str | None = None
    ops: Sequence[str] = ()
    device: str | None = None
    limits: LimitWords = field(default_factory=lambda: LimitWords())
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    peers: Sequence[str] = ()  # with none named, the usual ones
    compile: bool = True
    seconds: float = 0.0  # for each contender and direction
    seed: int = 0
    reference: str | None = None
    inputs: str | None = None


@dataclass(frozen=True)
class Timing:
    median: float
    low: float  # the quartiles
    high: float
    runs: int
    host: float  # how long the call takes to return
    queued: float | None = None  # if the device waited for the host: the median once it does not
    peak_bytes: int | None = None

    @property
    def unhindered(self) -> float:
        return min(self.queued or self.median, self.median)


@dataclass
class Race:
    """One direction of a workload. A peer that has no timing has its reason."""

    flops: float
    bytes: int
    limit: float | None = None  # the least time that the hardware allows
    own: Timing | None = None
    peers: dict[str, Timing | str] = field(default_factory=dict)

    def ratios(self, measure: str = "median") -> dict[str, float]:
        """How many times faster the kernel is than each peer, and than the fastest."""
        if self.own is None:
            return {}
        timed = {name: each for name, each in self.peers.items() if isinstance(each, Timing)}
        ratios = {name: getattr(each, measure) / getattr(self.own, measure) for name, each in timed.items()}
        return ratios | {FASTEST: min(ratios.values())} if ratios else {}

    def share(self, measure: str = "median") -> float | None:
        return self.limit / getattr(self.own, measure) if self.limit and self.own else None


@dataclass
class Result:
    """One kernel on one workload."""

    name: str
    group: str
    op: str
    kernel: str
    device: str
    dtype: str
    peers: tuple[str, ...]
    allow: frozenset[str]
    is_long: bool
    status: str = "not run"  # or pass, inconclusive, unjudged, fail, refused
    detail: str = ""
    backend: str | None = None  # that dispatch chose
    races: dict[str, Race] = field(default_factory=dict)


@dataclass(frozen=True)
class Mean:
    geometric: float
    least: float
    count: int

    @classmethod
    def of(cls, values: list[float]) -> "Mean":
        return cls(statistics.geometric_mean(values), min(values), len(values))


class Machine(NamedTuple):
    devices: dict[str, str]  # each one's model
    threads: int
    versions: dict[str, str]  # by library


@dataclass
class Benchmark:
    request: Request
    machine: Machine | None = None
    hardware: dict[str, dict[str, float]] = field(default_factory=dict)  # by device: copy's B/s, each dtype's FLOP/s
    results: list[Result] = field(default_factory=list)
    seconds: float = 0.0
    interrupted: bool = True  # until it has finished

    @property
    def status(self) -> str:
        seen = {each.status for each in self.results}
        if "fail" in seen or self.interrupted:
            return "fail" if "fail" in seen else "interrupted"
        return "pass" if seen - {"refused"} else "nothing judged"

    def groups(self) -> dict[tuple[str, str, str], list[Race]]:
        """The races that were timed, by group, kernel and direction."""
        groups: dict[tuple[str, str, str], list[Race]] = {}
        for result in self.results:
            for direction, race in result.races.items():
                if race.own:
                    groups.setdefault((result.group, result.kernel, direction), []).append(race)
        return groups


def mean_ratios(races: list[Race], measure: str = "median") -> dict[str, Mean]:
    ratios = [race.ratios(measure) for race in races]
    names = dict.fromkeys(name for each in ratios for name in each)
    return {name: Mean.of([each[name] for each in ratios if name in each]) for name in names}


def mean_share(races: list[Race], measure: str = "median") -> Mean | None:
    shares = [share for race in races if (share := race.share(measure))]
    return Mean.of(shares) if shares else None
