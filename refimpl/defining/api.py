"""`refimpl.define`, and entering its operator in the table here and in the processes that work for this one."""

import functools
import inspect
import os
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from refimpl.core.errors import InvalidInput
from refimpl.core.operators import (
    Function,
    Operator,
    Origin,
    add_operator,
    check_free,
    defined_operators,
    find_operator,
)
from refimpl.core.predicates import constraints
from refimpl.core.toml_file import naming
from refimpl.defining.assembling import Request, assemble
from refimpl.defining.drafting import complete_name, is_path, read_table, section
from refimpl.defining.formulas import name_of_function, with_names
from refimpl.defining.references import call_operator

Written = str | os.PathLike[str] | Mapping[str, Any]
Formulas = Function | Sequence[Function]

_USAGE = "define(spec, forward, backward, name=...)"
ADOPTED: set[str] = set()


class Reference(str):
    """A defined operator's name, so that it can be given wherever one is asked for. Calling it gives the truth."""

    operator: Operator

    def __new__(cls, operator: Operator) -> "Reference":
        self = super().__new__(cls, operator.name)
        self.operator = operator
        vars(self).update(__name__=operator.name, __doc__=operator.spec.summary, __signature__=operator.signature)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_operator(self.operator, args, kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """The gradients, given the upstream gradient and then the forward's arguments."""
        if not self.operator.spec.differentiable:
            raise InvalidInput(f"{self} was defined without a backward.")
        return call_operator(self.operator.backward, args, kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Reference, (self.operator,)


@overload
def define(
    spec: Written,
    forward: Formulas,
    backward: Formulas | None = None,
    *,
    name: str | None = None,
    constraints: Formulas = (),
) -> Reference: ...


@overload
def define(
    spec: Written, *, backward: Formulas | None = None, name: str | None = None, constraints: Formulas = ()
) -> Callable[[Function], Reference]: ...


def define(
    spec: Written,
    forward: Formulas | None = None,
    backward: Formulas | None = None,
    *,
    name: str | None = None,
    constraints: Formulas = (),
) -> Reference | Callable[[Function], Reference]:
    """Add an operator, which is then known by name wherever a built-in one is. See docs/defining.md.

    Args:
        spec: The operands' shapes, and whatever else the contract needs. It is a dict, TOML text, or the path of a TOML
            file that begins with `format = 1`. A relative path starts from the working folder, or else from the calling
            file's.
        forward: A plain numpy function or a ufunc, whose signature becomes the operator's. It gets copies, which it may
            change. In a list of several, the first gives the truth, and each element gets the widest of their bounds.
            Without it, `define` is a decorator.
        backward: The gradients, from the upstream gradient and the forward's arguments. It may be a list too. Without
            it, kernels' gradients are not judged.
        name: By default the spec's `name`, or else the function's. Defining a name again replaces it, and registered
            kernels follow. It may hide a built-in operator, so that new built-ins break no program. It may not be one
            that `accel.audit()` meets by default, `varlen_attention`, `int4_matmul` or `sparsify_2_4`.
        constraints: Functions of axes and options that a valid call makes true, such as `def even(N): return N % 2 ==
            0`. Each one's docstring is its error's text.

    Returns:
        The name, as a string that can also be called. `op(x)` is the truth, and `op.backward(dy, x)` its gradients.

    Examples:
        >>> import numpy as np
        >>> def softsign(x):
        ...     return x / (1 + np.abs(x))
        >>> define('operands.x = ["*M", "N"]', softsign)([1.0, -3.0])
        array([ 0.5 , -0.75])
    """
    if callable(spec):
        raise InvalidInput(f"the spec comes first: {_USAGE}.")
    caller = sys._getframe(1).f_globals
    place = caller.get("__name__"), caller.get("__file__") and os.path.abspath(caller["__file__"])
    finish = functools.partial(_define, spec, backward, name, constraints, place)
    return finish if forward is None else finish(forward)


def _define(
    spec: Written, backward: Any, name: str | None, constraints: Any, place: tuple[Any, Any], forward: Any
) -> Reference:
    forwards = _listed(forward, "forward")
    backwards = () if backward is None else _listed(backward, "backward")
    rules = _listed(constraints, "constraints") if constraints else ()
    if is_path(spec) and place[1]:
        spec = _located(Path(spec), Path(place[1]).parent)  # type: ignore[arg-type]
    with naming(spec if is_path(spec) else f"defining {name or name_of_function(forwards[0])}"):
        table = read_table(spec)
        complete_name(table, name, forwards[0])
        check_free([table["name"], *table.get("aliases", ())])
        if table["name"] not in ADOPTED:
            forwards = tuple(with_names(each, section(table, "operands", "shape")) for each in forwards)
            install(assemble(table, Request(forwards, backwards, rules, Origin(*place, uuid.uuid4().hex))))
    return Reference(find_operator(table["name"]))


def _located(path: Path, folder: Path) -> Path:
    """A relative path may start from the working folder, or from that of the file which calls `define`."""
    return folder / path if not path.exists() and (folder / path).exists() else path


def _listed(given: Any, word: str) -> tuple[Function, ...]:
    functions = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not functions or not all(map(callable, functions)):
        raise InvalidInput(f"{word}={given!r}; it must be a function or a list of functions: {_USAGE}.")
    # After `f = define(spec, f)`, running that line again passes the reference.
    return tuple(inspect.unwrap(each.operator.formula) if isinstance(each, Reference) else each for each in functions)


def install(operator: Operator) -> None:
    """Make it known by name, in the place of any earlier definition."""
    add_operator(operator)
    constraints.cache_clear()


def definition_of(operator: Operator) -> tuple[Any, ...]:
    """All that another process needs to have the same operator. The record itself is pickled as its name."""
    return operator.spec, operator.forwards, operator.backwards, operator.functions, operator.origin, operator.oracle


def adopt(definition: tuple[Any, ...]) -> None:
    """Take a definition from the process that this one works for. No module that is imported later replaces it."""
    operator = Operator(*definition)
    if all(each.origin != operator.origin for each in defined_operators()):
        install(operator)
        ADOPTED.add(operator.name)
