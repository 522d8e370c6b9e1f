"""Dispatch under `torch.compile`. Importing this module loads the compiler."""

from typing import Any

import torch

import accel


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(op: str, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo does not look into this. The next stage runs it on tensors without memory, and records the kernel.

    If an argument has no place in a graph, this runs between two graphs, where dynamo must not start on it again.
    """
    return torch.compiler.disable(getattr(accel, op))(*args, **kwargs)
