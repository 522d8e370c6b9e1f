"""Attention, beside each of torch's backends."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from accel.benchmarks.running import Arguments, Part, Run, by_spec, last_and_another
from accel.benchmarks.workload import Contender, Inputs, Method, Workload, calling, compiling
from accel.core import private_torch
from refimpl.core.calls import Call
from refimpl.core.operators import UPSTREAM
from refimpl.ops.attention.reference import Rules

OP = "scaled_dot_product_attention"
LEAVES = ("query", "key", "value")
BACKWARD_FLOPS = 2.5  # five matrix products, where the forward has two
MOST_SCORES = 1 << 20  # in a slice that is judged
_FEWEST_ROWS = 16  # that the test of the spread needs
_MOST_MATH_SCORES = 1 << 28
_OF_KEYS = ("key", "value", "dK", "dV")


@dataclass(frozen=True)
class Shape:
    B: int
    H: int
    L: int
    E: int
    S: int = 0  # L, unless given
    G: int = 1
    causal: bool = False
    bshd: bool = False
    mask: str = ""  # boolean, padding or additive
    dropout: float = 0.0
    sinks: bool = False

    @property
    def label(self) -> str:
        words = [f"{self.B}x{self.H}x{self.L}x{self.E}", f"S={self.S}" * bool(self.S), f"gqa{self.G}" * (self.G > 1)]
        words += ["bshd" * self.bshd, self.mask, "dropout" * bool(self.dropout), "sinks" * self.sinks]
        return "-".join(filter(None, [*words, "causal" * self.causal]))

    def smaller(self) -> "Shape":
        def cut(length: int) -> int:
            return length // 32 | length % 2

        return replace(self, B=min(self.B, 2), H=2 * self.G, L=cut(self.L), S=cut(self.S))

    def arguments(self, inputs: Inputs) -> Arguments:
        keys, new = self.S or self.L, functools.partial(inputs.normal, layout="permuted" if self.bshd else "dense")
        made: Arguments = {name: new(self.B, self.H, self.L, self.E) for name in ("query", UPSTREAM)}
        made |= {name: new(self.B, self.H // self.G, keys, self.E) for name in ("key", "value")}
        masks: dict[str, Callable[[], Tensor]] = {
            "boolean": lambda: inputs.uniform(self.L, keys) < 0.7,
            "padding": lambda: (
                torch.arange(keys, device=inputs.device) < inputs.lengths(self.B, keys).view(-1, 1, 1, 1)
            ),
            "additive": lambda: inputs.normal(1, self.H, self.L, keys),
        }
        options: Arguments = {
            "attn_mask": self.mask and masks[self.mask](),
            "is_causal": self.causal,
            "enable_gqa": self.G > 1,
        }
        options |= {"dropout_p": self.dropout, "sinks": self.sinks and inputs.normal(self.H)}
        return made | {name: x for name, x in options.items() if isinstance(x, Tensor) or x}


_USUAL = [(4, 48, 1024, E) for E in (16, 32, 64, 128)] + [(4, 32, 4096, 64), (4, 16, 4096, 128), (1, 16, 16384, 128)]
_GROUPS = {
    "attention": [Shape(*sizes, causal=causal) for sizes in _USUAL for causal in (False, True)],
    "attention-shapes": [
        Shape(4, 32, 1531, 64),
        Shape(4, 16, 3001, 128, causal=True),
        Shape(4, 32, 777, 64, S=2049),
        Shape(4, 16, 2048, 96),
        Shape(4, 16, 2048, 128, bshd=True, causal=True),
        Shape(4, 32, 2048, 128, G=4, causal=True),
    ],
    "attention-masks": [Shape(4, 16, 2048, 64, mask=mask) for mask in ("boolean", "padding", "additive")],
    "attention-wide": [Shape(*x, 256, causal=each) for x in ((4, 16, 1024), (2, 8, 4096)) for each in (False, True)],
    "attention-sinks": [Shape(4, 64, 2048, 64, G=8, causal=True, sinks=True), Shape(4, 16, 2048, 128, sinks=True)],
    "attention-dropout": [
        Shape(8, 12, 1024, 64, causal=True, dropout=0.1),
        Shape(4, 16, 2048, 64, dropout=0.1),
        Shape(4, 16, 2048, 128, causal=True, dropout=0.1),
    ],
    "decoding": [Shape(B, 32, 1, 128, S=32768, G=G) for B in (1, 4) for G in (1, 4)],
    "decoding-grad": [Shape(1, 32, 1, 128, S=32768, G=G) for G in (1, 4)],
}


def workloads(large: bool) -> Iterator[Workload]:
    for group, shapes in _GROUPS.items():
        for shape in shapes if large else map(Shape.smaller, shapes):
            dtypes, leaves = ("bfloat16" if large else "float32",), () if group == "decoding" else LEAVES
            method = replace(METHODS[OP], peers=_SINK_PEERS) if shape.sinks else METHODS[OP]
            yield Workload(group, shape.label, OP, shape.arguments, method, dtypes, leaves + ("sinks",) * shape.sinks)


def flops(call: Call) -> tuple[float, float]:
    """Half of them under a causal mask. Other masks save nothing."""
    facts = call.facts
    forward = 2 * facts["B"] * facts["H"] * facts["L"] * facts["S"] * (facts["E"] + facts["Ev"])
    forward /= 2 if facts["is_causal"] else 1
    return forward, BACKWARD_FLOPS * forward


def _heads(run: Run) -> Iterator[Part]:
    facts = run.facts
    if facts["dropout_p"]:  # only the validator's probes can find which probabilities were kept
        return
    if facts["ndim"] != 4 or facts["return_lse"] or not run.values["query"].numel():
        yield from by_spec(run)
        return
    rules = Rules(**{name: facts[name] for name in ("is_causal", "scale", "causal_align", "window_size", "softcap")})
    for unit in last_and_another(run, facts["B"] * facts["Hkv"]):
        b, h = divmod(unit, facts["Hkv"])
        group, mask = slice(h * facts["G"], (h + 1) * facts["G"]), run.values.get("attn_mask")
        mask = None if mask is None else mask.expand(*run.values["query"].shape[:-1], facts["S"])[b, group]
        sinks = None if run.values.get("sinks") is None else run.values["sinks"][group]
        yield head_part(run, _viewer(b, group), _viewer(b, slice(h, h + 1)), rules, mask, sinks)


def _viewer(*index: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: x[index]


def head_part(
    run: Run,
    of_queries: Callable[[Tensor], Tensor],
    of_keys: Callable[[Tensor], Tensor],
    rules: Rules,
    mask: Any = None,
    sinks: Tensor | None = None,
) -> Part:
    """One key head and its query heads, which two functions view as (heads, tokens, E). Of a long one, some rows."""
    (heads, queries, _), keys = of_queries(run.values["query"]).shape, of_keys(run.values["key"]).shape[1]
    picked = _rows(run.rng, queries, heads * keys)
    rows, results = torch.from_numpy(picked).to(run.values["query"].device), run.results
    if len(picked) < queries:
        thinned = run.gradients_through(slice(None), rows, view=of_queries)
        results = results | {slot: x for slot, x in thinned.items() if slot in _OF_KEYS}

    def cut(name: str, x: Tensor) -> Tensor:
        return of_keys(x) if name in _OF_KEYS else of_queries(x)[:, rows]

    first, last = rules.band(queries, keys)
    offset = torch.arange(keys, device=rows.device) - rows[:, None]
    visible = (first <= offset) & (offset <= last)
    if mask is not None:
        visible = visible & mask[:, rows] if mask.dtype == torch.bool else mask[:, rows].masked_fill(~visible, -np.inf)
    values = {name: cut(name, x) for name, x in run.values.items() if name in (*LEAVES, UPSTREAM)}
    options = {"attn_mask": visible, "enable_gqa": True, "scale": rules.scale, "softcap": rules.softcap}
    found = {slot: cut(slot, x) for slot, x in results.items() if slot != "dSinks"}  # that is a sum over the batch
    part = run.part(values | options | {"sinks": sinks}, found, OP)
    return part._replace(
        case=replace(part.case, requires_grad=tuple(n for n in part.case.requires_grad if n != "sinks"))
    )


def _rows(rng: np.random.Generator, queries: int, scores_in_row: int) -> Any:
    """All of them if that is cheap. Else the first, the last, and one from each of some equal stretches."""
    count = max(MOST_SCORES // 2 // max(scores_in_row, 1), _FEWEST_ROWS)
    if queries <= 2 * count:
        return np.arange(queries)
    edges = np.linspace(1, queries - 1, count - 1).astype(np.int64)
    return np.concatenate([[0], rng.integers(edges[:-1], edges[1:]), [queries - 1]])


def _math(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    if query.shape[:-1].numel() * key.shape[-2] > _MOST_MATH_SCORES:
        raise NotImplementedError("not tried, as it would hold several copies of over a gigabyte of scores")
    return functools.partial(F.scaled_dot_product_attention, query, key, *args, **kwargs)


def only(backend: SDPBackend) -> Callable[[], Any]:
    return functools.partial(sdpa_kernel, backend)


PEERS = {
    "eager": calling(F.scaled_dot_product_attention),
    "cudnn": calling(F.scaled_dot_product_attention, only(SDPBackend.CUDNN_ATTENTION)),
    "flash": calling(F.scaled_dot_product_attention, only(SDPBackend.FLASH_ATTENTION)),
    "efficient": calling(F.scaled_dot_product_attention, only(SDPBackend.EFFICIENT_ATTENTION)),
    "math": Contender(_math, only(SDPBackend.MATH)),
}


def _ignoring_sinks(*args: Any, sinks: Tensor, **kwargs: Any) -> Tensor:
    return F.scaled_dot_product_attention(*args, **kwargs)


def _flex(query: Tensor, key: Tensor, value: Tensor, *, sinks: Tensor, is_causal: bool = False, **options: Any) -> Any:
    """A sink takes its share of a row's weight, which the lse gives."""
    if not query.is_cuda:
        raise NotImplementedError("FlexAttention gives no lse on a CPU")
    lengths = query.shape[-2], key.shape[-2]
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, *lengths, query.device) if is_causal else None

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        out, lse = flex_attention(q, k, v, block_mask=blocks, return_lse=True, **options)
        scaled: Tensor = out * torch.sigmoid(lse - sinks[:, None]).unsqueeze(-1)
        return scaled.to(out.dtype)

    return compiling(attend).prepare(query, key, value, sinks)


# Only FlexAttention can be given sinks. The others' time without them is the least that they could take.
_WITHOUT_SINKS = {name: calling(_ignoring_sinks, each.within) for name, each in PEERS.items() if name != "math"}
_SINK_PEERS = _WITHOUT_SINKS | {"flex": Contender(_flex, private_torch.keeping_saved_buffers)}
METHODS = {OP: Method(PEERS, _heads, flops)}
