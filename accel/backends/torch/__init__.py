"""Kernels made of torch's operators, for any device.

Each uses torch's own kernel where that is right, and widens or writes the formula out where it is not.
docs/pytorch.md lists those places.
"""

from accel.core.discovery import modules_of


def load() -> None:
    modules_of(__name__)
