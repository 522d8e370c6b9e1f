"""How a kernel is called: required arguments by position, and by keyword the options that its signature names."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from accel.core.placement import with_torch_dtypes
from refimpl.core.errors import InvalidInput, listing
from refimpl.core.limits import Limits
from refimpl.core.operators import Operator

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Convention:
    options: tuple[str, ...]
    saved: tuple[tuple[str, str], ...] = ()  # for a backward: each parameter that takes a forward's output, and which

    def call(self, function: Callable[..., Any], operator: Operator, arguments: Mapping[str, Any]) -> Any:
        arguments = with_torch_dtypes(operator, arguments)
        keywords = {name: arguments[name] for name in (*self.options, *dict(self.saved))}
        return function(*(arguments[name] for name in operator.required), **keywords)


def staged(*tensors: str) -> Callable[[Callable[..., Callable[..., Any]]], Callable[..., Any]]:
    """A decorator that makes a kernel of its first stage, which dispatch runs only once for each form of call.

    That stage takes the kernel's arguments and keeps none of the tensors. It returns the second, which takes the
    required arguments, and by keyword those of the options named in `tensors` that are given.
    """

    def join(prepare: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def kernel(*required: Any, **options: Any) -> Any:
            given = {name: options[name] for name in tensors if options.get(name) is not None}
            return prepare(*required, **options)(*required, **given)

        kernel._stages = kernel, prepare, frozenset(tensors)  # type: ignore[attr-defined]
        return kernel

    return join


def first_stage(function: Callable[..., Any], live: Iterable[str]) -> Callable[..., Any] | None:
    """`live` are the options that are tensors. None if that stage would keep the value of one, such as a scale.

    Also None for a wrapper that has only copied a staged kernel's attributes.
    """
    kernel, prepare, tensors = getattr(function, "_stages", (None, None, frozenset()))
    return prepare if kernel is function and tensors.issuperset(live) else None


def bound_options(function: Callable[..., Any], operator: Operator) -> dict[str, Any]:
    """The options that a `functools.partial` has fixed. Sending them would test some other function."""
    keywords = function.keywords if isinstance(function, functools.partial) else {}
    return {name: value for name, value in keywords.items() if name in operator.spec.options}


def positional_names(function: Callable[..., Any]) -> list[str]:
    """Of a function, or of the `forward` of a module or its class. Empty if there is no signature to read."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][inspect.isclass(function) :]


def read_convention(function: Callable[..., Any], operator: Operator, name: str) -> Convention:
    read, bound = _read_signature(function, operator, name), bound_options(function, operator)
    return Convention(tuple(each for each in read.options if each not in bound), read.saved)


def _read_signature(function: Callable[..., Any], operator: Operator, name: str) -> Convention:
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):  # built in, as torch's own functions are
        return Convention(operator.torch_options)
    kinds = {each.kind for each in parameters}
    positional = [
        each for each in parameters if each.kind in (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
    ]
    taken = positional[: len(operator.required)]
    if len(taken) < len(operator.required) and _Parameter.VAR_POSITIONAL not in kinds:
        raise InvalidInput(
            f"{name} takes {len(taken)} by position, but {operator.name} sends {listing(operator.required)}."
        )
    rest = [
        each for each in parameters if each not in taken and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    named = {each.name for each in rest if each.kind is not each.POSITIONAL_ONLY}
    outputs = list(operator.spec.outputs)
    saved = {"output": outputs[0], **{each: each for each in outputs}} if operator.is_backward else {}
    for each in rest:
        if each.default is each.empty and each.name not in named & {*operator.kernel_options, *saved}:
            sendable = listing([*operator.kernel_options, *saved]) or "nothing"
            raise InvalidInput(
                f"{name} needs an argument {each.name!r}, which {operator.name} does not have. After "
                f"{listing(operator.required)} it can send {sendable} by keyword. Rename it or give it a default."
            )
    named |= set(operator.torch_options) if _Parameter.VAR_KEYWORD in kinds else set()
    options = tuple(each for each in operator.kernel_options if each in named)
    return Convention(options, tuple(each for each in saved.items() if each[0] in named))


def hold_unsent(limits: Limits, convention: Convention, operator: Operator, name: str) -> Limits:
    """An option that cannot be sent stays at its default, or at the one value that the limits give it."""
    unsent = [option for option in operator.kernel_options if option not in convention.options]
    for option in unsent:
        values = limits.options.get(option, (None,))
        if len(values) > 1 or (option in operator.spec.operands and values != (None,)):
            raise InvalidInput(
                f"options lists {list(values)} for {option}, but {name} has no parameter of that name. "
                "Add one, or give the option the single value that the kernel assumes."
            )
    return limits.holding(operator, unsent)
