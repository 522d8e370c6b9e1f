"""The error for bad input, and the wording that its messages share."""

import difflib
from collections.abc import Iterable


class InvalidInput(ValueError):
    """An argument, a setting or a file is not acceptable. The message says which, and what would be."""

    @property
    def reason(self) -> str:
        """The message without the operator's name, for a place that names it anyway."""
        return str(self).rstrip(".")


class InvalidCall(InvalidInput):
    """A call that no kernel of the operator should accept."""

    def __init__(self, op: str, problem: object) -> None:
        super().__init__(op, str(problem))

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)

    @property
    def reason(self) -> str:
        return str(self.args[1]).rstrip(".")


def unknown(kind: str, name: object, accepted: Iterable[object], where: str = "") -> InvalidInput:
    """The error for a name that is not on a closed list."""
    names = [str(each) for each in accepted]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    place = f" {where}" if where else ""
    return InvalidInput(f"unknown {kind} {name!r}{place}.{hint} Accepted: {', '.join(names) or 'none'}.")


def listing(items: Iterable[object], last: str = "and") -> str:
    """Items as running text.

    >>> listing(["query", "key", "value"])
    'query, key and value'
    """
    words = [str(item) for item in items]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)
