"""`refimpl.jit.<op>` has the signature and the meaning of `refimpl.<op>`, and uses numba whatever the input's size.

docs/operators.md says which operators have a numba version. It is compiled on first use, and the code is cached.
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
