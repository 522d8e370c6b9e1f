"""The compiled bound of attention is the readable one, but for a tiny margin on the wide side."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops.proofs import assert_close, largest, normal, options_of, small_cases

from refimpl.core.allowances import ALLOWANCES
from refimpl.core.host_calls import read_call
from refimpl.core.operators import find_operator
from refimpl.ops.attention import bounds as attention
from refimpl.verdict.expected import Expectation

MARGIN = 1e-3
NOISE = 1e-12  # where both sides ran the readable code, threads still add its blocks in another order


@contextlib.contextmanager
def compiled_from(scores):
    """Yields a list that gathers the way in which each block was tried."""
    ways, attempt = [], attention._attempt

    def recorded(step, make, rows):
        result = attempt(step, make, rows)
        if result is not None:
            ways.append(make.args[0].dtype.__name__ if hasattr(make, "args") else "readable")
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_COMPILED_FROM", scores)
        patch.setattr(attention, "_attempt", recorded)
        yield ways


def assert_same_errors(op, args, options, allow=()):
    """Returns the ways that served for the twin's blocks."""
    call, found = read_call(find_operator(op), tuple(args), options), []
    for scores in (np.inf, 0):
        with compiled_from(scores) as ways:
            found.append(Expectation(call).truths(call.facts["dtype"], frozenset(allow)))
    with compiled_from(0):
        bare = Expectation(call).truths(call.facts["dtype"], frozenset(allow), spread=False)
    for slot, readable in found[0].items():
        twin = found[1][slot]
        assert_just_above(bare[slot].error, readable.error, slot)
        assert_close(twin.value, readable.value, 1e-12, largest(readable.value))
        assert_just_above(twin.error, readable.error, slot)
        assert (twin.variance is None) == (readable.variance is None)
        if twin.variance is not None:
            tested = np.isfinite(readable.variance) & (readable.value != 0)
            assert (np.isfinite(twin.variance) == np.isfinite(readable.variance)).all()
            assert_just_above(np.sqrt(twin.variance[tested]), np.sqrt(readable.variance[tested]), slot)
    return set(ways)


def assert_just_above(seen, wanted, slot):
    assert (seen >= wanted * (1 - NOISE)).all(), f"{slot} is narrower"
    assert (seen <= wanted * (1 + MARGIN)).all(), f"{slot} is wider"


@pytest.mark.parametrize("op", ["sdpa", "sdpa_backward", "varlen_attention_backward"])
@given(data=st.data())
def test_on_generated_cases(op, data):
    case = data.draw(small_cases(op, options={"softcap": [None], "dropout_p": [0.0]}))
    allow = data.draw(st.sampled_from([(), (), *((name,) for name in ALLOWANCES)]))
    assert_same_errors(op, case.args, options_of(case), allow)


L, S = 270, 1100  # two blocks of rows, and two chains of keys
BIAS = normal((L, S), seed=1)[0]
# Each has a dtype, the sizes of (g, q, k, v), options, and the way in which the backward must be computed.
VARIANTS = {
    "bfloat16": ("bfloat16", (1, 1, 1, 1), {}, "float32"),
    "causal": ("float16", (1, 1, 1, 1), {"is_causal": True, "scale": 0.3}, "float32"),
    "window": ("float32", (1, 1, 1, 1), {"window_size": (100, 30), "causal_align": "bottom_right"}, "float32"),
    "float64": ("float64", (1, 1, 1, 1), {"is_causal": True}, "float64"),
    "hidden rows": ("bfloat16", (1, 1, 1, 1), {"attn_mask": (BIAS < 1) & (BIAS[:, :1] < 1)}, "float32"),
    "padding": ("float32", (1, 1, 1, 1), {"attn_mask": np.float32(np.where(BIAS[0] > 1, -1e9, BIAS[1]))}, "float32"),
    "small keys": ("bfloat16", (1, 1e3, 1e-3, 1), {}, "float32"),
    "underflow": ("bfloat16", (1e-20, 1, 1, 1), {}, "float64"),
    "overflow": ("bfloat16", (1e15, 1, 1, 1e15), {}, "float64"),
    "peaked": ("bfloat16", (1, 6, 6, 1), {}, "float64"),
    "flat": ("bfloat16", (1, 1e-3, 1, 1), {}, "readable"),
    "defeated": ("float32", (1, 1, 1, 1), {"attn_mask": np.full((L, 1), -1e9, np.float32)}, "readable"),
    "stored overflow": ("float16", (5e3, 1, 1, 5e3), {}, "readable"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_across_several_blocks_and_beyond_float32_s_range(variant):
    dtype, sizes, options, way = VARIANTS[variant]
    operands = normal((2, L, 12), (2, L, 16), (1, S, 16), (1, S, 12))
    g, *inputs = [(x * size).astype(dtype) for x, size in zip(operands, sizes)]
    assert_same_errors("sdpa", inputs, options | {"enable_gqa": True, "return_lse": True})
    assert assert_same_errors("sdpa_backward", [g, *inputs], options | {"enable_gqa": True}) == {way}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_at_a_head_size_for_which_the_products_are_our_own(dtype, monkeypatch):
    monkeypatch.setattr("refimpl._numba.narrow_products.IS_FASTER", True)
    g, *inputs = normal((300, 70), (300, 64), (200, 64), (200, 70), dtype=dtype)
    assert assert_same_errors("sdpa", inputs, {}) == {"float32"}
    assert assert_same_errors("sdpa_backward", [g, *inputs], {"is_causal": True}) == {"float32"}


def test_threads_that_share_a_head_add_up_their_shares(monkeypatch):
    monkeypatch.setattr("refimpl._numba.threads.cores", lambda: 3)
    operands = normal((520, 8), (520, 8), (300, 8), (300, 8), dtype="bfloat16")
    assert assert_same_errors("sdpa_backward", operands, {"is_causal": True}) == {"float32"}
