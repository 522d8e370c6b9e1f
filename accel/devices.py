"""Devices of any kind, through torch's device modules."""

from typing import Any

import torch

from refimpl.errors import InvalidInput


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


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
