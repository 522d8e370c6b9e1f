"""topk, sort and the routing of tokens to experts."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import eager, honest, planted
from accel.scoring.library.parts import wide

Pair = tuple[Tensor, Tensor]


@honest("topk", dtypes=["bfloat16", "float32"])
def topk_prefers_the_last(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    """Among equals the later goes first, and what need not be sorted comes in the order of the row."""
    order = input.shape[dim] - 1 - input.flip(dim).argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    order = order if sorted else order.sort(dim).values
    return input.gather(dim, order), order


@planted("topk", kind=24, causes=["values"], dtypes=["bfloat16"], grad=False)
def topk_looks_its_values_up(input: Tensor, k: int) -> Pair:
    """Each index is that of the first element with its value, so a tie gives one index twice."""
    values = input.topk(k).values
    ordered, order = input.contiguous().sort(stable=True)
    places = torch.searchsorted(ordered.nan_to_num(math.inf, math.inf, -math.inf), values.contiguous())
    return values, order.gather(-1, places.clamp(max=max(input.shape[-1] - 1, 0)))


@planted("topk", kind=4, causes=["residue:N", "values"], dtypes=["float32"], grad=False)
def topk_pads_with_zeros(input: Tensor, k: int) -> Pair:
    """The last tile of 32 is filled with 0, which beats every negative value."""
    values, indices = F.pad(input, (0, -input.shape[-1] % 32)).topk(k)
    return values, indices


@honest("sort", dtypes=["float16", "float64"])
def sort_reverses_to_descend(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Pair:
    """Its indices have 32 bits. Unless it must be stable, it reverses an ascending order to descend."""
    order = input.argsort(dim=dim, descending=descending and stable, stable=True)
    order = order.flip(dim) if descending and not stable else order
    return input.gather(dim, order), order.int()


@planted("sort", kind=20, causes=["option:stable", "option:descending"], dtypes=["float32"], grad=False)
def sort_descends_by_reversing(input: Tensor, descending: bool = False, stable: bool = False) -> Pair:
    """That also reverses the ties of a stable sort."""
    return sort_reverses_to_descend(input, descending=descending)


@planted("sort", kind=9, causes=["values", "size:N"], dtypes=["float32"], grad=False)
def sort_packs_the_index_into_the_key(input: Tensor) -> Pair:
    """The key loses its last four bits."""
    order = (input.contiguous().view(torch.int32) & -16).view(input.dtype).argsort()
    return input.gather(-1, order), order


def _scores(logits: Tensor, scoring: str) -> Tensor:
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


@eager("moe_route")
def _plain(logits: Tensor, k: int, scoring: str = "softmax", renormalize: bool = True, bias: Any = None) -> Pair:
    scores = _scores(logits, scoring)
    ids = (scores if bias is None else scores + bias).topk(k, sorted=False).indices
    weights = wide(scores.gather(-1, ids))
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


@honest("moe_route", dtypes=["bfloat16", "float32"])
def moe_route_chooses_first(logits: Tensor, k: int) -> Pair:
    """As gpt-oss does: the k largest logits, and then their softmax."""
    values, ids = wide(logits).topk(k, sorted=False)
    return values.softmax(-1), ids


@planted("moe_route", kind=17, causes=["variant", "option:bias"], dtypes=["float32"], grad=False)
def moe_route_weighs_with_the_bias(logits: Tensor, k: int, renormalize: bool = True, bias: Any = None) -> Pair:
    """The weights come from the biased scores."""
    weights, ids = (logits.softmax(-1) + (0 if bias is None else bias)).topk(k)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


@planted("moe_route", kind=9, causes=["allow:narrow_intermediates"], dtypes=["bfloat16"], grad=False)
def moe_route_chooses_on_stored_scores(logits: Tensor, k: int, scoring: str = "softmax") -> Pair:
    """The weights are exact, but rounding the scores makes ties between experts that differ."""
    scores = _scores(wide(logits), scoring)
    ids = scores.to(logits.dtype).topk(k).indices
    return F.normalize(scores.gather(-1, ids), 1, -1, eps=0), ids


@planted("moe_route", kind=13, causes=["only:gradients", "only:logits", "option:renormalize"], dtypes=["float32"])
def moe_route_holds_the_sum_constant(logits: Tensor, k: int, renormalize: bool = True) -> Pair:
    """The backward does not differentiate the renormalisation."""
    weights, ids = _plain(logits, k, renormalize=False)
    total = weights.sum(-1, keepdim=True).detach() if renormalize else 1
    return weights / total, ids
