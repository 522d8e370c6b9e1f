"""Sending a model's calls to dispatch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.compiler import is_compiling, is_dynamo_compiling

from accel.core.errors import UnsupportedCall
from accel.core.private_torch import dispatch_modes, is_tracing
from accel.dispatch.registry import kernels_of
from accel.dispatch.routes import dispatch, dispatcher
from accel.models.intercepting import (
    FUNCTIONS,
    OPENED,
    Intercepting,
    Passed,
    Tally,
    active_tallies,
    checked_arguments,
    is_inside_kernel,
)
from accel.models.rebinding import Watch, stay_on_the_stack
from accel.models.repeats import Block
from accel.models.selection import Selection, parse_ops
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, built_in

_OPS = {op for op, _ in FUNCTIONS.values()}


class Patch(Tally):
    """What `patch` did. `str()` says why each other call was left to torch.

    Attributes:
        calls: How many supported calls were seen.
        routed: How many of them went to dispatch.
    """

    @property
    def routed(self) -> int:
        return self.calls - self.passed.total()

    def __str__(self) -> str:
        total = f"Routed {self.routed:,} of the {self.calls:,} supported calls seen."
        return "\n".join([*self._lines("routed", "left to torch"), total])


class _Routing(Intercepting):
    def __init__(self, tally: Patch, selection: Selection, backend: str | None, block: Block | None) -> None:
        super().__init__(self._route, tally, selection, {})
        ops = frozenset(filter(selection.takes_whole, _OPS))
        self.backend, self.watch, self._supported = backend, Watch(self, self.call, ops, block), _shortcuts(ops)

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            return function(*args, **kwargs or {})
        is_supported, is_opened = function in self._supported, function in OPENED
        if not self.watch.is_over:
            self.watch.note(is_supported, is_opened)
        if is_supported:
            return self.call(function, args, kwargs or {})
        if is_opened:
            return super().__torch_function__(function, kinds, args, kwargs)
        return function(*args, **kwargs) if kwargs else function(*args)

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A form of call that has been checked once goes straight to its kernel."""
        if not (known := self._supported.get(function)) or dispatch_modes() or is_tracing() or is_inside_kernel():
            return super().call(function, args, kwargs)
        op, send, keywords = known
        if kwargs and not keywords.issuperset(kwargs):
            return super().call(function, args, kwargs)
        try:
            result = send(*args, backend=self.backend, **kwargs) if kwargs or self.backend else send(*args)
        except (Passed, InvalidInput, UnsupportedCall):  # the longer way counts it, with the reason
            return super().call(function, args, kwargs)
        self.tally.seen[op] += 1
        return result

    def _route(
        self, function: Callable[..., Any], operator: Operator, arguments: dict[str, Any], in_place: bool
    ) -> Any:
        first = arguments[operator.spec.first]
        try:
            if in_place:  # the kernel may save its input for the backward
                return first.copy_(dispatch(operator, arguments | {operator.spec.first: first.clone()}, self.backend))
            return dispatch(operator, arguments, self.backend)
        except UnsupportedCall as error:
            raise Passed("; ".join(error.reasons) or str(error)) from None


class _Shortcut(NamedTuple):
    op: str
    dispatch: Callable[..., Any]  # refuses the calls that a patch may not route
    keywords: frozenset[str]


@functools.cache
def _shortcuts(ops: frozenset[str]) -> dict[Any, _Shortcut | None]:
    return {function: _shortcut(op) for function, (op, _) in FUNCTIONS.items() if op in ops}


@functools.cache
def _shortcut(op: str) -> _Shortcut | None:
    """None if torch's arguments need changing before dispatch can take them."""
    operator = built_in(op)

    def check(arguments: dict[str, Any]) -> None:
        checked_arguments(operator, (), arguments)

    if operator.spec.casts or operator.spec.in_place:
        return None
    return _Shortcut(op, dispatcher(op, rewrite=check), frozenset({*operator.required, *operator.kernel_options}))


@contextlib.contextmanager
def patch(*, ops: str | Iterable[str] | None = None, backend: str | None = None) -> Iterator[Patch]:
    """A block in which this thread's calls of torch's functions go to our kernels. See docs/optimizing.md#patch.

    A call that no kernel takes is left to torch, and counted with the reason.

    Looking at every torch call costs microseconds each. So after 200 calls in a row without gradients, as in decoding,
    the patch rebinds the names of torch's supported functions until the block ends. If the next 1,000 calls all come by
    those names, it stops looking at the others. With no `backend`, it does the same from the third run of a block of
    200 calls on one model, if all of the second came by name. A function that was saved beforehand, and is first
    called after that, goes to torch.

    Args:
        ops: `"all"`, or a list of the operators to route. By default, those that `audit` meets by default.
        backend: The backend to route them to. By default each call gets the best kernel.
    """
    if not all(isinstance(each, Patch) for each in active_tallies()):
        raise InvalidInput(
            "an audit cannot see what a patch inside it does. Write `with accel.patch(), accel.audit()`."
        )
    selection = parse_ops(ops, takes_aten=False)
    if backend is not None:
        kernels_of(backend)

    if is_dynamo_compiling():  # the calls that it traces are never routed
        yield Patch()
        return
    stay_on_the_stack()
    # Whoever names a backend wants every call to reach it. The frame between is the context manager's `__enter__`.
    mode = _Routing(report := Patch(), selection, backend, None if backend else Block(sys._getframe(2), selection))
    mode.watch.begin()
    with mode:
        try:
            yield report
            mode.watch.count_run()
        finally:
            mode.watch.end()
