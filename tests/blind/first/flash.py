"""Faults in dense attention with FlashAttention's options: windows, soft caps and a diagonal at the bottom right."""

import math

import torch

from .common import (
    FLASH,
    attend,
    attention_result,
    attention_scores,
    band,
    edit_gradient,
    normal,
    round_up,
)

BF16 = torch.bfloat16


def _banded(query, key, value, seen, scale, enable_gqa, softcap, return_lse):
    scores = attention_scores(query, key, seen, False, scale, enable_gqa, softcap)
    return attention_result(*attend(scores, query, value, enable_gqa), query.dtype, return_lse)


def flash(
    query,
    key,
    value,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    causal_align="bottom_right",
    window_size=(-1, -1),
    softcap=None,
    return_lse=False,
):
    seen = band(query.shape[-2], key.shape[-2], is_causal, causal_align, window_size)
    return _banded(query, key, value, seen, scale, enable_gqa, softcap, return_lse)


def open_window_capped_at_key_count(
    query,
    key,
    value,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    causal_align="bottom_right",
    window_size=(-1, -1),
    softcap=None,
    return_lse=False,
):
    """A far or missing right edge of a window becomes the key count, which is wrong if there are more queries."""
    S = key.shape[-2]
    left, right = (-1 if side >= S else side for side in window_size)
    if left >= 0 and right < 0:
        right = S
    seen = band(query.shape[-2], S, is_causal, causal_align, (left, right))
    return _banded(query, key, value, seen, scale, enable_gqa, softcap, return_lse)


def open_window_witness():
    options = {"causal_align": "bottom_right", "window_size": (4, 1000)}
    return normal((1, 2, 48, 64), (1, 2, 16, 64), (1, 2, 16, 64), dtype=BF16), options


def unpacked_rows_masked_as_packed(
    query,
    key,
    value,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    causal_align="bottom_right",
    window_size=(-1, -1),
    softcap=None,
    return_lse=False,
):
    """The mask divides each row's index by the group size, as if a group's heads had been packed into the rows."""
    L = query.shape[-2]
    seen = band(L, key.shape[-2], is_causal, causal_align, window_size)
    if seen is not None and enable_gqa and 0 < key.shape[-3] < query.shape[-3]:
        seen = seen[torch.arange(L) // (query.shape[-3] // key.shape[-3])]
    return _banded(query, key, value, seen, scale, enable_gqa, softcap, return_lse)


def unpacked_rows_witness():
    options = {"is_causal": True, "enable_gqa": True, "causal_align": "bottom_right"}
    return normal((1, 8, 32, 64), (1, 2, 32, 64), (1, 2, 32, 64), dtype=BF16), options


def dv_stored_in_key_sized_steps(
    query,
    key,
    value,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    causal_align="bottom_right",
    window_size=(-1, -1),
    softcap=None,
    return_lse=False,
):
    """dV is stored in steps chosen for dK, so its second half is shifted unless the step divides it."""
    E, Ev = query.shape[-1], value.shape[-1]
    if E >= 128:
        half, step = round_up(Ev, 16) // 2, math.gcd(32, round_up(E, 16) // 2)
        columns = torch.arange(Ev)
        source = torch.where(columns < half, columns, columns - half % step)
        value = edit_gradient(value, lambda grad: grad[..., source])
    seen = band(query.shape[-2], key.shape[-2], is_causal, causal_align, window_size)
    return _banded(query, key, value, seen, scale, enable_gqa, softcap, return_lse)


def dv_steps_witness():
    operands = normal((1, 2, 32, 128), (1, 2, 32, 128), (1, 2, 32, 96), dtype=BF16, grad=True)
    return operands, {"causal_align": "bottom_right"}


OP = "scaled_dot_product_attention"
ALIGNED = {"causal_align": ["bottom_right"]}
FLASH_2 = {"axes": {"ndim": [4], "E": range(8, 257, 8)}, "options": ALIGNED}
FLASH_4 = {"axes": {"ndim": [4], "E": range(8, 129, 8), "Ev": range(8, 129, 8)}, "options": ALIGNED}

FAULTS = [
    {
        "faulty": open_window_capped_at_key_count,
        "repaired": flash,
        "op": OP,
        "dtype": "bfloat16",
        "limits": FLASH_2,
        "report": FLASH + "issues/895",
        "conditions": [
            "not causal",
            "a right window of at least the key count, or a left window alone",
            "at least two more queries than keys",
        ],
        "witness": open_window_witness,
    },
    {
        "faulty": unpacked_rows_masked_as_packed,
        "repaired": flash,
        "op": OP,
        "dtype": "bfloat16",
        "limits": FLASH_4,
        "report": FLASH + "pull/2528",
        "conditions": ["grouped heads", "causal or windowed", "more than one query"],
        "witness": unpacked_rows_witness,
    },
    {
        "faulty": dv_stored_in_key_sized_steps,
        "repaired": flash,
        "op": OP,
        "dtype": "bfloat16",
        "limits": FLASH_4,
        "report": FLASH + "issues/2552",
        "conditions": [
            "the values' gradient",
            "a query head size of 128",
            "half the padded value head size is no multiple of 32",
        ],
        "witness": dv_steps_witness,
    },
]
