"""Judging large results on some of their rows. Sampled rounding keeps every noisy run's results, in float64."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from accel.core.placement import is_inexact
from accel.reference.tape import Tensors
from refimpl.verdict.verdict import Judgement

_WHOLE = 1 << 16  # elements, up to which a result is judged whole
_KEPT = 1 << 15
_FEWEST_ROWS = 12
_SUSPECTS = 2  # more of them would raise the spread of an honest result


@dataclass(frozen=True)
class Excerpts:
    rows: dict[str, list[int]]  # for each large result, with its leading dimensions flattened
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, results: Tensors, others: Mapping[str, Tensor]) -> "Excerpts":
        """Rows from the first to the last, and those in which a result is furthest from the other of its name."""
        large = {slot: x for slot, x in results.items() if x.numel() > _WHOLE}
        rows = {slot: _choose(_as_rows(x), others.get(slot)) for slot, x in large.items()}
        return cls(rows, {slot: tuple(x.shape) for slot, x in large.items()})

    def take(self, results: Tensors) -> dict[str, Tensor]:
        return {
            slot: _as_rows(x).index_select(0, torch.tensor(self.rows[slot], device=x.device))
            if x.shape == self.shapes.get(slot)
            else x
            for slot, x in results.items()
        }

    def placed(self, judgement: Judgement) -> Judgement:
        """With the index that its worst element has in the whole result."""
        slot = judgement.slot
        if slot not in self.rows or judgement.worst is None:
            return judgement
        shape, (row, column) = self.shapes[slot], judgement.worst
        width = shape[-1] if len(shape) > 1 else 1
        worst = tuple(map(int, np.unravel_index(self.rows[slot][row] * width + column, shape)))
        rest = re.sub(r"^\[\d+, \d+\]", "", judgement.text.removeprefix(slot))
        text = f"{slot}[{', '.join(map(str, worst))}]{rest}, in the {len(self.rows[slot]):,} rows that were judged"
        return replace(judgement, worst=worst, text=text, wrong=None)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)


def _choose(rows: Tensor, other: Tensor | None) -> list[int]:
    count = min(max(_KEPT // rows.shape[1], _FEWEST_ROWS), len(rows))
    chosen = {i * (len(rows) - 1) // max(count - 1, 1) for i in range(count)}
    suspect = rows  # without another, the largest: an embedding's gradient is zero nearly everywhere
    if other is not None and other.numel() == rows.numel():
        theirs = other.reshape(rows.shape)
        suspect = (rows - theirs).masked_fill_(rows == theirs, 0) if is_inexact(rows) else rows != theirs
    sizes = (suspect.abs() if is_inexact(suspect) else suspect.ne(0).float()).amax(1).float().nan_to_num(torch.inf)
    return sorted(chosen | set(sizes.topk(min(_SUSPECTS, len(rows))).indices.tolist()))
