"""Sending a model's calls to dispatch."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from accel.core.errors import UnsupportedCall
from accel.dispatch.registry import kernels_of
from accel.dispatch.routes import dispatch
from accel.models.intercepting import Passed, Tally, active_tallies, intercepting
from accel.models.selection import parse_ops
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator


class Patch(Tally):
    """`calls` were seen, and `routed` of them went to dispatch."""

    @property
    def routed(self) -> int:
        return self.calls - self.passed.total()

    def __str__(self) -> str:
        total = f"Routed {self.routed:,} of the {self.calls:,} supported calls seen."
        return "\n".join([*self._lines("routed", "left to torch"), total])


@contextlib.contextmanager
def patch(*, ops: str | Iterable[str] | None = None, backend: str | None = None) -> Iterator[Patch]:
    """Within the block, this thread's calls of torch's functions go to the best kernel, or to `backend`'s.

    A call that no such kernel takes is left to torch, and counted with the reason. `ops` is "all", or a list of
    the operators to route.
    """
    if not all(isinstance(each, Patch) for each in active_tallies()):
        raise InvalidInput(
            "an audit cannot see what a patch inside it does. Write `with accel.patch(), accel.audit()`."
        )
    selection = parse_ops(ops, takes_aten=False)
    if backend is not None:
        kernels_of(backend)

    def route(function: Callable[..., Any], operator: Operator, arguments: dict[str, Any], in_place: bool) -> Any:
        first = arguments[operator.spec.first]
        try:
            if in_place:  # the kernel may save its input for the backward
                return first.copy_(dispatch(operator, arguments | {operator.spec.first: first.clone()}, backend))
            return dispatch(operator, arguments, backend)
        except UnsupportedCall as error:
            raise Passed("; ".join(error.reasons) or str(error)) from None

    with intercepting(route, report := Patch(), selection, {}):
        yield report
