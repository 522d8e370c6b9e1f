"""Telling when one of torch's fused CPU kernels would add too many terms in one chain.

Equal terms all round the same way, so such a sum drifts out of its bound. `Tensor.sum`, which autograd uses too, adds
in blocks and does not.
"""

import torch
from torch import Tensor

from refimpl.bounds.model import LONGEST_SUM

_LANES = 8  # along the last dimension, each lane of a vector has a chain of its own


def may_drift(x: Tensor, terms: int, *, in_lanes: bool = False) -> bool:
    """Never while compiling, where the test would tie the graph to a range of lengths."""
    return x.is_cpu and not torch.compiler.is_compiling() and terms > LONGEST_SUM * (_LANES if in_lanes else 1)


def may_drift_along(x: Tensor, dim: int) -> bool:
    return x.ndim > 0 and may_drift(x, x.shape[dim], in_lanes=dim in (-1, x.ndim - 1))
