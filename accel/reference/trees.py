"""Tensors inside nested tuples, lists and dicts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

Leaf = TypeVar("Leaf")


def leaves(tree: Any, kind: type[Leaf]) -> Iterator[Leaf]:
    """Its members of that kind, in order.

    >>> list(leaves([1, ("a", {"b": 2})], int))
    [1, 2]
    """
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, list | tuple | Mapping):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(part, kind)


def map_leaves(tree: Any, kind: type[Leaf], change: Callable[[Leaf], Any]) -> Any:
    """The same tree, with `change(member)` in the place of each member of that kind."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(part, kind, change) for key, part in tree.items()}
    if type(tree) in (list, tuple) or hasattr(tree, "_make"):
        return getattr(tree, "_make", type(tree))(map_leaves(part, kind, change) for part in tree)
    return tree
