"""torch's process-wide settings that change what a kernel computes, which a worker takes over from its caller."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from accel.core import private_torch


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _attribute(path: str) -> _Setting:
    *parents, name = path.split(".")

    def holder() -> Any:
        return functools.reduce(getattr, parents, torch)

    return _Setting(lambda: getattr(holder(), name), lambda value: setattr(holder(), name, value))


def _reduction(dtype: str) -> _Setting:
    """Whether cuBLAS may add up in 16 bits, and whether it may split a sum. One assignment sets both."""
    name = f"backends.cuda.matmul.allow_{dtype}_reduced_precision_reduction"
    return _Setting(lambda: (_attribute(name).get(), _attribute(f"{name}_split_k").get()), _attribute(name).set)


def _compiler(name: str) -> _Setting:
    """What was changed in its configuration. Importing a compiler takes seconds, so only then does a worker do it."""

    def get() -> dict[str, Any]:
        return private_torch.changed_options(sys.modules[name]) if name in sys.modules else {}

    return _Setting(get, lambda changed: changed and importlib.import_module(name).load_config(changed))


def _flushes_subnormals() -> bool:
    return not torch.tensor(2.0**-126, dtype=torch.float32, device="cpu").mul(0.5).view(torch.int32).item()


_PRECISIONS = (
    *("", "cuda.matmul.", "cudnn.", "cudnn.conv.", "cudnn.rnn."),
    *("mkldnn.", "mkldnn.matmul.", "mkldnn.conv.", "mkldnn.rnn."),
)
_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "mkldnn.enabled"),
    *("mkldnn.deterministic", "cuda.matmul.allow_fp16_accumulation", "opt_einsum.enabled"),
)
_CUDA = torch.backends.cuda

# In the order in which they are set: TF32's older switches overwrite the newer.
_SETTINGS = {
    "float32_matmul_precision": _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{flag: _attribute(f"backends.{flag}") for flag in (*_FLAGS, *(f"{each}fp32_precision" for each in _PRECISIONS))},
    **{f"{dtype}_reduction": _reduction(dtype) for dtype in ("fp16", "bf16")},
    **{
        f"{kind}_sdp": _Setting(getattr(_CUDA, f"{kind}_sdp_enabled"), getattr(_CUDA, f"enable_{kind}_sdp"))
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    "sdp_order": _Setting(private_torch.get_attention_order, private_torch.set_attention_order),
    "math_sdp_reduction": _Setting(
        _CUDA.fp16_bf16_reduction_math_sdp_allowed, _CUDA.allow_fp16_bf16_reduction_math_sdp
    ),
    "mha_fastpath": _Setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    "deterministic": _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "fill_uninitialized_memory": _attribute("utils.deterministic.fill_uninitialized_memory"),
    "default_dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default_device": _Setting(lambda: torch.get_default_device().type, torch.set_default_device),
    "flush_denormal": _Setting(_flushes_subnormals, torch.set_flush_denormal),
    "num_threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    **{name: _compiler(module) for name, module in private_torch.COMPILER_CONFIGS.items()},
}


def read_settings(*, for_this_machine: bool = True) -> dict[str, Any]:
    """Those that this torch has. It refuses to read an older TF32 switch once a newer one has been set."""
    found = {}
    for name, setting in _SETTINGS.items():
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = setting.get()
    return {name: value for name, value in found.items() if for_this_machine or name != "num_threads"}


def apply_settings(wanted: Mapping[str, Any]) -> list[str]:
    """Returns the names of those that had another value."""
    changed = []
    for name, value in wanted.items():
        try:
            is_set = _SETTINGS[name].get() == value
        except RuntimeError:
            is_set = False
        if not is_set:
            _SETTINGS[name].set(value)
            changed.append(name)
    return changed


def replaced_operators() -> frozenset[str]:
    """torch's own operators for which Python code has registered a kernel, on any device that computes."""
    keys = (each.split("/") for each in private_torch.python_kernels)
    return frozenset(name.partition(".")[0] for space, name, key, *_ in keys if space == "aten" and key != "Meta")
