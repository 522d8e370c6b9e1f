"""What packed attention's spec names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.cases.derived import Part
from refimpl.cases.distributions import Draft
from refimpl.core.axes import Reading
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import UPSTREAM
from refimpl.ops.attention.cases import attention_sinks as attention_sinks  # the spec names it
from refimpl.ops.attention.cases import groups_need_enable_gqa as groups_need_enable_gqa  # the spec names it
from refimpl.ops.attention.cases import shift_scores as shift_dense_scores
from refimpl.ops.varlen.reference import Packing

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
