"""`refimpl.jit.<op>` has the signature and the meaning of `refimpl.<op>`, and uses numba whatever the input's size.

docs/operators.md says which operators have a numba version. It uses every core, is compiled on first use, and is cached
on disk if there is a folder to write to. It agrees with the numpy code to a few ulps of the terms.

`refimpl.<op>` goes to it from 2²¹ numbers up, and attention's bounds from 2²⁰ scores. Those bounds are never narrower
than the numpy code's, and at most 0.1% wider. Attention's memory is linear in the lengths. Its bounds take several
times as long with dropout, `softcap`, `sinks`, some allowances, or nearly equal probabilities.
"""

import functools
from typing import Any

from refimpl.core.host_calls import read_call, widened
from refimpl.core.operators import Function, Operator, built_in_names
from refimpl.defining.references import evaluate


def _compiled(operator: Operator) -> Function:
    @functools.wraps(operator.formula)
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = read_call(operator, args, kwargs)
        return evaluate(call, widened(call), compiled=True)

    return checked


__all__ = list(built_in_names())
globals().update({name: _compiled(operator) for name, operator in built_in_names().items()})
