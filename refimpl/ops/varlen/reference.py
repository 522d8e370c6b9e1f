"""Attention over sequences of different lengths, packed end to end or kept in pages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.core.operators import find_operator
from refimpl.defining.references import reference


class VarlenGradients(NamedTuple):
    query: Array
    key: Array
    value: Array


@dataclass(frozen=True)
class Packing:
    """Everything in a call but the three operands."""

    cu_seq_q: Array
    cu_seq_k: Array | None
    max_q: int
    max_k: int
    return_lse: bool = False
    scale: float | None = None
    window_size: tuple[int, int] = (-1, -1)
    enable_gqa: bool = False
    seqused_k: Array | None = None
    block_table: Array | None = None

    @property
    def options(self) -> dict[str, Any]:
        """One sequence's options for `scaled_dot_product_attention`."""
        return {
            "scale": self.scale,
            "window_size": self.window_size,
            "enable_gqa": True,
            "causal_align": "bottom_right",
        }

    def sequences(self, key_shape: tuple[int, ...]) -> Iterator[tuple[slice, Any]]:
        """Each sequence's rows of the query, and the index of its keys and values."""
        for i in range(len(self.cu_seq_q) - 1):
            rows = slice(self.cu_seq_q[i], self.cu_seq_q[i + 1])
            if self.block_table is not None and self.seqused_k is not None:
                page, slot = np.divmod(np.arange(self.seqused_k[i]), key_shape[1])
                yield rows, (self.block_table[i, page], slot)
            elif self.cu_seq_k is not None:
                start, stop = self.cu_seq_k[i : i + 2]
                yield rows, np.arange(start, stop if self.seqused_k is None else start + self.seqused_k[i])


@reference
def varlen_attention(
    query: Array,
    key: Array,
    value: Array,
    cu_seq_q: Array,
    cu_seq_k: Array | None,
    max_q: int,
    max_k: int,
    *,
    return_lse: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Array | None = None,
    block_table: Array | None = None,
) -> Any:
    """Attention within each of B sequences, as `torch.nn.attention.varlen.varlen_attn`.

    Sequence i has the queries from cu_seq_q[i] to cu_seq_q[i + 1] of (Tq, H, E), and likewise its keys and values
    in (Tk, Hkv, E). `seqused_k` keeps only the first so many keys. With `block_table`, keys and values are pages,
    (pages, P, Hkv, E). Windows are aligned at the bottom right, so (-1, 0) is causal. The lse has shape (H, Tq).

    >>> q = k = np.zeros((3, 1, 1))
    >>> varlen_attention(q, k, [[[1.0]], [[3.0]], [[7.0]]], [0, 2, 3], [0, 2, 3], 2, 2).ravel()
    array([2., 2., 7.])
    """
    packing = Packing(
        cu_seq_q, cu_seq_k, max_q, max_k, return_lse, scale, window_size, enable_gqa, seqused_k, block_table
    )
    return each_sequence(find_operator("sdpa").formula, query, key, value, packing)


@reference
def varlen_attention_backward(
    grad_output: Array, query: Array, key: Array, value: Array, *arguments: Any, **options: Any
) -> VarlenGradients:
    """The gradients of `varlen_attention`'s output. Slots that no sequence uses get zeros.

    >>> q = k = v = np.zeros((2, 1, 1))
    >>> varlen_attention_backward(q + 1, q, k, v, [0, 2], [0, 2], 2, 2, seqused_k=[1]).value.ravel()
    array([2., 0.])
    """
    attend = find_operator("sdpa_backward").formula
    return each_sequence_backward(attend, grad_output, query, key, value, Packing(*arguments, **options))


def each_sequence(attend: Callable[..., Any], query: Array, key: Array, value: Array, packing: Packing) -> Any:
    out, lse = np.zeros(query.shape), np.zeros(query.shape[1::-1])
    for rows, keys in packing.sequences(key.shape):
        q, k, v = (x.swapaxes(0, 1) for x in (query[rows], key[keys], value[keys]))
        heads, lse[:, rows] = attend(q, k, v, return_lse=True, **packing.options)
        out[rows] = heads.swapaxes(0, 1)
    return (out, lse) if packing.return_lse else out


def each_sequence_backward(
    attend: Callable[..., Any], grad_output: Array, query: Array, key: Array, value: Array, packing: Packing
) -> VarlenGradients:
    totals = VarlenGradients(np.zeros(query.shape), np.zeros(key.shape), np.zeros(value.shape))
    for rows, keys in packing.sequences(key.shape):
        operands = (x.swapaxes(0, 1) for x in (grad_output[rows], query[rows], key[keys], value[keys]))
        dq, dk, dv = (part.swapaxes(0, 1) for part in attend(*operands, **packing.options)[:3])
        totals.query[rows] = dq
        np.add.at(totals.key, keys, dk)  # sequences may share a page
        np.add.at(totals.value, keys, dv)
    return totals
