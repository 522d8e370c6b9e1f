"""Our own Triton kernels. With TRITON_INTERPRET=1 they also run, slowly, on CPU tensors.

A *planner* turns the form of a call into a `Launch` once (`launching.py`), which takes some hundreds of microseconds. A
*staged* kernel (`dispatch/conventions.py`) lets dispatch keep that plan with its route. The activations and losses are
formulas for one strided kernel (`elementwise.py`). Attention is in `flash/`, where `plans.py` chooses between the
portable and the Hopper kernels. `heuristics.py` says where torch is faster, and `compat.py` holds every difference
between Triton's releases.

No kernel waits for the device, so values are not checked: a probability outside [0, 1] gives a loss of NaN. Nor does
any need the GPU to itself. Under `torch.compile` they are private operators in `torch.ops.accel`. Eager calls bypass
torch's dispatcher, and after the first also Triton's launch hooks.
"""

import importlib
import os
from typing import Any

import torch

from accel.core.caches import ensure_triton_cache
from accel.core.devices import present_devices
from accel.core.errors import BackendUnavailable

_FAMILIES = (
    "activations", "losses", "softmaxes", "optimizers", "transform", "attention", "varlen", "multi_head", "quantized",
    "norms", "gated", "rotary", "cross_entropies", "linear_cross_entropy", "quantizers",
)  # fmt: skip


def load() -> None:
    if not _is_interpreted() and present_devices()[0] not in ("cuda", "xpu"):
        raise BackendUnavailable("there is no GPU. Set TRITON_INTERPRET=1 to run its kernels in Triton's interpreter.")
    ensure_triton_cache()
    for family in _FAMILIES:
        importlib.import_module(f"{__name__}.{family}")


def declaration() -> dict[str, Any]:
    """What every kernel here is registered with."""
    if _is_interpreted():  # too slow to be chosen unasked, and its bfloat16 arithmetic is wrong
        return {"backend": "triton", "devices": ["cpu"], "dtypes": ["float32", "float16"]}
    return {
        "backend": "triton",
        "devices": ["cuda", "xpu"],
        "dtypes": ["float32", "float16", "bfloat16"],
        "priority": 10,
    }


def paths_in_use() -> list[str]:
    """For `accel list`: which launcher and which attention kernels serve the current device, and why."""
    if _is_interpreted():
        return ["Triton's interpreter and the portable attention kernels: TRITON_INTERPRET is set"]
    if not torch.cuda.is_available():
        return ["Triton's own launcher and the portable attention kernels: the GPU is not a CUDA device"]
    from accel.backends.triton import compat

    device = torch.cuda.current_device()
    if torch.version.cuda and torch.cuda.get_device_capability(device)[0] == 9:
        attention = compat.describe(compat.HOPPER, device)
    else:
        attention = f"{compat.HOPPER.fallback}: {torch.cuda.get_device_name(device)} is not a Hopper GPU"
    return [compat.describe(compat.LAUNCHER, device), attention]


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")
