"""Operators that users define: a spec and a numpy function, from which the cases and the bounds are derived."""

from refimpl.defining import conditions, elementwise, movements, products, reductions  # noqa: F401  (they add rules)
from refimpl.defining.api import define

__all__ = ["define"]
