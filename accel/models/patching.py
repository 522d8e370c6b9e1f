"""Sending a model's calls to dispatch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.compiler import is_compiling

from accel.core import private_torch
from accel.core.errors import UnsupportedCall
from accel.dispatch.registry import kernels_of
from accel.dispatch.routes import dispatch, dispatcher
from accel.models.intercepting import FUNCTIONS, OPENED, Intercepting, Passed, Tally, active_tallies, checked_arguments
from accel.models.rebinding import Watch, stay_on_the_stack
from accel.models.selection import Selection, parse_ops
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, built_in


class Patch(Tally):
    """`calls` were seen, and `routed` of them went to dispatch."""

    @property
    def routed(self) -> int:
        return self.calls - self.passed.total()

    def __str__(self) -> str:
        total = f"Routed {self.routed:,} of the {self.calls:,} supported calls seen."
        return "\n".join([*self._lines("routed", "left to torch"), total])


class _Routing(Intercepting):
    def __init__(self, tally: Patch, selection: Selection, backend: str | None) -> None:
        super().__init__(self._route, tally, selection, {})
        self.backend, self.watch = backend, Watch(self, self.call, selection.takes_whole)

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            return function(*args, **kwargs or {})
        is_supported = function in FUNCTIONS and self.selection.takes_whole(FUNCTIONS[function][0])
        self.watch.note(is_supported)
        if is_supported or function in OPENED:
            return super().__torch_function__(function, kinds, args, kwargs)
        return function(*args, **kwargs) if kwargs else function(*args)

    def shortcut(self, op: str, args: Any, kwargs: Any) -> Any:
        """A form of call that has been checked once goes straight to its kernel."""
        function, keywords = _dispatcher(op)
        if function is None or not kwargs.keys() <= keywords or private_torch.dispatch_modes():
            return NotImplemented
        try:
            return function(*args, backend=self.backend, **kwargs)
        except UnsupportedCall as error:
            raise _passed(error) from None

    def _route(
        self, function: Callable[..., Any], operator: Operator, arguments: dict[str, Any], in_place: bool
    ) -> Any:
        first = arguments[operator.spec.first]
        try:
            if in_place:  # the kernel may save its input for the backward
                return first.copy_(dispatch(operator, arguments | {operator.spec.first: first.clone()}, self.backend))
            return dispatch(operator, arguments, self.backend)
        except UnsupportedCall as error:
            raise _passed(error) from None


def _passed(error: UnsupportedCall) -> Passed:
    return Passed("; ".join(error.reasons) or str(error))


@functools.cache
def _dispatcher(op: str) -> tuple[Callable[..., Any] | None, frozenset[str]]:
    """For an operator whose arguments need no change, a function that takes the calls that a patch may route."""
    operator = built_in(op)

    def check(arguments: dict[str, Any]) -> None:
        checked_arguments(operator, (), arguments)

    function = None if operator.spec.casts or operator.spec.in_place else dispatcher(op, rewrite=check)
    return function, frozenset({*operator.required, *operator.kernel_options})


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

    stay_on_the_stack()
    with (mode := _Routing(report := Patch(), selection, backend)):
        try:
            yield report
        finally:
            mode.watch.end()
