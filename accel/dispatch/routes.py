"""Sending a call to its kernel. The checks and the choice are made once for each form of call, and kept as a route."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled
from torch.compiler import is_dynamo_compiling

from accel.core.placement import with_torch_dtypes
from accel.core.tensor_lists import examined
from accel.core.traced import DENSE, as_first_seen, has_no_memory, is_lazy, materialized
from accel.dispatch.autocast import autocast, castable_dtypes, is_cast_already, without_autocast
from accel.dispatch.cache import CACHE, Measured, Route, form, recognizer
from accel.dispatch.conventions import first_stage
from accel.dispatch.registry import BUILT_IN, Kernel
from accel.dispatch.select import choose, guard_limits, tensors_of
from refimpl.core.arrays import map_slots, slots
from refimpl.core.calls import Call, inspect_call
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.operators import Operator, built_in

Rewrite = Callable[[dict[str, Any]], dict[str, Any] | None]
Nested = Callable[[dict[str, Any], str | None], Any]

_FORMLESS = (TypeError, RuntimeError)  # unhashable, or without strides: the full check says which


def dispatcher(op: str, nested: Nested | None = None, rewrite: Rewrite | None = None) -> Callable[..., Any]:
    """The public function for an operator.

    `nested` makes a call whose first operand is a nested tensor. `rewrite` gives other arguments in the place of some
    that no kernel takes, or else None.
    """
    operator = built_in(op)
    accepted = {*operator.required, *operator.kernel_options}
    takes_lists, routes, shortcuts = _takes_lists(operator), CACHE.routes, CACHE.shortcuts

    def call(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from accel.dispatch.compile import call_in_graph

            return call_in_graph(op, *args, backend=backend, **kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        key = hint = route = None
        try:
            if args and type(args[0]) in DENSE:
                second = args[1].numel() if len(args) > 1 and type(args[1]) in DENSE else 0
                hint = (call, backend, args[0].numel(), second, len(args), *kwargs)
                for recognizes, known in shortcuts.get(hint, ()):
                    if recognizes(values):
                        route = known
                        break
            elif takes_lists:
                values = tuple([examined(x) if isinstance(x, list | tuple) else x for x in values])
            if route is None and not (nested and args and getattr(args[0], "is_nested", False)):
                route = routes.get(key := form(values, [call, backend, *kwargs]))
                if route and hint and (shortcut := recognizer(values)):
                    CACHE.add_shortcut(hint, shortcut, route)
        except _FORMLESS:
            key = None
        if route is not None:
            if not (route.autocast and is_autocast_enabled(route.autocast)):
                return route.send(*values)
            if is_cast_already(operator, route.floats, route.autocast):
                return without_autocast(route.autocast, route.send, *values)
        for name in kwargs.keys() - accepted:
            raise unknown("option", name, [*operator.kernel_options, "backend"], f"for {op}")
        arguments = operator.bind(values[: len(args)], dict(zip(kwargs, values[len(args) :])))
        if rewrite and (rewritten := rewrite(arguments)):
            return call(**{name: rewritten[name] for name in accepted}, backend=backend)
        if nested and getattr(arguments[operator.spec.first], "is_nested", False):
            return nested(arguments, backend)
        return _decide(operator, arguments, backend, [*list(arguments)[: len(args)], *kwargs], key)

    parameters = [operator.signature.parameters[name] for name in (*operator.required, *operator.kernel_options)]
    parameters.append(inspect.Parameter("backend", inspect.Parameter.KEYWORD_ONLY, default=None))
    call.__signature__ = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])  # type: ignore[attr-defined]
    call.__name__ = call.__qualname__ = op
    call.__module__ = "accel.functions"
    call.__doc__ = (
        f"{operator.spec.summary}\n\nSee `refimpl.{op}`. `backend` names the kernel; by default the best is chosen."
    )
    return call


def _takes_lists(operator: Operator) -> bool:
    return any(each.count for each in operator.spec.operands.values())


def dispatch(operator: Operator, arguments: Mapping[str, Any], backend: str | None) -> Any:
    """Make a call whose every argument is given by name."""
    try:
        route = CACHE.routes.get(key := form(arguments.values(), [operator, backend, *arguments]))
    except _FORMLESS:
        return _decide(operator, arguments, backend, list(arguments), None)
    if route is not None:
        if not (route.autocast and is_autocast_enabled(route.autocast)):
            return route.send(*arguments.values())
        if is_cast_already(operator, route.floats, route.autocast):
            return without_autocast(route.autocast, route.send, *arguments.values())
    return _decide(operator, arguments, backend, list(arguments), key)


def _decide(operator: Operator, arguments: Mapping[str, Any], backend: str | None, given: list[str], key: Any) -> Any:
    """Make a call that no route serves, and leave one under `key` if it would serve the next."""
    if lists := {name: list(x) for name, x in arguments.items() if name in operator.operands and isinstance(x, tuple)}:
        return dispatch(operator, {**arguments, **lists}, backend)
    # A scheduler changes the learning rate at every step, which should not have every tensor checked again.
    alike = key and tuple(part for part in key if type(part) is not float)
    measured = CACHE.measured.get(alike)
    device = measured.device if measured else common_device(operator, arguments)
    if device and torch.amp.is_autocast_available(device.type) and is_autocast_enabled(device.type):
        if is_cast_already(operator, castable_dtypes(operator, arguments), device.type):
            return without_autocast(device.type, _decide, operator, arguments, backend, given, key)
        return without_autocast(device.type, dispatch, operator, autocast(operator, arguments, device.type), backend)
    if measured is None and any(isinstance(x, Tensor) and is_lazy(x) for _, x in slots(arguments)):
        return _on_copies(operator, arguments, backend)
    if device and key is None and any(has_no_memory(x) for _, x in slots(arguments)):
        return _traced(operator, arguments, device, backend)
    call = inspect_call(operator, arguments, measured=(measured.dtypes, measured.readings) if measured else None)
    if device is None:
        return None  # empty lists
    kernel = choose(call, device, backend)
    caster = device.type if torch.amp.is_autocast_available(device.type) else None
    route = Route(kernel, _sender(kernel, call, given, bool(key)), caster, castable_dtypes(operator, arguments))
    if key:
        CACHE.remember(key, route, alike, Measured(device, call.dtypes, call.readings))
    return route.send(*(arguments[name] for name in given))


def _on_copies(operator: Operator, arguments: Mapping[str, Any], backend: str | None) -> Any:
    """Make a call with lazily negated or conjugated tensors, whose memory a kernel would read as it is."""
    resolve = functools.cache(materialized)  # operands that are one tensor stay so
    result = dispatch(operator, map_slots(arguments, lambda _, x: resolve(x) if isinstance(x, Tensor) else x), backend)
    with torch.no_grad():
        for _, x in slots({name: arguments[name] for name in operator.spec.in_place}):
            if x.is_neg() or x.is_conj():
                x.copy_(resolve(x))
    return result


def _traced(operator: Operator, arguments: Mapping[str, Any], device: torch.device, backend: str | None) -> Any:
    """Make a call that a compiler records. It compiles again if a size changes on which the kernel's limits depend."""
    call = inspect_call(operator, as_first_seen(arguments))
    kernel = choose(call, device, backend)
    guard_limits(kernel, call, arguments)
    live = {name: x for name, x in arguments.items() if isinstance(x, Tensor | list | torch.SymInt)}
    return kernel.convention.call(kernel.function, operator, call.arguments | live)


def common_device(operator: Operator, arguments: Mapping[str, Any]) -> torch.device | None:
    device = None
    nested = {name: x for name, x in arguments.items() if getattr(x, "is_nested", False)}  # they have no shape
    for slot, tensor in (nested or tensors_of(operator, arguments)).items():
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.layout != torch.strided:
            seen = "a nested or sparse tensor" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
            raise InvalidInput(f"{operator.name}: {slot} is {seen}; it must be a dense torch tensor.")
        device = device or tensor.device
        if tensor.device != device:
            raise InvalidInput(
                f"{operator.name}: {slot} is on {tensor.device}; it must be on {device}, with the others."
            )
    return device


def _sender(kernel: Kernel, call: Call, given: Sequence[str], is_kept: bool) -> Callable[..., Any]:
    """Calls the kernel with the tensors among the values, and with the options in their plain Python form."""
    operator, arguments = call.operator, with_torch_dtypes(call.operator, call.arguments)
    places = {
        name: place
        for place, name in enumerate(given)
        if arguments[name] is not None and (name in operator.operands or isinstance(arguments[name], Tensor))
    }
    options = kernel.convention.options
    live = [(name, places[name]) for name in options if name in places]
    if is_kept and (prepare := first_stage(kernel.function, dict(live))):
        function = kernel.convention.call(prepare, operator, arguments)
    else:
        function = _with_options(kernel.function, {name: arguments[name] for name in options if name not in places})
    if kernel.backend not in BUILT_IN and _takes_lists(operator):
        function = functools.partial(_with_plain_lists, function)
    count = len(operator.required)
    if not live and [places.get(name) for name in operator.required] == list(range(count)):
        return function if len(given) == count else lambda *values: function(*values[:count])
    fixed = tuple(None if name in places else arguments[name] for name in operator.required)
    # One index too many, so that even a single argument comes as a tuple.
    pick = itemgetter(*(places.get(name, len(given) + i) for i, name in enumerate(operator.required)), 0)
    return lambda *values: function(*pick(values + fixed)[:-1], **{name: values[place] for name, place in live})


def _with_plain_lists(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """An outside kernel may change its lists and pass them on, when what is known of them no longer holds."""
    return function(*[list(x) if isinstance(x, list) else x for x in args], **options)


def _with_options(function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """Keywords are slow to pass, so those that a plain function has as its own defaults are left out."""
    if inspect.isfunction(function):
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        own = dict(zip(reversed(names), reversed(function.__defaults__ or ()))) | (function.__kwdefaults__ or {})
        options = {name: x for name, x in options.items() if name not in own or repr(own[name]) != repr(x)}
    return functools.partial(function, **options) if options else function
