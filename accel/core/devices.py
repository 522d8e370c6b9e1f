"""Devices of any kind, through torch's device modules."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from refimpl.core.errors import InvalidInput

Upload = Callable[[tuple[int, ...], torch.device], Tensor]

# Up to so many elements a kernel is over in microseconds, and torch launches its own sooner than we can ours.
FEW_ELEMENTS = 1 << 20

_MOST_KEPT = 64


def _parse(name: Any) -> torch.device:
    try:
        return torch.device(name.strip().lower() if isinstance(name, str) else name)
    except (RuntimeError, TypeError):
        present = ", ".join(present_devices())
        raise InvalidInput(
            f"unknown device {name!r}. Any that torch.device takes will do; here there is {present}."
        ) from None


def device_type(name: Any) -> str:
    return _parse(name).type


def present_devices() -> list[str]:
    """This machine's accelerator, if it has one, and then its CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return [accelerator.type, "cpu"] if accelerator else ["cpu"]


def usable_device(name: Any) -> torch.device:
    """A device that this machine has."""
    device = _parse(name)
    try:
        module = torch.get_device_module(device)
        count = module.device_count() if module.is_available() else 0
    except (RuntimeError, AttributeError):
        count = 0
    if device.type != "cpu" and (device.index or 0) >= count:
        has = f"{count} of that kind" if count else " and ".join(present_devices())
        raise InvalidInput(f"device {str(name)!r} is not available; this machine has {has}.")
    return device


def absent_dtypes(name: Any) -> frozenset[str]:
    """Apple's GPUs have no double precision."""
    return frozenset(["float64", "complex128"] if device_type(name) == "mps" else [])


def memory_of(name: Any) -> int:
    """An accelerator's own memory in bytes, or 0 if it has none or does not say. This opens no context on it."""
    device = _parse(name)
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return int(getattr(properties(device), "total_memory", 0)) if properties else 0


def make_current(device: torch.device) -> None:
    """A type of which there is only ever one, such as `mps`, has no way to choose."""
    if device.index is not None and device.type != "cpu":
        module = torch.get_device_module(device)
        if hasattr(module, "set_device"):
            module.set_device(device)


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def kept_on_device(upload: Upload) -> Upload:
    """Remember the tensors that a function makes of some numbers. Nothing may change them.

    Each stream has its own, so its order covers their writing, reading and freeing.
    """

    @functools.lru_cache(maxsize=_MOST_KEPT)
    def kept(numbers: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
        with torch.inference_mode(False):  # or autograd could never save it
            return upload(numbers, device)

    def find(numbers: tuple[int, ...], device: torch.device) -> Tensor:
        if device.type in ("cpu", "meta") or private_torch.dispatch_modes() or _is_capturing(device):
            return upload(numbers, device)
        return kept(numbers, device, torch.accelerator.current_stream(device).stream_id)

    return find


def _is_capturing(device: torch.device) -> bool:
    """A graph outlives whatever is remembered."""
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


@contextlib.contextmanager
def outside_callers_modes(*kinds: str) -> Iterator[None]:
    """A block with no inference mode, and no autocast on the CPU, the accelerator or these device types."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for kind in ("cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu"), *kinds):
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
