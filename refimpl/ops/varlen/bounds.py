"""Bounds for packed attention: those of attention, one sequence at a time."""

from typing import Any

import numpy as np

from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand
from refimpl.core.operators import find_operator
from refimpl.defining.derived_bounds import errors_of
from refimpl.ops.attention.bounds import accumulate, zeros
from refimpl.ops.varlen.reference import Packing, heads_first


def varlen_attention_bound(model: Model, query: Operand, key: Operand, value: Operand, **options: Any) -> Any:
    packing = Packing(**options)
    out, lse = zeros(model, query.shape, with_variance=True), zeros(model, query.shape[1::-1], with_variance=False)
    for rows, keys in packing.sequences(key.shape):
        heads = heads_first(query=query[rows], key=key[keys], value=value[keys])
        attended, sums = errors_of(find_operator("sdpa"), model, heads | packing.options | {"return_lse": True})
        accumulate(out, rows, attended.swapaxes(0, 1))
        accumulate(lse, (slice(None), rows), sums)
    return out, lse


def varlen_attention_backward_bound(
    model: Model, grad_output: Operand, query: Operand, key: Operand, value: Operand, **options: Any
) -> Any:
    packing = Packing(**options)
    totals = [zeros(model, x.shape, with_variance=True) for x in (query, key, value)]
    d_sinks, adding = zeros(model, query.shape[1:2], with_variance=False), model.sum_error(max(len(query), 1))[0]
    for rows, keys in packing.sequences(key.shape):
        heads = heads_first(grad_output=grad_output[rows], query=query[rows], key=key[keys], value=value[keys])
        parts = errors_of(find_operator("sdpa_backward"), model, heads | packing.options)
        for total, index, part in zip(totals, (rows, keys, keys), parts):
            shared = packing.block_table is not None and index is keys  # a page's users store their shares apart
            accumulate(total, index, (part.stored() if shared else part).swapaxes(0, 1))
        if packing.sinks is not None:  # one sum may run over the rows of all the sequences
            accumulate(d_sinks, ..., parts[4].plus_error(adding * (np.abs(parts[4].value) + parts[4].bound)))
    return totals if packing.sinks is None else [*totals, d_sinks]
