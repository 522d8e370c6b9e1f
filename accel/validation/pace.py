"""How long to wait for a kernel."""

from typing import NamedTuple

_SHORTEST_TIMEOUT = 1.0
_SLOWDOWN = 10  # once a kernel has hung, a call this much slower than any that finished is taken to hang too
# Triton's interpreter compiles nothing, and would spend minutes on a case with many programs. So a case there gets this
# share of the time-out, or twice as long as the slowest so far.
_INTERPRETERS_SHARE = 1 / 8


class Pace(NamedTuple):
    """What is known of a kernel's speed."""

    slowest: float = 0.0  # of the calls that finished
    has_hung: bool = False

    def joined(self, other: "Pace") -> "Pace":
        return Pace(max(self.slowest, other.slowest), self.has_hung or other.has_hung)

    def patience(self, timeout: float, *, is_interpreted: bool) -> float:
        """Seconds to wait for the next call."""
        seconds = max(_SHORTEST_TIMEOUT, _SLOWDOWN * self.slowest) if self.slowest and self.has_hung else timeout
        if is_interpreted:
            seconds = min(seconds, max(_INTERPRETERS_SHARE * timeout, 2 * self.slowest, _SHORTEST_TIMEOUT))
        return min(seconds, timeout)
