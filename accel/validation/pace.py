"""How long to wait for a kernel, and which cases are too slow to wait for."""

import math
from typing import NamedTuple

from refimpl.cases.constraints import cost
from refimpl.cases.space import Recipe, Space

_SHORTEST_TIMEOUT = 1.0
_SLOWDOWN = 10  # once a kernel has hung, a call this much slower than any that finished is taken to hang too
# Triton's interpreter compiles nothing, and would spend minutes on a case with many programs. So a case there gets this
# share of the time-out, unless calls that finished show that it needs more.
_INTERPRETERS_SHARE = 1 / 8


class Pace(NamedTuple):
    """What is known of a kernel's speed."""

    slowest: float = 0.0  # of the calls that finished
    first: float = 0.0  # of those. It has no backward, so a case of its size may take several times as long
    has_hung: bool = False

    @classmethod
    def of_call(cls, seconds: float) -> "Pace":
        return cls(seconds, seconds)

    def joined(self, later: "Pace") -> "Pace":
        return Pace(max(self.slowest, later.slowest), self.first or later.first, self.has_hung or later.has_hung)

    def patience(self, timeout: float, *, is_interpreted: bool) -> float:
        """Seconds to wait for the next call."""
        seconds = max(_SHORTEST_TIMEOUT, _SLOWDOWN * self.slowest) if self.slowest and self.has_hung else timeout
        if is_interpreted:
            needed = max(2 * self.slowest, _SLOWDOWN * self.first, _SHORTEST_TIMEOUT)
            seconds = min(seconds, max(_INTERPRETERS_SHARE * timeout, needed))
        return min(seconds, timeout)


def outgrown(space: Space, recipe: Recipe, other: Recipe) -> dict[str, int]:
    """The extents in which a case is larger than another.

    Counting elements would not do: the interpreter's time goes by programs, and each row or tensor may have its own.
    """
    theirs = _extents(space, other)
    return {name: size for name, size in _extents(space, recipe).items() if size > theirs[name]}


def _extents(space: Space, recipe: Recipe) -> dict[str, int]:
    """The axes' sizes, and what they leave out: tensors of other sizes in a list, and earlier calls."""
    sizes = {axis: recipe[axis] for axis in space.free_axes if axis != "ndim"}
    return sizes | {"members": int(recipe["members"] != "same"), "earlier": len(recipe["earlier"])}


class Overruns:
    """The cases that Triton's interpreter did not finish, which tell what others it would not."""

    def __init__(self, space: Space) -> None:
        self._space, self._least_cost = space, math.inf
        self._culprits: list[dict[str, int]] = []

    def note(self, recipe: Recipe, passing: Recipe | None) -> None:
        """If a case costs no more than one that passed, its cost is not what made it slow."""
        if passing and cost(self._space, recipe) <= cost(self._space, passing):
            self._culprits.append(outgrown(self._space, recipe, passing))
        else:
            self._least_cost = cost(self._space, recipe)

    def foretell(self, recipe: Recipe) -> bool:
        if self._least_cost < math.inf and cost(self._space, recipe) >= self._least_cost:
            return True
        return any(
            all(_extents(self._space, recipe)[name] >= size for name, size in each.items()) for each in self._culprits
        )
