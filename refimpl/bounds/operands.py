"""What a bound starts from: a call's operands and options as error-carrying arrays."""

from typing import Any

import numpy as np

from refimpl.bounds.array import Chain, Inexact
from refimpl.bounds.model import Model
from refimpl.core.dtypes import Array, round_to
from refimpl.core.errors import InvalidInput

Operand = Array | Inexact  # it carries errors already if a formula has computed it


def given(model: Model, values: Operand) -> Any:
    """An operand. A plain one is exact, unless the working type cannot hold it or may flush it."""
    if isinstance(values, Inexact):
        return Inexact(
            model, values.value, values.bound, values.variance if model.spread else None, is_stored=values.is_stored
        )
    lost: Any = 0.0
    if model.working.name != "float64" and not _is_held(held := round_to(values, "float32"), values, model):
        size = np.abs(values)
        lost = np.where(size < model.working.smallest_normal, size, np.where(held == values, 0.0, abs(values - held)))
    return Inexact(model, np.asarray(values), lost, is_stored=True)


def _is_held(held: Array, values: Array, model: Model) -> bool:
    return bool((held == values).all() and not held[np.abs(held) < model.working.smallest_normal].any())


def setting(model: Model, value: Any) -> Any:
    """An option, which reaches the kernel rounded to the working type."""
    x = given(model, np.asarray(value, np.float64))
    return Inexact(model, x.value, x.bound, is_setting=True)


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Inexact) else x


def stored(x: Any) -> Any:
    """Marks what a kernel may write to memory and read back. It changes no value, only a bound."""
    return x.stored() if isinstance(x, Inexact) else x


def unspecified(x: Any) -> Any:
    """Marks results that may hold anything."""
    return x.plus_error(np.inf) if isinstance(x, Inexact) else x


def refuse_computed(**arguments: Any) -> None:
    """For the arguments that a hand-derived bound takes to be exact."""
    if name := next((name for name, x in arguments.items() if isinstance(x, Inexact)), None):
        raise InvalidInput(f"`{name}` is computed here, and the operator's bound cannot take in its error")


def either(first: Inexact, *others: Inexact) -> Any:
    """One quantity by several honest formulas. One's bound would reject another, so each element gets the widest."""
    bound, chain = first.bound, first.chain
    for other in others:
        bound = np.fmax(bound, other.bound)
        if chain and other.chain and chain.kind == other.chain.kind:
            extremes = np.fmin(chain.least, other.chain.least), np.fmax(chain.most, other.chain.most)
            chain = Chain(chain.kind, max(chain.length, other.chain.length), *extremes)
    return Inexact(first.model, first.value, bound, None, first.is_setting, chain=chain)
