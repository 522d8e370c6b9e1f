"""Random recipes: what there is to draw in a space, and how a draw becomes a recipe."""

import json
import os
import random
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from refimpl.cases.constraints import settle, tie
from refimpl.cases.space import RESTING, Recipe, Space

_LARGEST_DRAWN = 200  # an axis with tiles also takes any size up to this


def _candidates(space: Space) -> dict[str, Sequence[Any]]:
    """Each knob's values, the usual ones repeated so that cases are not odd in every way at once."""
    pools: dict[str, Sequence[Any]] = {}
    for knob, values in space.knobs.items():
        if knob in space.free_axes:
            pools[knob] = [size for size in values if size] * 3 + [0] * (0 in values)
        elif knob == "grad":
            pools[knob] = [*values[:1], *values, *values[-1:] * len(values)]
        else:
            favoured = knob.startswith("layout:") or knob == "same" or knob in space.operator.defaults
            pools[knob] = [*values[:1] * (len(values) - 2) * favoured, *values]
    return pools


def pools(space: Space) -> dict[str, tuple[int, int]]:
    """The range of each whole number that a draw consists of."""
    ranges = {knob: (0, len(values) - 1) for knob, values in _candidates(space).items() if len(set(values)) > 1}
    for name in space.free_axes:
        axis = space.spec.axes[name]
        if axis.tiles:
            ranges |= {f"any:{name}": (0, 2), f"size:{name}": (1, min(axis.tiles, _LARGEST_DRAWN))}
        if axis.usually:
            ranges[f"untie:{name}"] = (0, 1)
    return ranges | {"seed": (0, 2**31 - 1)}


def _draft_from(space: Space, draw: Mapping[str, int]) -> Recipe:
    draft = RESTING | {knob: values[draw.get(knob, 0)] for knob, values in _candidates(space).items()}
    for name in space.free_axes:
        if draw.get(f"any:{name}") == 2:
            draft[name] = space.nearest(name, draw[f"size:{name}"])
    tied = [name for name in space.free_axes if draw.get(f"untie:{name}") == 0]
    return tie(space, draft, {}, tied) | {"seed": draw["seed"]}


def recipe_from(space: Space, draw: Mapping[str, int]) -> Recipe | None:
    draft = _draft_from(space, draw)
    return settle(space, draft, {}) or settle(space, draft | {"same": ()}, {})


def busy_draft(space: Space, rng: random.Random) -> Recipe:
    """A background in which everything varies, but nothing is empty."""
    draft = _draft_from(space, {knob: rng.randint(*bounds) for knob, bounds in pools(space).items()})
    return draft | {axis: space.plain[axis] for axis in space.free_axes if draft[axis] == 0}


def draw_recipes(spaces: Sequence[Space], count: int, seed: int) -> list[list[Recipe]]:
    """Hypothesis's recipes for each space, from the seed alone."""
    if not count or not spaces:
        return [[] for _ in spaces]
    requests = [
        (pools(each), count, zlib.crc32(f"{seed} {each.operator.name} {each.dtype}".encode())) for each in spaces
    ]
    source = Path(__file__).with_name("drawing.py").read_text(encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HYPOTHESIS")}
    environment |= {"HYPOTHESIS_NO_PLUGINS": "1", "HYPOTHESIS_STORAGE_DIRECTORY": os.devnull}  # it writes nothing
    environment |= {"PYTHONPATH": os.pathsep.join(_library_path())}
    command = [sys.executable, "-P", "-c", source]  # -P: no module of the working folder is imported
    done = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"Hypothesis could not draw the cases:\n{done.stderr}")
    drawn = zip(spaces, json.loads(done.stdout))
    return [[recipe for draw in draws if (recipe := recipe_from(space, draw))] for space, draws in drawn]


def _library_path() -> list[str]:
    """Where Hypothesis lies, in case only this process's `sys.path` leads there."""
    return [os.path.abspath(entry) for entry in sys.path if os.path.isdir(os.path.join(entry, "hypothesis"))]
