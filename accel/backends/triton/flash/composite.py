"""What the attention kernels compute, from torch's operators, for the backwards that autograd has to see into.

It holds all the scores in memory, as torch's own attention does for a second derivative.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import wide
from accel.backends.torch.attention import grouped, probabilities
from accel.backends.triton.flash.operands import Pattern, Sequences
from accel.backends.triton.flash.tiles import WORDS_PADDING
from refimpl.ops.attention.reference import Rules


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, words: Tensor | None,
    pattern: Pattern, sequences: Sequences,
) -> Tensor:  # fmt: skip
    if sequences.starts_q is None:
        return _one(q, k, v, mask, sinks, words, pattern)
    outs = [q[:, :, :0]]
    for rows, keys in _spans(sequences):
        queries, count = rows.stop - rows.start, keys.stop - keys.start
        shift = (count - queries) - (pattern.keys - pattern.queries)  # each band is aligned to its last query
        own = pattern._replace(queries=queries, keys=count, first=pattern.first + shift, last=pattern.last + shift)
        outs.append(_one(q[:, :, rows], k[:, :, keys], v[:, :, keys], None, sinks, None, own))
    out = torch.cat(outs, 2)
    return F.pad(out, (0, 0, 0, q.shape[2] - out.shape[2]))


def _spans(sequences: Sequences) -> list[tuple[slice, slice]]:
    """Each sequence's queries and keys."""
    starts_q, starts_k, used = (None if x is None else x.tolist() for x in sequences[:3])
    assert starts_q is not None
    firsts: Sequence[int] = starts_k or starts_q
    counts = used or [stop - start for start, stop in itertools.pairwise(firsts)]
    return [(slice(*starts_q[b : b + 2]), slice(firsts[b], firsts[b] + count)) for b, count in enumerate(counts)]


def _one(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, words: Tensor | None, pattern: Pattern
) -> Tensor:
    rules = Rules(scale=pattern.scale, enable_gqa=True, softcap=pattern.cap or None)
    band = q.new_ones((pattern.queries, pattern.keys), dtype=torch.bool).tril(pattern.last).triu(pattern.first)
    p, _ = probabilities(q, k, mask, band, rules, sinks)
    if words is not None:
        (threshold, gain), start = pattern.keeping, (pattern.queries // WORDS_PADDING.value + 1) * WORDS_PADDING.value
        products = words[..., : pattern.queries, None] * words[..., None, start : start + pattern.keys]
        p = p * (products >= threshold) * gain
    return (p @ grouped(wide(v), q, rules)).to(q.dtype)


def weights(q: Tensor, k: Tensor, mask: Tensor | None, scale: float, average: bool) -> Tensor:
    p, _ = probabilities(q, k, mask, None, Rules(scale=scale))
    return (p.mean(1) if average else p).to(q.dtype)
