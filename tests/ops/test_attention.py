"""Scaled dot-product attention against mpmath, finite differences, torch and its own laws."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ops.proofs import (
    assert_close,
    assert_matches_differences,
    assert_matches_torch,
    assert_relative,
    normal,
    precise_attention,
    precise_gradients,
    precisely,
    small_cases,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import refimpl
import refimpl.jit
from refimpl import sdpa, sdpa_backward
from refimpl.core.case import Case
from refimpl.verdict.sampling import samples_to_judge

G, Q, K, V, BIAS = normal((2, 4, 5, 2), (2, 4, 5, 3), (2, 4, 7, 3), (2, 4, 7, 2), (4, 5, 7))
KEEP = BIAS > -0.5


def column(*values):
    return np.array(values, float).reshape(1, 1, -1, 1)


def pattern(rows):
    return np.array([[each == "x" for each in row] for row in rows.split()])


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, "xxxx xxxx xxxx"),
        ({"scale": -0.7, "softcap": 1.5}, "xxxx xxxx xxxx"),
        ({"is_causal": True}, "x... xx.. xxx."),
        ({"is_causal": True, "causal_align": "bottom_right"}, "xx.. xxx. xxxx"),
        ({"window_size": (0, 1)}, "xx.. .xx. ..xx"),
        ({"window_size": (1, -1), "causal_align": "bottom_right", "softcap": 0.5}, "xxxx .xxx ..xx"),
        ({"window_size": (1, 2), "is_causal": True}, "x... xx.. .xx."),
        ({"attn_mask": pattern("x.xx .... .xx.")}, "x.xx .... .xx."),
        ({"dropout_p": 0.25, "dropout_mask": pattern("x.xx xx.. .xxx")}, "xxxx xxxx xxxx"),
    ],
)
def test_every_option_matches_mpmath(options, seen):
    g, q, k, v = normal((3, 2), (3, 3), (4, 3), (4, 2))
    bias, kept = np.where(pattern(seen), 0, -np.inf), options.get("dropout_mask", 1) / (1 - options.get("dropout_p", 0))

    def formula(*operands):
        return precise_attention(*operands, bias, options.get("scale"), options.get("softcap"), kept)

    assert_relative(sdpa(q, k, v, return_lse=True, **options), precisely(formula, q, k, v)[:2], 1e-12)
    assert_close(sdpa_backward(g, q, k, v, **options), precise_gradients(lambda *x: formula(*x)[0], g, q, k, v), 1e-14)


@pytest.mark.parametrize("shift", [0, -800, 800])
def test_tiny_probabilities_keep_their_relative_accuracy(shift):
    g, q, k = normal((2, 4), (2, 3), (4, 3))
    operands = q, k, np.eye(4), shift + np.array([[0.0, -1, -30, -60], [-50, 0.5, -20, 0]])
    assert_relative(sdpa(*operands, return_lse=True), precisely(precise_attention, *operands)[:2], 1e-12)
    expected = precise_gradients(lambda *x: precise_attention(*x)[0], g, *operands)
    assert_relative(sdpa_backward(g, *operands), expected, 1e-10)


@pytest.mark.parametrize("module", [refimpl, refimpl.jit])
@pytest.mark.parametrize("sink", [0.7, -40.0, 45.0])
def test_a_sink_matches_mpmath(sink, module):
    g, q, k, v = normal((3, 2), (3, 3), (4, 3), (4, 2))
    seen, sinks = pattern("x.xx .... .xx."), np.array([sink])

    def formula(q, k, v, sinks):
        """The sink is the bias of a fifth key, and that key and its value are zero."""
        bias = np.concatenate([np.where(seen, 0, -np.inf), np.broadcast_to(sinks, (3, 1))], 1)
        return precise_attention(q, np.vstack([k, 0 * k[:1]]), np.vstack([v, 0 * v[:1]]), bias, 0.3, 1.5)

    options = {"attn_mask": seen, "scale": 0.3, "softcap": 1.5, "sinks": sinks}
    out, lse = module.sdpa(q, k, v, return_lse=True, **options)
    assert_relative((out, lse), precisely(formula, q, k, v, sinks)[:2], 1e-12)
    assert not out[1].any() and lse[1] == sink
    expected = precise_gradients(lambda *x: formula(*x)[0], g, q, k, v, sinks)
    assert_relative(module.sdpa_backward(g, q, k, v, **options), expected, 1e-10)


def test_only_a_call_with_sinks_has_a_fifth_gradient():
    plain, hidden = sdpa_backward(G, Q, K, V), sdpa_backward(G, Q, K, V, sinks=np.full(4, -np.inf))
    assert plain._fields == hidden._fields[:-1] == ("query", "key", "value", "attn_mask")
    assert_close(hidden[:3], plain[:3], 1e-15)
    assert not hidden.sinks.any()


def test_a_saturated_softcap_keeps_its_tiny_gradient():
    g, q, k, v = np.ones((1, 1)), np.array([[5.0]]), np.array([[5.0], [-6.0]]), np.array([[1.0], [3.0]])
    expected = precise_gradients(lambda *x: precise_attention(*x, softcap=1)[0], g, q, k, v)
    assert_relative(sdpa_backward(g, q, k, v, softcap=1.0), expected)


def test_a_dominant_key_keeps_the_relative_accuracy_of_the_gradients():
    g, q, k, v = np.ones((1, 1)), np.ones((1, 1)), np.array([[40.0], [0.0]]), np.array([[1.0], [3.0]])
    expected = precise_gradients(lambda *x: precise_attention(*x)[0], g, q, k, v)
    assert_relative(sdpa_backward(g, q, k, v), expected, 1e-12)


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_mask": BIAS, "softcap": 2.0},
        {"attn_mask": BIAS[:, :1], "scale": -0.5},
        {"attn_mask": KEEP, "dropout_p": 0.3, "dropout_mask": KEEP[::-1]},
        {"is_causal": True, "causal_align": "bottom_right", "window_size": (2, -1)},
        {"key": K[:, :2], "value": V[:, :1], "enable_gqa": True},
        {"query": Q[:1], "key": K[0, 0], "value": V[:, :1]},
        {"key": K[:, :2], "value": V[:, :2], "enable_gqa": True, "attn_mask": BIAS, "sinks": BIAS[:, 0, 0]},
    ],
    ids="-".join,
)
def test_gradients_match_finite_differences(changes):
    assert_matches_differences("sdpa", **{"query": Q, "key": K, "value": V} | changes)


@pytest.mark.parametrize("op", ["sdpa", "sdpa_backward"])
@pytest.mark.parametrize("options", [{}, {"softcap": [None], "dropout_p": [0.0]}], ids=["extended", "math_backend"])
@given(data=st.data())
def test_generated_cases_match_torch(op, options, data):
    case = data.draw(small_cases(op, dtypes=["float64"], options=options))
    coarse = np.any(case.kwargs.get("attn_mask") == -1e9)  # a score added to that keeps only seven decimals
    assert_matches_torch(case, 1e-6 if coarse else 1e-9)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.0}, {"dropout_p": 0.4}, {"dropout_p": 1.0}])
def test_torchs_own_options_mean_the_same(options):
    with torch.random.fork_rng(), sdpa_kernel(SDPBackend.MATH):
        torch.manual_seed(0)
        expected = F.scaled_dot_product_attention(*map(torch.from_numpy, (Q, K, V)), **options)
        torch.manual_seed(0)
        kept = F.dropout(torch.ones(2, 4, 5, 7, dtype=torch.float64), options.get("dropout_p", 0)) != 0
    assert_close(sdpa(Q, K, V, dropout_mask=kept, **options), expected)


def test_the_order_of_keys_does_not_matter():
    order = np.random.default_rng(0).permutation(7)
    shuffled = Q, K[:, :, order], V[:, :, order], BIAS[..., order]
    assert_close(sdpa(*shuffled, return_lse=True), sdpa(Q, K, V, BIAS, return_lse=True))
    dq, dk, dv, dm = sdpa_backward(G, Q, K, V, BIAS)
    assert_close(sdpa_backward(G, *shuffled), (dq, dk[:, :, order], dv[:, :, order], dm[..., order]))


def test_grouped_heads_are_repeated_heads():
    k, v = K[:, [0, 0, 1, 1]], V[:, [0, 0, 0, 0]]
    assert_close(sdpa(Q, K[:, :2], V[:, :1], enable_gqa=True), sdpa(Q, k, v))
    assert_close(sdpa(Q, K[:, :1], V[:, :1]), sdpa(Q, K[:, :1], V[:, :1], enable_gqa=True))
    dq, dk, dv, _ = sdpa_backward(G, Q, k, v)
    summed = dq, dk[:, ::2] + dk[:, 1::2], dv.sum(1, keepdims=True)
    assert_close(sdpa_backward(G, Q, K[:, :2], V[:, :1], enable_gqa=True), summed)


@pytest.mark.parametrize(("align", "diagonal"), [("top_left", 0), ("bottom_right", 2)])
def test_causal_rows_ignore_future_keys(align, diagonal):
    out = sdpa(Q, K, V, is_causal=True, causal_align=align)
    for row in range(5):
        past = slice(row + diagonal + 1)
        assert_close(out[:, :, [row]], sdpa(Q[:, :, [row]], K[:, :, past], V[:, :, past]))


def test_parts_merge_by_their_lse():
    (a, lse_a), (b, lse_b) = (sdpa(Q, K[:, :, part], V[:, :, part], return_lse=True) for part in np.s_[:3, 3:])
    lse = np.logaddexp(lse_a, lse_b)
    out = a * np.exp(lse_a - lse)[..., None] + b * np.exp(lse_b - lse)[..., None]
    assert_close(sdpa(Q, K, V, return_lse=True), (out, lse))


def test_a_fully_masked_row_is_zero_and_adds_nothing():
    mask = np.where(np.arange(5)[:, None] == 0, -np.inf, BIAS)
    out, lse = sdpa(Q, K, V, mask, return_lse=True)
    dq, dk, dv, dm = sdpa_backward(G, Q, K, V, mask)
    assert not (out[:, :, 0].any() or dq[:, :, 0].any() or dm[:, 0].any())
    assert np.all(lse[:, :, 0] == -np.inf)
    assert_close((dk, dv), sdpa_backward(G[:, :, 1:], Q[:, :, 1:], K, V, BIAS[:, 1:])[1:3])


def test_bottom_right_alignment_empties_the_first_rows_of_a_tall_problem():
    out = sdpa(column(0, 0, 0, 0), column(0, 0), column(1, 3), is_causal=True, causal_align="bottom_right")
    assert_close(out, column(0, 0, 1, 2))


def test_a_huge_finite_mask_gives_the_mean():
    assert_close(sdpa(column(1), column(1, 2), column(1, 3), np.full((1, 2), np.finfo(float).min)), column(2))


def test_masking_does_not_stop_nan():
    first = pattern("x.")
    assert np.isnan(sdpa(column(1), column(1, np.nan), column(1, 3), first))
    assert np.isnan(sdpa(column(1), column(1, 2), column(1, np.nan), first))
    assert_close(sdpa(column(0, 0), column(1, 2), column(1, 3), [[0, np.inf], [0, 0]]), column(np.nan, 2))


@pytest.mark.parametrize(("B", "L", "S"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_axes_give_zeros(B, L, S):
    g, q, k, v = normal((B, 2, L, 5), (B, 2, L, 3), (B, 2, S, 3), (B, 2, S, 5))
    assert_close(sdpa(q, k, v, return_lse=True), (0 * g, np.full((B, 2, L), -np.inf)), 0)
    assert_close(sdpa_backward(g, q, k, v), (0 * q, 0 * k, 0 * v), 0)


def test_an_empty_head_gives_the_mean():
    assert_close(sdpa(Q[..., :0], K[..., :0], V), V.mean(2, keepdims=True).repeat(5, 2))


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_mask": KEEP, "is_causal": True},
        {"attn_mask": np.zeros((3, 2, 4, 5, 7))},
        {"dropout_p": 0.5},
        {"dropout_p": 1.5},
        {"key": K[:, :2], "value": V[:, :2]},
        {"key": K[:, :3], "value": V[:, :3], "enable_gqa": True},
        {"key": K[..., :2]},
    ],
    ids="-".join,
)
def test_invalid_calls_are_refused(changes):
    with pytest.raises(refimpl.InvalidInput):
        sdpa(**{"query": Q, "key": K, "value": V} | changes)


def test_a_float32_mask_on_float64_operands():
    mask = np.float32([[0] + [-np.inf] * 15])
    assert sdpa(column(0), column(*[0] * 16), column(*range(1, 17)), mask).item() == 1


def test_causal_attention_with_a_negative_scale():
    assert_close(sdpa(column(1, 1), column(1, 1), column(1, 3), is_causal=True, scale=-1.0), column(1, 2))


def test_fewer_keys_than_values_is_an_error():
    with pytest.raises(refimpl.InvalidInput, match="value"):
        sdpa(column(1), column(1, 2, 3)[:, :, :2], column(1, 2, 3))


def test_a_sample_of_heads_has_their_own_sinks():
    q, k, sinks = np.zeros((2, 6, 1024, 8)), np.zeros((2, 3, 1024, 8)), np.arange(6.0)
    case = Case("sdpa", {"query": q, "key": k, "value": k, "enable_gqa": True, "sinks": sinks})
    assert [each.case.values["sinks"].tolist() for each in samples_to_judge(case)[:2]] == [[0, 1], [4, 5]]
