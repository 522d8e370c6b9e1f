"""The constructed cases that try the options, alone and in pairs."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from refimpl.cases.constraints import settle
from refimpl.cases.planner import Planner
from refimpl.cases.space import Recipe

_TRIES_FOR_PAIRS = 6


def options(p: Planner) -> Iterator[Recipe | None]:
    """Each value alone, and PyTorch's own two at a time. More at once would often miss a kernel's fast path."""
    gradients = list(dict.fromkeys([p.space.plain["grad"], (), p.space.knobs["grad"][-1]]))
    changes = [
        (name, value) for name, values in _settings(p).items() for value in values if value != p.space.plain[name]
    ]
    for name, value in changes:
        wanted = gradients if name in p.spec.operands else gradients[-1:] if name in p.spec.choices else gradients[:2]
        seed = p.one_seed()
        yield from (p.quiet({name: value, "grad": each} | seed) for each in wanted)
    own = [change for change in changes if change[0] in p.space.operator.torch_options]
    yield from (p.quiet(dict(pair)) for pair in itertools.combinations(own, 2) if pair[0][0] != pair[1][0])


def _settings(p: Planner) -> dict[str, tuple[Any, ...]]:
    names = (name for name in (*p.spec.options, *p.spec.operands, *p.spec.choices) if _can_act(p, name))
    return {name: p.space.knobs[name] for name in names if len(p.space.knobs.get(name, ())) > 1}


def _can_act(p: Planner, name: str) -> bool:
    needed = p.spec.choices[name].needs if name in p.spec.choices else None
    return needed is None or any(p.space.knobs[needed])


def option_pairs(p: Planner) -> Iterator[Recipe | None]:
    """Every pair of values of options, optional tensors and the family's choices, many pairs to a case."""
    knobs, steps = _settings(p), {"steps": p.space.knobs["steps"][-1]}
    settings = [(name, value) for name, values in knobs.items() for value in values]
    uncovered = dict.fromkeys(pair for pair in itertools.combinations(settings, 2) if pair[0][0] != pair[1][0])
    while uncovered:
        pair = next(iter(uncovered))
        del uncovered[pair]
        tries = [recipe for _ in range(_TRIES_FOR_PAIRS) if (recipe := _completed(p, dict(pair) | steps, knobs))]
        if tries:
            best = max(tries, key=lambda recipe: sum(each in uncovered for each in _pairs(p, recipe, knobs)))
            for each in _pairs(p, best, knobs):
                uncovered.pop(each, None)
            yield best


def _completed(p: Planner, pins: Recipe, knobs: Mapping[str, tuple[Any, ...]]) -> Recipe | None:
    draft = p.space.plain | {name: p.rng.choice(values) for name, values in knobs.items()}
    for name in p.space.free_axes:  # unequal, and none of them 1, so that the options have something to act on
        sizes = [size for size in p.space.knobs[name] if 1 < size <= 2 * p.space.plain[name]]
        draft[name] = p.rng.choice(sizes) if sizes and name != "ndim" and p.rng.random() < 0.5 else draft[name]
    draft["grad"] = p.rng.choice([draft["grad"], p.space.knobs["grad"][-1]])
    return settle(p.space, draft | {"seed": p.rng.getrandbits(31)}, p.with_needs(pins))


def _pairs(p: Planner, recipe: Recipe, knobs: Mapping[str, Any]) -> Iterator[Any]:
    return itertools.combinations([(name, recipe[name]) for name in knobs if p.space.is_active(name, recipe)], 2)
