"""How long a run searches: a budget that the user gives, or else what the kernel's own speed allows."""

import math
import re
import reprlib
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from refimpl.core.errors import InvalidInput

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_PART = r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*"
_MOST_CASES, _MOST_SECONDS = 10**9, 30 * 24 * 3600
_LONGEST_TEXT = 40

# Without a budget, in seconds for each dtype:
_RUNNING = 25.0  # in the kernel's calls, compiling aside
_COMPILING = 60.0  # of compiling. Past it the search ends, though not the constructed cases
_COMPILING_SIZES = 15.0  # of compiling, past which a kernel that does so for each size gets no new sizes
_IN_ALL = 45.0  # past which the search ends, as with a formula that is slow
_SAMPLING, _SAMPLING_AT_GIVEN_SIZES = 25.0, 12.0  # against a torch reference
_USUAL_PREPARATION = 3.0
_FEWEST_CASES = 30  # that are run however slow they are
_FEWEST_SAMPLED = 2
_SLOW = 0.02  # for a typical case
_SOME = 3
_RECENT, _MOSTLY = 20, 0.9  # a kernel compiles for each size if it did so for this share of the last new ones


class Budget(NamedTuple):
    cases: float = math.inf
    seconds: float = math.inf


def parse_budget(given: Any) -> Budget | None:
    """
    >>> parse_budget("1m 30s").seconds, parse_budget("20,000").cases
    (90.0, 20000)
    """
    if given is None:
        return None
    is_plain = not isinstance(given, bool) and (isinstance(given, str) or hasattr(given, "__index__"))
    text = (given if isinstance(given, str) else f"{min(given, 10**20)}").strip().lower() if is_plain else ""
    text = f"{given.total_seconds():f}s" if hasattr(given, "total_seconds") else text[:_LONGEST_TEXT]
    if match := re.fullmatch(r"(\d[\d,_]*)\s*(?:cases?)?", text):
        if 0 < (cases := int(re.sub("[,_]", "", match[1]))) <= _MOST_CASES:
            return Budget(cases=cases)
    elif re.fullmatch(f"(?:{_PART})+", text):
        parts = (
            (float(n), unit if unit == "ms" else unit.removesuffix("s") or unit) for n, unit in re.findall(_PART, text)
        )
        if 0 < (seconds := sum(n * _UNITS.get(unit, math.nan) for n, unit in parts)) <= _MOST_SECONDS:
            return Budget(seconds=seconds)
    raise InvalidInput(
        f"budget={reprlib.repr(given)}; it must be a time such as '90s', '10m' or '2h', up to 30 days, or a number "
        f"of cases from 1 to {_MOST_CASES:,}."
    )


def seconds_of_sampling(preparation: float, sizes_vary: bool) -> float:
    """For the cases of a torch reference. At given sizes, which may be huge, a slow preparation takes up to half.

    >>> [seconds_of_sampling(each, False) for each in (1, 5, 60)], seconds_of_sampling(60, True)
    ([12.0, 10.0, 6.0], 25.0)
    """
    if sizes_vary:
        return _SAMPLING
    return max(_SAMPLING_AT_GIVEN_SIZES - max(preparation - _USUAL_PREPARATION, 0), _SAMPLING_AT_GIVEN_SIZES / 2)


class Meter:
    """What one unit has spent."""

    def __init__(self, budget: Budget | None, sampling: float = math.inf) -> None:
        """`sampling` are the seconds after which a run against a torch reference ends, whose truths are dear."""
        self.sampling = sampling
        self.budget, self.started = budget, time.monotonic()
        self.cases, self.running, self.compiling = 0, 0.0, 0.0
        self.sizes: dict[tuple[int, ...], None] = {}  # that the kernel has met
        self.keeps_sizes = False
        self._held_up = 0.0  # seconds by which loading and compiling have delayed the run
        self._compiled_anew, self._recent = deque[bool](maxlen=_RECENT), deque[float](maxlen=_RECENT)
        self._quickest = math.inf  # seconds for each unit of a case's cost

    def note(self, sizes: tuple[int, ...], cost: int, seconds: Sequence[float], waited: float) -> None:
        """`seconds` are those of a case's calls. A first that takes far longer than the second has compiled.

        The truth is computed meanwhile, so the run may have `waited` for less than that.
        """
        self.cases += 1
        if self.cases == 1 or not seconds:  # the first loads what any would need
            self._held_up += min(sum(seconds[:1]), waited)
            return
        compiling = seconds[0] - seconds[-1] if seconds[0] > 5 * seconds[-1] + _SLOW else 0.0
        self._held_up += min(compiling, waited)
        self.compiling, self.running = self.compiling + compiling, self.running + sum(seconds) - compiling
        if len(seconds) > 1:
            self._recent.append(sum(seconds) - compiling)
            self._quickest = min(self._quickest, self._recent[-1] / max(cost, 1))
            if sizes not in self.sizes:
                self._compiled_anew.append(compiling > 0)
            self.sizes[sizes] = None
        is_for_each_size = sum(self._compiled_anew) >= _MOSTLY * _RECENT
        self.keeps_sizes |= not self.budget and is_for_each_size and self.compiling > _COMPILING_SIZES

    @property
    def does_compile(self) -> bool:
        return sum(self._compiled_anew) >= _SOME

    def is_too_dear(self, cost: int) -> bool:
        """Whether a slow kernel would spend a good part of its time on such a case, even at its best speed so far."""
        if not self._recent or statistics.median(self._recent) < _SLOW:
            return False
        left = self.budget.seconds - self._elapsed if self.budget else _RUNNING - self.running
        return cost * self._quickest > max(left / 10, 2 * statistics.median(self._recent))

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self.started

    def why_to_stop(self) -> str | None:
        if self.budget:
            is_spent = self.cases >= self.budget.cases or (self.cases > 2 and self._elapsed >= self.budget.seconds)
            return "the budget was spent" if is_spent else None
        if self.cases >= _FEWEST_SAMPLED and self._elapsed - self._held_up > self.sampling:
            return f"the cases and their sampled truths took {self.sampling:.0f} s"
        if self.cases < _FEWEST_CASES:
            return None
        if self.running > _RUNNING:
            return f"the kernel is slow, at {self.running / self.cases:.2g} s a case"
        return self.why_no_new_sizes() if self.keeps_sizes and self.compiling > _COMPILING else None

    def why_no_new_sizes(self) -> str:
        return f"the kernel compiles for each size, and had done so for {len(self.sizes)}"

    def why_not_to_search(self) -> str | None:
        if self.budget:
            return None
        if self.compiling > _COMPILING:
            return f"the kernel spent {self.compiling:.0f} s compiling"
        return f"the cases were slow, and took {_IN_ALL:.0f} s" if self._elapsed - self.compiling > _IN_ALL else None
