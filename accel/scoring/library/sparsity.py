"""2:4 pruning."""

import torch
from torch import Tensor

from accel.backends.torch.sparsity import sparsify_2_4
from accel.scoring.entries import eager, honest, planted
from accel.scoring.library.parts import read_as_contiguous
from refimpl.ops.sparsity import (
    ALGORITHMS,
    BY_MAGNITUDE,
    CAUSAL,
    GREEDY,
    TILE,
    from_tiles,
    row_quotas,
    to_tiles,
)

Pruned = tuple[Tensor, Tensor]

eager("sparsify_2_4")(sparsify_2_4)

_SMALL = {"R": range(0, 133, 4), "C": range(0, 133, 4)}


def _keeping(x: Tensor, mask: Tensor) -> Pruned:
    return torch.where(mask, x, 0), mask


def _by_repeated_maximum(x: Tensor, algorithm: str, precedence: Tensor) -> Pruned:
    """Takes the best value that still fits, eight times. Among equals the highest `precedence` wins."""
    if algorithm not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {algorithm!r}")
    rank = to_tiles(x.abs() if algorithm == BY_MAGNITUDE else x).unflatten(1, (TILE, TILE))
    kept, quotas = torch.zeros_like(rank, dtype=torch.bool), x.new_tensor(row_quotas(algorithm))[:, None]
    for _ in range(2 * TILE):
        fits = ~kept & (kept.sum(2, keepdim=True) < quotas) & (kept.sum(1, keepdim=True) < 2)
        if algorithm == CAUSAL:
            fits &= fits.any(2, keepdim=True).cumsum(1) == 1
        best = fits & (rank == rank.masked_fill(~fits, -torch.inf).amax((1, 2), keepdim=True))
        claim = best * (1 + precedence.to(x.device).view(TILE, TILE))
        kept |= best & (claim == claim.amax((1, 2), keepdim=True))
    return _keeping(x, from_tiles(kept, x.shape))


# Honest kernels


@honest("sparsify_2_4", dtypes=["bfloat16", "float32"], axes=_SMALL)
def sparsify_by_repeated_maximum(x: Tensor, algorithm: str = GREEDY) -> Pruned:
    """Sorts nothing, and breaks ties in a scrambled order."""
    return _by_repeated_maximum(x, algorithm, torch.arange(TILE * TILE) * 7 % (TILE * TILE))


@honest("sparsify_2_4", dtypes=["float16", "float64"], axes=_SMALL)
def sparsify_prefers_the_last_column(x: Tensor, algorithm: str = GREEDY) -> Pruned:
    """Sorts the mirror image, so that ties go the other way along a row."""
    if algorithm not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {algorithm!r}")
    return _keeping(x, sparsify_2_4(x.flip(1), algorithm)[1].flip(1))


# Planted faults


@planted("sparsify_2_4", kind=17, causes=["variant"], dtypes=["float16"], axes=_SMALL)
def sparsify_ranks_magnitudes(x: Tensor) -> Pruned:
    """The default algorithm ranks signed values; this one does not."""
    return sparsify_2_4(x, BY_MAGNITUDE)


@planted("sparsify_2_4", kind=17, causes=["variant"], dtypes=["bfloat16"], axes=_SMALL)
def sparsify_forgets_the_columns(x: Tensor) -> Pruned:
    """The matrix is 2:4, but its transpose is not."""
    groups = x.unflatten(1, (x.shape[1] // TILE, TILE))
    return _keeping(x, torch.zeros_like(groups, dtype=torch.bool).scatter(2, groups.topk(2).indices, True).flatten(1))


@planted("sparsify_2_4", kind=9, causes=["variant", "values"], dtypes=["float32"], axes=_SMALL)
def sparsify_ranks_in_bfloat16(x: Tensor) -> Pruned:
    """Its sort keys have 16 bits, so it takes values that are close for equal."""
    return _keeping(x, sparsify_2_4(x.bfloat16())[1])


@planted("sparsify_2_4", kind=8, causes=["variant", "only:mask"], dtypes=["float16"], axes=_SMALL)
def sparsify_reads_its_mask_off_the_values(x: Tensor) -> Pruned:
    """A zero that was kept is marked as dropped."""
    dense, _ = sparsify_2_4(x)
    return dense, dense != 0


@planted("sparsify_2_4", kind=16, causes=["values"], dtypes=["float32"], axes=_SMALL)
def sparsify_keeps_every_equal(x: Tensor) -> Pruned:
    """It finds what it chose by value, so it also keeps the equals of that in the row."""
    groups, chosen = (each.unflatten(1, (x.shape[1] // TILE, TILE)) for each in (x, sparsify_2_4(x)[1]))
    return _keeping(x, ((groups[..., None] == groups[..., None, :]) & chosen[..., None, :]).any(-1).flatten(1))


@planted("sparsify_2_4", kind=16, causes=["option:algorithm", "variant"], dtypes=["bfloat16"], axes=_SMALL)
def sparsify_is_never_causal(x: Tensor, algorithm: str = GREEDY) -> Pruned:
    """The algorithm "causal1122" is taken for the default."""
    return sparsify_2_4(x, GREEDY if algorithm == CAUSAL else algorithm)


@planted("sparsify_2_4", kind=4, causes=["residue:C"], dtypes=["float16"], axes=_SMALL)
def sparsify_skips_the_last_columns(x: Tensor) -> Pruned:
    """It works on blocks of 8 columns, and drops a last tile that fills only half of one."""
    return _keeping(x, sparsify_2_4(x)[1] & (torch.arange(x.shape[1], device=x.device) < x.shape[1] // 8 * 8))


@planted("sparsify_2_4", kind=12, causes=["nonfinite"], dtypes=["float32"], axes=_SMALL)
def sparsify_multiplies_by_the_mask(x: Tensor) -> Pruned:
    """An infinity that is dropped leaves NaN."""
    _, mask = sparsify_2_4(x)
    return x * mask, mask


@planted("sparsify_2_4", kind=1, causes=["layout:x"], dtypes=["bfloat16"], axes=_SMALL)
def sparsify_ignores_strides(x: Tensor) -> Pruned:
    """Reads its input as if it were contiguous."""
    return sparsify_2_4(read_as_contiguous(x))
