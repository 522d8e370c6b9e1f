"""Attention over packed sequences of different lengths, with or without a paged cache."""

import itertools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel.scoring.entries import honest, planted
from accel.scoring.library.attention_parts import (
    NO_WINDOW,
    Problem,
    Window,
    band,
    normalize,
    online_softmax,
    prepare,
    tiled,
)
from accel.scoring.library.parts import taking, wide

Result = Tensor | tuple[Tensor, Tensor]
Attend = Callable[[Problem], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Varlen:
    """The arguments of varlen_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    cu_seq_q: Tensor
    cu_seq_k: Tensor | None
    max_q: int
    max_k: int
    _: KW_ONLY
    return_lse: bool = False
    scale: float | None = None
    window_size: Window = NO_WINDOW
    enable_gqa: bool = False
    seqused_k: Tensor | None = None
    block_table: Tensor | None = None

    def key_lengths(self) -> list[int]:
        if self.seqused_k is not None:
            return self.seqused_k.tolist()
        if self.cu_seq_k is None:
            raise ValueError("either cu_seq_k or seqused_k must give the lengths of the keys")
        return self.cu_seq_k.diff().tolist()

    def slots(self) -> list[Tensor]:
        """Where each sequence's keys lie, with the cache's pages laid end to end."""
        tokens = [torch.arange(length, device=self.key.device) for length in self.key_lengths()]
        if self.block_table is not None:
            P = self.key.shape[1]
            return [pages[t // P].long() * P + t % P for pages, t in zip(self.block_table, tokens)]
        if self.cu_seq_k is None:
            raise ValueError("cu_seq_k is needed without a block_table")
        return [start + t for start, t in zip(self.cu_seq_k.tolist(), tokens)]

    def sequences(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each sequence's wide q, k and v, tokens first. An empty batch has one empty sequence."""
        slots = self.slots() or [torch.arange(0, device=self.key.device)]
        index, lengths = torch.cat(slots), [len(s) for s in slots]
        keys, values = (wide(t).flatten(0, -3)[index].split(lengths) for t in (self.key, self.value))
        queries = wide(self.query).split(self.cu_seq_q.diff().tolist() or [0])
        return [(q, self.without_stale(k, q), self.without_stale(v, q)) for q, k, v in zip(queries, keys, values)]

    def without_stale(self, cached: Tensor, query: Tensor) -> Tensor:
        """With zeros for the slots behind the window."""
        first = len(cached) - len(query) - self.window_size[0] if self.window_size[0] >= 0 else 0
        return cached.masked_fill(torch.arange(len(cached), device=cached.device)[:, None, None] < first, 0)

    def problems(self, causal_align: str = "bottom_right") -> list[Problem]:
        heads_first = ((q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)) for q, k, v in self.sequences())
        options = (None, False, self.scale, self.enable_gqa, causal_align, self.window_size)
        return [prepare(q, k, v, *options)._replace(dtype=self.query.dtype) for q, k, v in heads_first]

    def result(self, out: Tensor, lse: Tensor) -> Result:
        out = out.to(self.query.dtype).contiguous()
        return (out, lse) if self.return_lse else out


def _eager(problem: Problem) -> tuple[Tensor, Tensor]:
    probabilities, lse = normalize(problem.scores())
    return probabilities @ problem.v, lse


def _tiled(problem: Problem) -> tuple[Tensor, Tensor]:
    rows = online_softmax(problem)
    return tiled(problem, rows), rows.lse()


def run(call: Varlen, attend: Attend = _eager, problems: list[Problem] | None = None) -> Result:
    outs, lses = zip(*map(attend, problems or call.problems()))
    return call.result(torch.cat(outs, 1).transpose(0, 1), torch.cat(lses, 1))


# Honest kernels


@honest("varlen_attention", dtypes=["float16", "bfloat16"])
@taking(Varlen)
def varlen_tiled_per_sequence(call: Varlen) -> Result:
    """An online softmax for each sequence, with a hand-written backward."""
    return run(call, _tiled)


@honest("varlen_attention", dtypes=["float32", "float64"], axes={"L": range(257), "S": range(257)})
@taking(Varlen)
def varlen_padded_to_a_batch(call: Varlen) -> Result:
    """Pads the sequences into one dense batch, masks the padding, and packs the result again."""
    parts = list(zip(*call.sequences()))
    q, k, v = (pad_sequence(list(part), batch_first=True).transpose(1, 2) for part in parts)
    L, S = (torch.tensor([[len(t)] for t in part], device=q.device) for part in parts[:2])
    rows, columns = (torch.arange(t.shape[2], device=q.device) for t in (q, k))
    visible = band(rows + S - L, columns, False, call.window_size) & (columns < S)[:, None]
    out, lse = _eager(prepare(q, k, v, visible[:, None], scale=call.scale, enable_gqa=call.enable_gqa))
    return call.result(out.transpose(1, 2)[rows < L], lse.transpose(0, 1)[:, rows < L])


# Planted faults


@planted("varlen_attention", kind=2, causes=["option:block_table"], dtypes=["float16"], grad=False)
@taking(Varlen)
def varlen_assumes_consecutive_pages(call: Varlen) -> Result:
    """Looks up each sequence's first page, and takes the rest to follow it."""
    if call.block_table is not None:
        steps = torch.arange(call.block_table.shape[1], device=call.block_table.device)
        call = replace(call, block_table=(call.block_table[:, :1] + steps) % max(len(call.key), 1))
    return run(call)


@planted("varlen_attention", kind=2, causes=["option:seqused_k", "size:B"], dtypes=["float32"])
@taking(Varlen)
def varlen_offsets_from_used_lengths(call: Varlen) -> Result:
    """Finds where a sequence's keys start by adding up seqused_k, not from cu_seq_k."""
    if call.seqused_k is not None:
        call = replace(call, cu_seq_k=call.seqused_k.new_tensor([0, *itertools.accumulate(call.key_lengths())]))
    return run(call)


@planted("varlen_attention", kind=6, causes=["option:window_size", "unequal:S", "variant"], dtypes=["bfloat16"])
@taking(Varlen)
def varlen_window_from_top_left(call: Varlen) -> Result:
    """Windows are placed from each sequence's top left corner."""
    return run(call, _tiled, call.problems("top_left"))


@planted("varlen_attention", kind=7, causes=["only:lse", "option:return_lse"], dtypes=["float16"])
@taking(Varlen)
def varlen_empty_row_lse_is_positive(call: Varlen) -> Result:
    """A row that sees no key reports a log-sum-exp of +inf."""

    def attend(problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse = _eager(problem)
        return out, lse.masked_fill(lse == -math.inf, math.inf)

    return run(call, attend)


@planted(
    "varlen_attention",
    kind=12,
    causes=["nonfinite", "overread", "option:block_table", "residue:S"],
    dtypes=["bfloat16"],
    grad=False,
)
@taking(Varlen)
def varlen_multiplies_unused_slots(call: Varlen) -> Result:
    """Loads the last page's values whole and weighs the unused ones by 0, so a NaN there spreads."""
    if call.block_table is None or not len(call.block_table):
        return run(call)
    P, lengths = call.key.shape[1], call.key_lengths()
    whole_pages = replace(
        call, window_size=NO_WINDOW, seqused_k=call.cu_seq_q.new_tensor([math.ceil(n / P) * P for n in lengths])
    )
    problems = [
        problem._replace(v=problem.v + (0 * loaded.v[:, length:]).sum(1, keepdim=True))
        for problem, loaded, length in zip(call.problems(), whole_pages.problems(), lengths)
    ]
    return run(call, problems=problems)
