"""Patterns in an example's values that a kernel may rely on, so that generated values keep them."""

from collections.abc import Callable

import torch
from torch import Tensor

_FEWEST = 3  # along a dimension, for a pattern to be no accident


def _symmetric(x: Tensor) -> Tensor:
    return torch.where(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).tril(), x, x.mT)


def _halves(x: Tensor) -> Tensor:
    half = (x.shape[-1] + 1) // 2
    return torch.cat([x[..., :half], x[..., : x.shape[-1] - half]], -1)


def _probabilities(x: Tensor) -> Tensor:
    sizes = x.abs() + (x == 0).all(-1, keepdim=True)
    return sizes / sizes.sum(-1, keepdim=True)


STRUCTURES: dict[str, Callable[[Tensor], Tensor]] = {
    "lower triangular": torch.tril,
    "upper triangular": torch.triu,
    "symmetric": _symmetric,
    "equal halves": _halves,  # as in the tables of a rotary embedding
    "probabilities": _probabilities,
}


def structure_of(x: Tensor) -> str | None:
    """The first pattern that imposing leaves as it is."""
    if not x.is_floating_point() or not x.ndim or x.shape[-1] < _FEWEST or not x.numel() or x.min() == x.max():
        return None
    is_matrix = x.ndim > 1 and x.shape[-2] >= _FEWEST
    corner = x[(0,) * (x.ndim - 2)][:256, :256] if is_matrix else x  # it rules most patterns out at little cost
    for name in ("lower triangular", "upper triangular", "symmetric") if is_matrix else ():
        fits = name != "symmetric" or x.shape[-1] == x.shape[-2]
        if fits and all(torch.equal(STRUCTURES[name](each), each) for each in (corner, x)):
            return name
    row = x[(0,) * (x.ndim - 1)]
    if x.shape[-1] % 2 == 0 and all(torch.equal(_halves(each), each) for each in (row, x)):
        return "equal halves"
    tolerance = max(torch.finfo(x.dtype).eps, 1e-5)
    is_normalised = all(((each.sum(-1, dtype=torch.float32) - 1).abs() <= tolerance).all() for each in (row, x))
    return "probabilities" if is_normalised and x.min() >= 0 else None
