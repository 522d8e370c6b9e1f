"""Rotary position embedding."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Dims, Draft
from refimpl.core.axes import Reading
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants

_TABLES = ("cos", "sin")


@reference
def rope(input: Array, cos: Array, sin: Array, positions: Array | None = None, *, interleaved: bool = False) -> Array:
    """Rotary position embedding (Su et al. 2021). Each pair among a head's first R channels turns by its own angle.

        (a, b) → (a cos − b sin, a sin + b cos)

    The input is (B, H, L, E), the tables are (P, R/2), and `positions` (B, L) picks their rows: by default 0 to L − 1.
    Channel i is paired with i + R/2, as in GPT-NeoX and Llama. `interleaved` pairs 2i with 2i + 1, as in GPT-J.

    >>> rope([[[[1.0, 2.0, 3.0]]]], [[0.0]], [[1.0]])
    array([[[[-2.,  1.,  3.]]]])
    """
    B, _, L, _ = input.shape
    R, rows = 2 * cos.shape[1], np.broadcast_to(np.arange(L) if positions is None else positions, (B, L))
    c, s = cos[rows[:, None]], sin[rows[:, None]]
    a, b = (input[..., 0:R:2], input[..., 1:R:2]) if interleaved else (input[..., : R // 2], input[..., R // 2 : R])
    turned = np.stack([a * c - b * s, a * s + b * c], -1 if interleaved else -2)
    return np.concatenate([turned.reshape(*input.shape[:-1], R), input[..., R:]], -1)


@reference
def rope_backward(
    grad_output: Array,
    input: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: bool = False,
) -> Array:
    """The gradient of `rope` for its input, which is the upstream gradient turned the other way.

    >>> rope_backward([[[[-2.0, 1.0]]]], np.zeros((1, 1, 1, 2)), [[0.0]], [[1.0]])
    array([[[[1., 2.]]]])
    """
    return rope(grad_output, cos, -sin, positions, interleaved=interleaved)


# What the spec names.


def pairs_fit_the_head(R: int, E: int) -> bool:
    return R % 2 == 0 and R <= E


def tables_cover_the_tokens(P: int, L: int, positions: str | None) -> bool:
    return positions is not None or P >= L


def measure_pairs(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """A table has a column for each pair of the R channels."""
    for name in _TABLES:
        if len(shape := reading.shapes[name]) == 2:
            reading.shapes[name] = shape[0], 2 * shape[1]


def halve_tables(draft: Draft) -> None:
    draft.shapes |= dict.fromkeys(_TABLES, (draft.facts["P"], draft.facts["R"] // 2))


def check_positions(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    positions = arguments["positions"]
    if positions is not None and (outside := positions[(positions < 0) | (positions >= facts["P"])]).size:
        raise InvalidInput(f"positions holds {outside[0]}; the tables have rows 0 to {facts['P'] - 1}.")


def table(draft: Draft, shape: Dims, dtype: str, of: str, gain: float = 1.0) -> Array:
    """The usual one, with a base of 10,000. It starts at position 1, since nothing turns at 0."""
    angles = np.outer(1 + np.arange(shape[0]), 10_000.0 ** -(np.arange(shape[1]) / max(shape[1], 1)))
    return np.asarray(gain * getattr(np, of)(angles))


def any_positions(draft: Draft, shape: Dims, dtype: str) -> Array:
    """The last is the tables' last."""
    drawn = np.asarray(draft.rng.integers(draft.facts["P"], size=shape))
    drawn.reshape(-1)[-1:] = draft.facts["P"] - 1
    return drawn


# Wrong rotations.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, cos, sin, positions = (arguments[name] for name in ("input", "cos", "sin", "positions"))
    is_interleaved, is_backward = arguments["interleaved"], op.endswith("_backward")
    other = "RoPE by halves, as in GPT-NeoX" if is_interleaved else "interleaved RoPE, as in GPT-J"
    yield other, lambda: compute(interleaved=not is_interleaved)
    yield "a backward that turns the same way as the forward", lambda: compute(sin=-sin) if is_backward else compute()
    yield "a turn the other way", lambda: compute(sin=-sin)
    yield "the two tables swapped", lambda: compute(cos=sin, sin=cos)
    if positions is not None and positions.ndim == 2:
        yield "the first sequence's positions for all", lambda: compute(positions=positions[:1])
    if not is_backward and (rest := x.shape[-1] - 2 * cos.shape[1]):
        yield "a turn of the last R channels", lambda: np.roll(compute(input=np.roll(x, -rest, -1)), rest, -1)
