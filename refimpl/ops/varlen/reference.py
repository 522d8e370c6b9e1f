"""Attention over sequences of different lengths, packed end to end or kept in pages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.operands import Operand
from refimpl.core.dtypes import Array
from refimpl.defining.references import reference
from refimpl.ops.attention.reference import scaled_dot_product_attention, scaled_dot_product_attention_backward


class VarlenGradients(NamedTuple):
    query: Array
    key: Array
    value: Array


class VarlenGradientsWithSinks(NamedTuple):
    query: Array
    key: Array
    value: Array
    sinks: Array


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
    sinks: Any = None

    @property
    def options(self) -> dict[str, Any]:
        """One sequence's options for `scaled_dot_product_attention`."""
        return {
            "scale": self.scale,
            "window_size": self.window_size,
            "enable_gqa": True,
            "causal_align": "bottom_right",
            "sinks": self.sinks,
        }

    def sequences(self, key_shape: tuple[int, ...]) -> Iterator[tuple[slice, Any]]:
        """Each sequence's rows of the query, and the index of its keys and values.

        Slots of pages that lie behind the window are left out: a server hands them to other sequences.
        """
        for i in range(len(self.cu_seq_q) - 1):
            rows = slice(self.cu_seq_q[i], self.cu_seq_q[i + 1])
            if self.block_table is not None and self.seqused_k is not None:
                used, left = int(self.seqused_k[i]), self.window_size[0]
                first = 0 if left < 0 else max(used - int(rows.stop - rows.start) - left, 0)
                page, slot = np.divmod(np.arange(first, used), key_shape[1])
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
    sinks: Array | None = None,
) -> Any:
    """Attention within each of B sequences, as `torch.nn.attention.varlen.varlen_attn`.

    Sequence i has the queries from cu_seq_q[i] to cu_seq_q[i + 1] of (Tq, H, E), and likewise its keys and values
    in (Tk, Hkv, E). `seqused_k` keeps only the first so many keys. With `block_table`, keys and values are pages,
    (pages, P, Hkv, E). Windows are aligned at the bottom right, so (-1, 0) is causal. The lse has shape (H, Tq).
    `sinks` has one more score for each query head, as in `scaled_dot_product_attention`.

    >>> q = k = np.zeros((3, 1, 1))
    >>> varlen_attention(q, k, [[[1.0]], [[3.0]], [[7.0]]], [0, 2, 3], [0, 2, 3], 2, 2).ravel()
    array([2., 2., 7.])
    """
    packing = Packing(
        cu_seq_q, cu_seq_k, max_q, max_k, return_lse, scale, window_size, enable_gqa, seqused_k, block_table, sinks
    )
    out, lse = np.zeros(query.shape), np.zeros(query.shape[1::-1])
    for rows, keys in packing.sequences(key.shape):
        heads = heads_first(query=query[rows], key=key[keys], value=value[keys])
        attended, lse[:, rows] = scaled_dot_product_attention(**heads, **packing.options, return_lse=True)
        out[rows] = attended.swapaxes(0, 1)
    return (out, lse) if return_lse else out


@reference
def varlen_attention_backward(
    grad_output: Array, query: Array, key: Array, value: Array, *arguments: Any, **options: Any
) -> Any:
    """The gradients of `varlen_attention`'s output. Slots that no sequence uses get zeros.

    The result has the fields `query`, `key` and `value`, and then `sinks` if the call has them.

    >>> q = k = v = np.zeros((2, 1, 1))
    >>> varlen_attention_backward(q + 1, q, k, v, [0, 2], [0, 2], 2, 2, seqused_k=[1]).value.ravel()
    array([2., 0.])
    """
    packing = Packing(*arguments, **options)
    totals = VarlenGradients(np.zeros(query.shape), np.zeros(key.shape), np.zeros(value.shape))
    d_sinks = np.zeros(query.shape[1])
    for rows, keys in packing.sequences(key.shape):
        heads = heads_first(grad_output=grad_output[rows], query=query[rows], key=key[keys], value=value[keys])
        dq, dk, dv, _, *of_sinks = scaled_dot_product_attention_backward(**heads, **packing.options)
        totals.query[rows] = dq.swapaxes(0, 1)
        np.add.at(totals.key, keys, dk.swapaxes(0, 1))  # sequences may share a page
        np.add.at(totals.value, keys, dv.swapaxes(0, 1))
        d_sinks += sum(of_sinks)
    return totals if packing.sinks is None else VarlenGradientsWithSinks(*totals, d_sinks)


def heads_first(**tokens: Operand) -> dict[str, Any]:
    """Each (T, H, E) as (H, T, E)."""
    return {name: x.swapaxes(0, 1) for name, x in tokens.items()}
