"""From Hopper on, a short kernel can be launched while the one before it runs, and wait in place for its results."""

# mypy: disable-error-code="untyped-decorator"
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from accel.backends.triton.arithmetic import COMPILED
from accel.backends.triton.launching import capability


@triton.jit
def let_next_start() -> None:
    """For the top of the first kernel."""
    if COMPILED and cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous() -> None:
    """For the top of the second, before it touches memory."""
    if COMPILED and cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()


def starting_early(like: Tensor) -> dict[str, Any]:
    """Settings for the second kernel's launch."""
    return {"launch_pdl": True} if capability(like) >= 9 else {}
