"""What any candidate would wait for on an accelerator. A worker does it while it is still spare."""

import contextlib
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accel.grading.watching import Stopwatch, Watched
from accel.reference.folding import Folding
from accel.runtime.memory import FreshMemory, Guarded
from refimpl.core.layouts import View

_FOLDING = Folding(pool=101, rows=2, repeats=32, shapes={"x": (64, 256)}, batched=("x",))


def warm(stopwatch: Stopwatch, device: torch.device) -> None:
    """Make a small call as a case is made. torch loads each of its kernels and libraries at the first use."""

    def layers(x: Tensor) -> Tensor:
        image, weight = x.view(-1, 16, 4, 4), torch.empty(256, 256, device=device).uniform_()
        return F.linear(x, weight, weight[0]) + F.conv2d(image, weight[0].view(16, 16, 1, 1)).view_as(x)

    values = np.ones(_FOLDING.pool, np.float32)
    operand = Guarded(values, View((1,), 0), device, offset=True)
    operand.load(values, math.nan, is_lazy=False)
    x = _FOLDING.operand("x", operand.given, is_short=False)
    with FreshMemory().active():
        _FOLDING.result("x", Watched(layers, stopwatch, device, keeps_inputs=True)(x), is_short=False).cpu()
    operand.damage("x", may_change=False)
    with contextlib.suppress(Exception):  # if Triton is absent or broken, a candidate that needs it will say so
        _launch_with_triton()


def _launch_with_triton() -> None:
    """Its first launch in a process hashes its whole compiler, to find the cache."""
    import triton

    def nothing(count: int) -> None:
        pass

    triton.jit(nothing)[(1,)](0)
