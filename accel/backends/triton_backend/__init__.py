"""Our own Triton kernels. With TRITON_INTERPRET=1 they also run, slowly, on CPU tensors."""

import importlib
import os
from typing import Any

from accel.caches import ensure_triton_cache
from accel.devices import present_devices
from accel.errors import BackendUnavailable

_FAMILIES = (
    "activations", "losses", "softmaxes", "optimizers", "transform", "attention", "varlen", "multi_head", "quantized"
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


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")
