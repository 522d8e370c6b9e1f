"""An embedding's gradient as a compiled loop. numpy's `add.at` takes one element at a time."""

from typing import Any

import numpy as np

from refimpl._numba.loops import compiled, frozen
from refimpl.core.dtypes import Array
from refimpl.ops.embeddings import uses


def embedding_backward(
    grad_output: Array, input: Array, weight: Array, padding_idx: int | None, scale_grad_by_freq: bool, **_: Any
) -> Array:
    rows, terms = uses(grad_output, input, len(weight), padding_idx, scale_grad_by_freq)
    total = np.zeros(weight.shape)
    _add_rows(total, rows, frozen(terms))
    return total


@compiled
def _add_rows(total: Array, rows: Array, terms: Array) -> None:
    for i in range(rows.size):
        row = total[rows[i]]
        for j in range(row.size):
            row[j] += terms[i, j]
