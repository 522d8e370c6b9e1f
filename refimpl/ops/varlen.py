"""Attention over sequences of different lengths, packed end to end or kept in pages."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand
from refimpl.cases.derived import Part
from refimpl.cases.distributions import Draft
from refimpl.core.axes import Reading
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import UPSTREAM, find_operator
from refimpl.defining.derived_bounds import errors_of
from refimpl.defining.references import reference
from refimpl.ops.attention.bounds import accumulate, zeros
from refimpl.ops.attention.cases import groups_need_enable_gqa as groups_need_enable_gqa  # the spec names it
from refimpl.ops.attention.cases import shift_scores as shift_dense_scores
from refimpl.ops.attention.mistakes import scale_variants
from refimpl.ops.attention.reference import scaled_dot_product_attention, scaled_dot_product_attention_backward
from refimpl.ops.mistakes import Compute, Variants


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
    out, lse = np.zeros(query.shape), np.zeros(query.shape[1::-1])
    for rows, keys in packing.sequences(key.shape):
        heads = _heads(query=query[rows], key=key[keys], value=value[keys])
        attended, lse[:, rows] = scaled_dot_product_attention(**heads, **packing.options, return_lse=True)
        out[rows] = attended.swapaxes(0, 1)
    return (out, lse) if return_lse else out


@reference
def varlen_attention_backward(
    grad_output: Array, query: Array, key: Array, value: Array, *arguments: Any, **options: Any
) -> VarlenGradients:
    """The gradients of `varlen_attention`'s output. Slots that no sequence uses get zeros.

    >>> q = k = v = np.zeros((2, 1, 1))
    >>> varlen_attention_backward(q + 1, q, k, v, [0, 2], [0, 2], 2, 2, seqused_k=[1]).value.ravel()
    array([2., 0.])
    """
    packing = Packing(*arguments, **options)
    totals = VarlenGradients(np.zeros(query.shape), np.zeros(key.shape), np.zeros(value.shape))
    for rows, keys in packing.sequences(key.shape):
        heads = _heads(grad_output=grad_output[rows], query=query[rows], key=key[keys], value=value[keys])
        dq, dk, dv, _ = scaled_dot_product_attention_backward(**heads, **packing.options)
        totals.query[rows] = dq.swapaxes(0, 1)
        np.add.at(totals.key, keys, dk.swapaxes(0, 1))  # sequences may share a page
        np.add.at(totals.value, keys, dv.swapaxes(0, 1))
    return totals


def _heads(**tokens: Operand) -> dict[str, Any]:
    """Each (T, H, E) as (H, T, E)."""
    return {name: x.swapaxes(0, 1) for name, x in tokens.items()}


# Bounds for packed attention: those of attention, one sequence at a time.


def varlen_attention_bound(model: Model, query: Operand, key: Operand, value: Operand, **options: Any) -> Any:
    packing = Packing(**options)
    out, lse = zeros(model, query.shape, with_variance=True), zeros(model, query.shape[1::-1], with_variance=False)
    for rows, keys in packing.sequences(key.shape):
        heads = _heads(query=query[rows], key=key[keys], value=value[keys])
        attended, sums = errors_of(find_operator("sdpa"), model, heads | packing.options | {"return_lse": True})
        accumulate(out, rows, attended.swapaxes(0, 1))
        accumulate(lse, (slice(None), rows), sums)
    return out, lse


def varlen_attention_backward_bound(
    model: Model, grad_output: Operand, query: Operand, key: Operand, value: Operand, **options: Any
) -> Any:
    packing = Packing(**options)
    totals = [zeros(model, x.shape, with_variance=True) for x in (query, key, value)]
    for rows, keys in packing.sequences(key.shape):
        heads = _heads(grad_output=grad_output[rows], query=query[rows], key=key[keys], value=value[keys])
        parts = errors_of(find_operator("sdpa_backward"), model, heads | packing.options)
        for total, index, part in zip(totals, (rows, keys, keys), parts):
            shared = packing.block_table is not None and index is keys  # a page's users store their shares apart
            accumulate(total, index, (part.stored() if shared else part).swapaxes(0, 1))
    return totals


# What packed attention's spec names.


_LARGE = 3e4  # finite in every dtype, and far from any real value


def pages_need_seqused(seqused_k: str | None, block_table: str | None) -> bool:
    return block_table is None or seqused_k is not None


def measure_pages(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """Read pages as one long list of slots, and count the sequences."""
    shapes, paged = reading.shapes, arguments["block_table"] is not None
    if paged and (len(shapes["key"]) != 4 or shapes["key"][:2] != shapes["value"][:2]):
        seen = f"key has shape {shapes['key']} and value {shapes['value']}"
        raise InvalidInput(f"{seen}; with block_table both must be (pages, P, Hkv, E).")
    if not paged and "cu_seq_k" not in shapes:
        raise InvalidInput("cu_seq_k is None; without block_table it must say where each sequence's keys start.")
    reading.state("P", shapes["key"][1] if paged else 1, "key")
    reading.state("B", max(math.prod(shapes["cu_seq_q"]) - 1, 0), "cu_seq_q")
    if paged:
        shapes |= {name: (shapes[name][0] * shapes[name][1], *shapes[name][2:]) for name in ("key", "value")}


def check_positions(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    queries = _lengths("cu_seq_q", arguments["cu_seq_q"], facts["Tq"])
    used, table = arguments["seqused_k"], arguments["block_table"]
    room = facts["W"] * facts["P"] if table is not None else _lengths("cu_seq_k", arguments["cu_seq_k"], facts["Tk"])
    keys = room if used is None else used
    if ((keys < 0) | (keys > room)).any():
        raise InvalidInput(f"seqused_k is {keys.tolist()}; each must lie between 0 and its sequence's slots, {room}.")
    for name, lengths in (("max_q", queries), ("max_k", keys)):
        if lengths.max(initial=0) > facts[name]:
            raise InvalidInput(f"{name}={facts[name]}; it must be at least the longest sequence's {lengths.max()}.")
    if table is not None:
        pages = table[np.arange(facts["W"]) * facts["P"] < used[:, None]]
        if (outside := pages[(pages < 0) | (pages >= len(arguments["key"]))]).size:
            raise InvalidInput(f"block_table names page {outside[0]}; there are {len(arguments['key'])} pages.")


def _lengths(name: str, starts: Array, total: int) -> Array:
    if starts[0] != 0 or starts[-1] != total or (np.diff(starts) < 0).any():
        raise InvalidInput(f"{name} is {np.array2string(starts, threshold=12)}; it must rise from 0 to {total}.")
    return np.diff(starts)


def shape_sequences(draft: Draft) -> None:
    """Choose each sequence's lengths and slots. One sequence is as long as L, and one as long as S."""
    facts, rng, values = draft.facts, draft.rng, draft.values
    queries, keys = _sequence_lengths(draft)
    values["cu_seq_q"] = np.concatenate([[0], np.cumsum(queries)])
    slack = rng.integers(0, facts["S"] - keys + 1) if facts["seqused_k"] and not facts["block_table"] else 0
    values["cu_seq_k"] = np.concatenate([[0], np.cumsum(keys + slack)])
    cache: tuple[int, ...] = (int(values["cu_seq_k"][-1]),)
    if facts["seqused_k"]:
        values["seqused_k"] = keys
    if facts["block_table"]:
        width = -(-facts["S"] // facts["P"]) + int(rng.integers(2))
        values["block_table"] = rng.permutation(facts["B"] * width + 1)[1:].reshape(facts["B"], width)
        cache = (facts["B"] * width + 1, facts["P"])
    rows = (int(values["cu_seq_q"][-1]), facts["H"], facts["E"])
    draft.shapes |= {name: rows for name in ("query", UPSTREAM) if name in draft.dtypes}
    draft.shapes |= dict.fromkeys(("key", "value"), (*cache, facts["Hkv"], facts["E"]))


def _sequence_lengths(draft: Draft) -> tuple[Array, Array]:
    count, pattern, rng = draft.facts["B"], draft.recipe["sequences"], draft.rng
    longest = np.array([draft.facts["L"], draft.facts["S"]])
    lengths = np.minimum(rng.integers(1, np.maximum(longest, 1) + 1, (count, 2)), longest)
    if pattern == "equal":
        lengths[:] = longest
    elif pattern == "same for queries and keys":
        lengths[:] = lengths.min(1, keepdims=True)
    elif pattern == "one query each":
        lengths[:, 0] = min(longest[0], 1)
    if count:
        full = int(rng.integers(count))
        if pattern.startswith("one without"):
            lengths[(full + 1) % count, int(pattern.endswith("keys"))] = 0
        lengths[full] = longest
    return lengths[:, 0], lengths[:, 1]


def _packing(draft: Draft) -> Packing:
    names = ("cu_seq_q", "cu_seq_k", "seqused_k", "block_table")
    window = draft.facts["window_size"] if draft.recipe["behind_window"] == "stale" else (-1, -1)
    indices: dict[str, Any] = {name: draft.values.get(name) for name in names}
    return Packing(max_q=0, max_k=0, window_size=window, **indices)


def shift_scores(draft: Draft, keys: str, by: float) -> None:
    query, key = draft.values["query"], draft.values["key"]
    for rows, slots in _packing(draft).sequences(key.shape):
        heads = {"query": query[rows].swapaxes(0, 1), "key": key[slots].swapaxes(0, 1)}
        shift_dense_scores(Draft(draft.recipe, draft.facts, draft.rng, values=heads), keys, by)
        key[slots] = heads["key"].swapaxes(0, 1)


def poison_unused(draft: Draft) -> None:
    """A cache's unused slots hold whatever was there before, so no result may depend on them."""
    if draft.recipe["invalid"]:
        return
    key = draft.values["key"]
    unused = np.ones(key.shape[:-2], bool)
    for _, slots in _packing(draft).sequences(key.shape):
        unused[slots] = False
    for name in ("key", "value"):
        if draft.recipe[f"layout:{name}"] not in ("broadcast", "broadcast:all"):  # where all slots are one
            draft.values[name][unused] = np.nan if draft.recipe["unused"] == "NaN" else _LARGE


def one_sequence(case: Case, rng: np.random.Generator) -> Iterator[Part]:
    """One of the sequences as a call of its own, with the same cache if that is in pages."""
    given = case.values
    starts, used, table = given["cu_seq_q"], given.get("seqused_k"), given.get("block_table")
    if len(starts) < 3 or case.views or case.same:
        return
    i = int(rng.integers(len(starts) - 1))
    rows, keys = slice(*starts[i : i + 2]), slice(*given["cu_seq_k"][i : i + 2])
    values = {name: given[name][rows] for name in ("query", UPSTREAM) if name in given}
    values |= {name: given[name][i : i + 2] - given[name][i] for name in ("cu_seq_q", "cu_seq_k")}
    values |= {name: given[name][keys] for name in ("key", "value") if table is None}
    values |= {name: x[i : i + 1] for name, x in (("seqused_k", used), ("block_table", table)) if x is not None}
    values |= {"max_q": int(rows.stop - rows.start), "max_k": int(keys.stop - keys.start)}
    places = {"out": rows, "dQ": rows, "lse": (slice(None), rows)}
    yield Part(replace(case, values={**given, **values}), places, f"sequence {i}")


# Wrong packed attentions.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    yield from scale_variants(arguments, compute, 0)
    if "grad_output" not in arguments:
        yield "top-left alignment", lambda: _aligned_at_top_left(**arguments)
    if (table := arguments["block_table"]) is not None:
        yield (
            "pages taken in order, whatever block_table says",
            lambda: compute(block_table=np.arange(table.size).reshape(table.shape)),
        )


def _aligned_at_top_left(query: Array, key: Array, value: Array, **options: Any) -> Any:
    packing = Packing(**options)
    settings = packing.options | {"causal_align": "top_left", "return_lse": True}
    out, lse = np.zeros(query.shape), np.zeros(query.shape[1::-1])
    for rows, keys in replace(packing, window_size=(-1, -1)).sequences(key.shape):
        heads = _heads(query=query[rows], key=key[keys], value=value[keys])
        out.swapaxes(0, 1)[:, rows], lse[:, rows] = scaled_dot_product_attention(**heads, **settings)
    return out, lse
