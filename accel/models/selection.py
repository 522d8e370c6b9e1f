"""Which calls an audit or a patch meets."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.operators import (
    FIRST_RELEASE,
    all_operators,
    built_in,
    defined_operators,
    find_operator,
    is_hidden,
    is_known,
)


@dataclass(frozen=True)
class Selection:
    # None for all. Programs count the calls that a report has seen, so later operators are met only when asked for.
    names: frozenset[str] | None = FIRST_RELEASE
    takes_aten: bool = False

    def __contains__(self, name: str) -> bool:
        return self.names is None or name in self.names

    def takes_whole(self, op: str) -> bool:
        """Whether a call of torch's function for a built-in operator is met as that operator."""
        if op in FIRST_RELEASE or op not in self:
            return op in self
        operator = built_in(op)
        return not (is_hidden(operator) or (self.names is None and self.takes_aten and operator.spec.audited_in_parts))


def parse_ops(ops: str | Iterable[str] | None, *, takes_aten: bool) -> Selection:
    if ops is None:
        return Selection()
    listed = list(ops) if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]
    if not listed or not all(isinstance(each, str) for each in listed):
        raise InvalidInput(f'ops={ops!r}; it must be "all", or a list of operators\' names.')
    return Selection(None if "all" in listed else frozenset(_name(each, takes_aten) for each in listed), takes_aten)


def _name(given: str, takes_aten: bool) -> str:
    """An aten operator is named without its overload and underscores, so `add` is also `add_.Scalar`."""
    if is_known(given):
        return find_operator(given).spec.name
    bare = given.removeprefix("aten::").removeprefix("aten.").partition(".")[0]
    spellings = (bare, f"_{bare}", f"_{bare}_", f"{bare}_") if takes_aten and bare.isidentifier() else ()
    if any(hasattr(getattr(torch.ops.aten, each, None), "overloads") for each in spellings):
        return bare.strip("_")
    error = unknown("operator", given, [each.name for each in (*all_operators(), *defined_operators())])
    raise InvalidInput(f"{error} An aten operator's name will do too." if takes_aten else str(error))
