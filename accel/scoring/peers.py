"""The usual ways to test a kernel, applied to the same results as our verdict.

They are given every advantage: the float64 truth as their reference, and no element that has no agreed answer.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from accel.core.discovery import torch_function
from accel.dispatch.conventions import Convention
from accel.runtime.executor import Executor
from accel.runtime.messages import Poison, Request, Setup
from accel.scoring.entries import EAGER
from accel.validation.outcome import Outcome
from refimpl.cases.constraints import settle, tie
from refimpl.cases.space import Recipe, Space
from refimpl.core.arrays import widen
from refimpl.core.case import Case
from refimpl.core.dtypes import Array, format_of, real_dtype, round_to

OURS, DEFAULTS, FIXED, TWICE = RULES = (
    "refimpl",
    "assert_close defaults",
    "atol = rtol = 1e-2",
    "twice the eager error",
)
NO_POISON = (Poison(0.0, 0.0),)

# torch.testing.assert_close's (rtol, atol).
_DEFAULTS = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}
_EXACTLY = (0.0, 0.0)  # for every other dtype
_EAGER_FLOOR = 1e-5
_RANDN_SIZES = (16, 64, 128)
_SEEN_BY_ANY_TEST = ("exception", "refusal", "crash", "timeout", "out of memory", "no gradient")


def rejecting(outcome: Outcome, rules: set[str]) -> Iterator[str]:
    """Those of the rules that reject this outcome."""
    if outcome.status == "fail":
        yield from rules & {OURS}
    if outcome.symptom in _SEEN_BY_ANY_TEST or any(
        each.worst is None and each.spread is None for each in outcome.wrong
    ):
        yield from rules - {OURS}
        return
    if outcome.key is None or not rules - {OURS}:
        return
    key, eager = outcome.key, functools.cache(_eager_results)
    for slot, truth in key.truths(frozenset()).items():
        if slot not in outcome.results:
            continue
        dtype = key.dtypes[slot]
        judged, expected = np.isfinite(truth.bound(format_of(dtype))), widen(round_to(truth.value, dtype))

        def error(result: Array, expected: Array = expected, judged: Array = judged) -> Array:
            with np.errstate(invalid="ignore"):
                seen = widen(result)
                agree = (seen == expected) | (np.isnan(seen) & np.isnan(expected)) | ~judged
                return np.where(agree, 0.0, np.nan_to_num(np.abs(seen - expected), nan=np.inf, posinf=np.inf))

        ours, size = error(outcome.results[slot]), np.nan_to_num(np.abs(expected), posinf=0.0)
        for rule, (rtol, atol) in ((DEFAULTS, _DEFAULTS.get(real_dtype(dtype), _EXACTLY)), (FIXED, (1e-2, 1e-2))):
            if rule in rules and (ours > atol + rtol * size).any():
                yield rule
        if TWICE in rules and ours.max(initial=0.0) > _EAGER_FLOOR and slot in (yardstick := eager(key.case)):
            yield from [TWICE] if _exceeds_twice(ours, yardstick[slot], error) else []


def _exceeds_twice(ours: Array, yardstick: Array, error: Callable[[Array], Array]) -> bool:
    theirs = error(yardstick)
    return bool(ours.max() > 2 * theirs[np.isfinite(theirs)].max(initial=0.0) + _EAGER_FLOOR)


def _eager_results(case: Case) -> Mapping[str, Array]:
    operator = case.operator.forward
    if any(name in case.values for name in operator.random_options):
        return {}
    if case.operator.is_backward:
        floats = [
            name for name in operator.spec.differentiable if name in case.values and case.values[name].dtype != bool
        ]
        case = replace(case, op=operator.name, requires_grad=tuple(floats), no_grad=False, same=())
    yardstick: Any = EAGER.get(operator.name) or torch_function(operator)
    executor = Executor(yardstick, Setup(Convention(operator.kernel_options), "cpu"))
    results = executor.run(Request(replace(case, earlier=()), NO_POISON)).results
    return results[0] if results else {}


def randn_recipes(space: Space, seed: int) -> Iterator[Recipe]:
    """What people test today: contiguous normal values at three round sizes, with each option switched on in turn."""
    options = [name for name in space.operator.kernel_options if len(space.knobs[name]) > 1]
    usual = space.plain | {name: space.simplest[name] for name in options} | {"offset": False}
    for size in _RANDN_SIZES:
        sizes = {
            name: space.nearest(name, min(size, space.spec.axes[name].tiles))
            for name in space.free_axes
            if space.spec.axes[name].tiles
        }
        for pins in [{}, *({name: space.knobs[name][1]} for name in options)]:
            seed += 1
            if recipe := settle(space, tie(space, usual | {"seed": seed}, sizes), pins, fit=False):
                yield recipe
