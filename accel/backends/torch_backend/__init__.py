"""Kernels made of torch's operators, for any device.

Each uses torch's own kernel where that is right, and widens or writes the formula out where it is not.
docs/pytorch.md lists those places.
"""

import importlib


def load() -> None:
    for family in ("activations", "attention", "varlen", "multi_head", "losses", "optimizers"):
        importlib.import_module(f"{__name__}.{family}")
