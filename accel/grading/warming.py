"""What any candidate would wait for on an accelerator. A worker does it while it is still spare."""

import contextlib

import torch
import torch.nn.functional as F

from accel.grading.watching import Stopwatch, Watched


def warm(stopwatch: Stopwatch, device: torch.device) -> None:
    """Load the libraries of products and convolutions, and what torch imports at the first dispatch mode."""
    x = torch.empty(8, 8, device=device).uniform_()
    image = x.view(2, 2, 4, 4)
    Watched(lambda: (F.linear(x, x, x[0]), F.conv2d(image, image)), stopwatch, device, keeps_inputs=False)()
    with contextlib.suppress(Exception):  # if Triton is absent or broken, a candidate that needs it will say so
        _launch_with_triton()


def _launch_with_triton() -> None:
    """Its first launch in a process hashes its whole compiler, to find the cache."""
    import triton

    def nothing(count: int) -> None:
        pass

    triton.jit(nothing)[(1,)](0)
