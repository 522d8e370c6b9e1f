"""The references' numba twins: `refimpl.jit.<op>` has the signature and the meaning of `refimpl.<op>`.

The references hand large inputs to them. They are compiled on first use, and the compiled code is cached.
"""

from typing import Any

from refimpl.core.operators import all_operators, find_operator
from refimpl.defining.references import public_twin

_FORWARD = [name for each in all_operators() for name in (each.name, *each.spec.aliases)]
__all__ = _FORWARD + [f"{name}_backward" for name in _FORWARD if find_operator(name).spec.differentiable]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'refimpl.jit' has no attribute {name!r}")
    return globals().setdefault(name, public_twin(find_operator(name)))


def __dir__() -> list[str]:
    return list(__all__)
