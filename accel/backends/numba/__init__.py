"""Compiled loops over CPU tensors."""

import importlib


def load() -> None:
    importlib.import_module(f"{__name__}.optimizers")
