"""Packed and paged attention against mpmath, finite differences, torch and its own laws."""

import numpy as np
import pytest
from hypothesis import given, settings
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

import refimpl
from refimpl import varlen_attention, varlen_attention_backward

G, Q, K, V = normal((6, 4, 3), (6, 4, 3), (8, 2, 3), (8, 2, 3))
PACKED = {"cu_seq_q": [0, 2, 6], "cu_seq_k": [0, 5, 8], "max_q": 4, "max_k": 5, "enable_gqa": True}
PAGED = PACKED | {"cu_seq_k": None, "seqused_k": np.int32([5, 3]), "block_table": np.int32([[4, 0, 2], [5, 1, 0]])}
SLOTS = [8, 9, 0, 1, 4, 10, 11, 2]  # where that table puts the eight keys, in pages of two
each_window = pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 1), (0, -1)], ids=str)


def paged(x, unused):
    cache = np.full((12, 2, 3), unused)
    cache[SLOTS] = x
    return cache.reshape(6, 2, 2, 3)


def test_causal_groups_match_mpmath():
    g, q, k, v = normal((4, 2, 2), (4, 2, 2), (5, 1, 2), (5, 1, 2))
    seen = np.array([[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 0, 0, 1, 0]])
    call = q, k, v, [0, 2, 4], [0, 3, 5], 2, 3
    options = {"scale": 4.0, "window_size": (-1, 0), "enable_gqa": True, "seqused_k": np.int32([3, 1])}

    def formula(q, k, v):
        heads = [precise_attention(q[:, h], k[:, 0], v[:, 0], np.where(seen, 0, -np.inf), 4) for h in range(2)]
        return np.stack([head[0] for head in heads], 1), np.stack([head[1] for head in heads])

    assert_relative(varlen_attention(*call, return_lse=True, **options), precisely(formula, q, k, v), 1e-12)
    expected = precise_gradients(lambda *x: formula(*x)[0], g, q, k, v)
    assert_close(varlen_attention_backward(g, *call, **options), expected, 1e-14)


@each_window
def test_gradients_match_finite_differences(window):
    assert_matches_differences("varlen_attention", query=Q, key=K, value=V, window_size=window, **PACKED)


def test_the_gradients_of_a_shared_page_add_up():
    shared = PAGED | {"block_table": np.int32([[4, 0, 4], [4, 1, 0]])}
    assert_matches_differences("varlen_attention", query=Q, key=paged(K, 1.0), value=paged(V, 1.0), **shared)


@pytest.mark.parametrize("op", ["varlen_attention", "varlen_attention_backward"])
@pytest.mark.parametrize("table", [None, "int32"])
@given(data=st.data())
def test_generated_cases_match_torch(op, table, data):
    assert_matches_torch(data.draw(small_cases(op, dtypes=["float64"], options={"block_table": [table]})), 1e-9)


@settings(max_examples=150)
@given(
    small_cases("varlen_attention", layouts=["broadcast"], options={"seqused_k": ["int32"], "block_table": ["int32"]})
)
def test_generated_cases_hold_nan_only_in_unused_slots(case):
    assert not np.isnan(varlen_attention(*case.args, **case.kwargs | {"return_lse": False})).any()


@each_window
def test_packed_is_each_sequence_alone(window):
    out, lse = varlen_attention(Q, K, V, return_lse=True, window_size=window, **PACKED)
    options = {"window_size": window, "causal_align": "bottom_right", "enable_gqa": True, "return_lse": True}
    for rows, keys in (np.s_[:2, :5], np.s_[2:, 5:]):
        alone = refimpl.sdpa(*(x.swapaxes(0, 1) for x in (Q[rows], K[keys], V[keys])), **options)
        assert_close((out[rows].swapaxes(0, 1), lse[:, rows]), alone)


@each_window
def test_paged_is_packed_whatever_unused_slots_hold(window):
    cache, options = (paged(K, np.nan), paged(V, np.nan)), {"window_size": window, "return_lse": True}
    assert_close(varlen_attention(Q, *cache, **PAGED, **options), varlen_attention(Q, K, V, **PACKED, **options))
    dq, dk, dv = varlen_attention_backward(G, Q, K, V, window_size=window, **PACKED)
    expected = dq, paged(dk, 0.0), paged(dv, 0.0)
    assert_close(varlen_attention_backward(G, Q, *cache, window_size=window, **PAGED), expected)


@each_window
def test_seqused_k_is_the_same_as_shorter_sequences(window):
    used, shorter = [0, 1, 2, 5, 6], PACKED | {"cu_seq_k": [0, 3, 5]}
    expected = varlen_attention(Q, K[used], V[used], window_size=window, **shorter)
    assert_close(varlen_attention(Q, K, V, seqused_k=np.int32([3, 2]), window_size=window, **PACKED), expected)


def test_positions_may_be_given_as_lists():
    listed = PAGED | {name: PAGED[name].tolist() for name in ("seqused_k", "block_table")}
    assert_close(varlen_attention(Q, paged(K, 0.0), paged(V, 0.0), **listed), varlen_attention(Q, K, V, **PACKED))


def test_grouped_heads_are_repeated_heads():
    repeated = varlen_attention(Q, K[:, [0, 0, 1, 1]], V[:, [0, 0, 1, 1]], **PACKED | {"enable_gqa": False})
    assert_close(varlen_attention(Q, K, V, **PACKED), repeated)


def test_sequences_without_keys_or_without_queries_give_zeros():
    call = PACKED | {"cu_seq_q": [0, 6, 6], "cu_seq_k": [0, 0, 8], "max_q": 6, "max_k": 8}
    assert_close(varlen_attention(Q, K, V, return_lse=True, **call), (0 * Q, np.full((4, 6), -np.inf)), 0)
    assert_close(varlen_attention_backward(G, Q, K, V, **call), (0 * Q, 0 * K, 0 * V), 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"cu_seq_q": [0, 7, 6]},
        {"cu_seq_k": [0, 5, 9]},
        {"max_q": 3},
        {"seqused_k": np.int32([5, 4])},
        {"enable_gqa": False},
    ],
    ids="-".join,
)
def test_invalid_packing_is_refused(changes):
    with pytest.raises(refimpl.InvalidInput, match=next(iter(changes))):
        varlen_attention(Q, K, V, **PACKED | changes)


@pytest.mark.parametrize("page", [-1, 6])
def test_a_page_outside_the_cache_is_refused(page):
    with pytest.raises(refimpl.InvalidInput, match="block_table"):
        varlen_attention(
            Q, paged(K, 0.0), paged(V, 0.0), **PAGED | {"block_table": np.int32([[4, 0, page], [5, 1, 0]])}
        )
