"""What a diagnosis is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from refimpl.cases.space import Recipe, Space

# What an identity, or an allowance's tag, can begin with. Lists of known failures use these words.
IDENTITIES = (
    *("layout", "alignment", "alias", "shape", "members", "option", "nonfinite", "history", "unrepeatable"),
    *("empty", "one", "residue", "beyond", "size", "unequal", "ndim", "huge", "grad", "requires_grad", "no_grad"),
    *("variant", "multiple", "allow", "unwritten", "overread", "overrun", "clobber", "fallback"),
    *("lazy", "tie", "batch"),
)


@dataclass(frozen=True)
class Cause:
    """Something that was seen when one thing was varied."""

    text: str
    tag: str  # the same in a word, such as "layout:key" or "residue:S"
    identity: str | None = None  # failures that share it are one finding; None for a mere circumstance
    holds: Callable[[Space, Recipe], bool] | None = None  # whether a recipe has the feature
    cure: Callable[[Space, Recipe], Mapping[str, Any]] | None = None  # the changes that take it away
    limit: str | None = None  # the limit that it is about: "layouts", "axes:E", "options:scale"
    advice: str | None = None  # that limit, written so as to exclude it
    extra_tags: tuple[str, ...] = field(default=())
    observed: Callable[[Space, Recipe], bool] | None = None  # as `holds`, where that is no condition of the fault
    passing: tuple[Mapping[str, Any], ...] = ()  # the changes with which the text says that it passes, beside the cure
    reworded: Callable[[Recipe], str] | None = None  # the text for a smaller case, where it names the case's own sizes
    factor: tuple[str, float] | None = None  # the output that the text calls a multiple of the truth, and by what
    alternatives: tuple[str, ...] = ()  # other identities that fit what was seen just as well


def at_rest(*knobs: str) -> Callable[[Space, Recipe], Mapping[str, Any]]:
    return lambda space, recipe: {knob: space.simplest[knob] for knob in knobs if knob in recipe}


def turned(*knobs: str) -> Callable[[Space, Recipe], bool]:
    """Whether any of these knobs is away from its simplest value."""
    return lambda space, recipe: any(
        knob in recipe and recipe[knob] != space.simplest[knob] and space.is_active(knob, recipe) for knob in knobs
    )


HUGE = Cause("passes at ordinary sizes, and fails once offsets pass 2³¹ elements", "huge", "huge", turned("huge"))
