"""Writing the validator's cases, with their truth and bounds."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from accel.validation.settings import Settings
from accel.vectors.manifest import NAME, describe, file_of, write_manifest
from refimpl.cases.build import build
from refimpl.cases.constraints import cost
from refimpl.cases.plan import Planned, plan
from refimpl.cases.random_cases import draw_recipes
from refimpl.cases.space import Space
from refimpl.core.arrays import as_pairs, widen
from refimpl.core.case import Case
from refimpl.core.case_file import save_case
from refimpl.core.dtypes import Array, format_of
from refimpl.core.errors import InvalidInput
from refimpl.core.files import check_writable, write_atomically
from refimpl.core.limits import LimitWords, parse_limits
from refimpl.core.operators import Operator, find_operator
from refimpl.verdict.answer_key import AnswerKey
from refimpl.verdict.expected import Truth


def export(
    folder: Path,
    ops: Sequence[str],
    limits: LimitWords,
    settings: Settings,
    largest: int,
    progress: Callable[[str, int, int], None] | None = None,
) -> tuple[int, int]:
    """How many vectors were written, and how many cases were too large. The manifest comes last."""
    if "huge" in settings.suites:
        raise InvalidInput("the huge suite is built on the device, so it cannot be exported. Use core and extreme.")
    spaces = [space for operator in dict.fromkeys(map(find_operator, ops)) for space in _spaces(operator, limits)]
    _check_folder(folder)
    cases = list(_planned(spaces, settings))
    kept = [(space, planned) for space, planned in cases if cost(space, planned.recipe) <= largest]
    if not kept:
        raise InvalidInput(f"no call was found that meets the limits and is within --largest {largest}.")
    entries, numbers = [], Counter[Space]()
    for done, (space, planned) in enumerate(kept, 1):
        if case := build(space, planned.recipe):
            name = f"{case.op}-{space.dtype}-{numbers[space]:04}"
            entries.append(_write(folder, name, planned, case, space.limits.allow))
            numbers[space] += 1
        if progress:
            progress(f"{space.operator.name} · {space.dtype}", done, len(kept))
    write_manifest(folder, settings.seed, spaces[0].limits.allow, entries)
    return len(entries), len(cases) - len(kept)


def _spaces(operator: Operator, words: Mapping[str, Any]) -> list[Space]:
    """Options that PyTorch lacks stay at their defaults unless they are listed."""
    limits = replace(parse_limits(operator, **words), takes_resolved=True)
    for name in operator.random_options:
        if any(value != operator.defaults[name] for value in limits.options.get(name, ())):
            raise InvalidInput(f"{name} cannot be exported: its truth depends on the kernel's own random numbers.")
    plain = set(operator.torch_options) - set(operator.random_options)
    limits = limits.holding(operator, (name for name in operator.kernel_options if name not in plain))
    return [Space(operator, limits, dtype) for dtype in limits.dtypes_for(operator, operator.spec.first, {})]


def _check_folder(folder: Path) -> None:
    check_writable(folder / NAME, "the vectors")
    if folder.is_dir() and any(folder.iterdir()):
        raise InvalidInput(f"{folder} is not empty. Give a new folder, so that two exports are never mixed.")


def _planned(spaces: Sequence[Space], settings: Settings) -> Iterator[tuple[Space, Planned]]:
    """Single, valid calls: a file can say neither that a call should raise, nor what ran before it."""
    drawn = draw_recipes(spaces, settings.examples * ("core" in settings.suites), settings.seed)
    for space, recipes in zip(spaces, drawn):
        for each in (*plan(space, settings.suites, settings.seed), *(Planned(r, "core", "random") for r in recipes)):
            if not (each.recipe["invalid"] or each.recipe["earlier"]):
                yield space, each


def _write(folder: Path, name: str, planned: Planned, case: Case, allow: frozenset[str]) -> dict[str, Any]:
    if case.no_grad:
        case = replace(case, requires_grad=(), no_grad=False)
    key = AnswerKey(case)
    truths = key.truths(allow)
    expected = {
        f"{slot}.{part}": as_pairs(array)
        for slot, truth in truths.items()
        for part, array in _parts(truth, key.dtypes[slot]).items()
    }
    save_case(case, file_of(folder / "inputs", name), {"allow": sorted(allow)})
    write_atomically(file_of(folder / "expected", name), safetensors.numpy.save(expected))
    return describe(name, planned, key, truths)


def _parts(truth: Truth, dtype: str) -> dict[str, Array]:
    bound = truth.bound(format_of(dtype))
    parts = {"truth": widen(truth.value), "bound": np.where(np.isnan(bound), np.inf, bound)}
    if np.any(truth.may_be_nan):
        parts["any_nonfinite"] = np.broadcast_to(truth.may_be_nan, bound.shape)
    return parts
