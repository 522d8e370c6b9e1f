"""What a run's search reached, in words."""

from __future__ import annotations

import itertools
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from refimpl.core.errors import listing

if TYPE_CHECKING:
    from accel.reports.report import Cell

OVER_BUDGET = "constructed cases, since the budget was spent"
_MOST_SPANS = 12


def crossed(cells: Sequence[Cell]) -> Iterator[str]:
    reached = [cell.searched.coverage for cell in cells if cell.searched]
    if possible := sum(each.possible_pairs for each in reached):
        pairs = sum(each.pairs for each in reached)
        triples, quadruples = (statistics.mean(each) for each in zip(*((x.triples, x.quadruples) for x in reached)))
        share = f"all {possible:,}" if pairs == possible else f"{pairs:,} of {possible:,}"
        larger = f"{_percent(triples)} of triples, {_percent(quadruples)} of quadruples"
        yield f"crossed: {share} pairs of features, {larger}"


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(100 * share)}%"


def followed(title: str, cells: Sequence[Cell], *, in_full: bool) -> Iterator[str]:
    """The paths of one kernel."""
    searched = [cell.searched for cell in cells if cell.searched]
    if not (searched and in_full):
        return
    if (paths := max(each.paths for each in searched)) > 1:
        changes = [f"{axis} = {size:,}" for axis, size in sorted({x for each in searched for x in each.path_changes})]
        yield f"paths taken in {title}: {paths:,}" + f", which change at {listing(changes)}" * bool(changes)
    if files := [f"{os.path.basename(file)} {spans(lines)}" for file, lines in searched[0].unreached.items()]:
        yield f"lines that no case reached in {title}: {'; '.join(files)}"


def spans(lines: Sequence[int]) -> str:
    """
    >>> spans([3, 4, 5, 9])
    '3–5, 9'
    """
    runs = [[line for _, line in run] for _, run in itertools.groupby(enumerate(lines), lambda x: x[1] - x[0])]
    shown = [f"{run[0]}" + f"–{run[-1]}" * (len(run) > 1) for run in runs]
    return ", ".join(shown[:_MOST_SPANS]) + f" and {len(shown) - _MOST_SPANS} more places" * (len(shown) > _MOST_SPANS)


def ended_early(title: str, cells: Sequence[Cell]) -> Iterator[str]:
    if cut := [cell for cell in cells if cell.ended_early]:
        dtypes = listing(cell.dtype for cell in cut)
        yield f"fewer cases for {title} in {dtypes}, since {cut[0].ended_early}. Give a budget to search for longer"
