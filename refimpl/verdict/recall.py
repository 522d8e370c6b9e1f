"""Truths for a run of many cases. Neither a layout nor the choice of gradients changes one, so cases can share it."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from refimpl.core.arrays import slots
from refimpl.core.host_calls import read_call
from refimpl.core.operators import Operator
from refimpl.verdict.expected import Expectation, expectation_of

_MOST_CALLS, _MOST_NUMBERS = 48, 1 << 22  # of the calls' operands
_LARGE_BLOCK = 30 << 20  # bytes


class Recall:
    """The latest calls' expectations, found by their arguments' very bytes."""

    def __init__(self, most_calls: float = _MOST_CALLS, most_numbers: int = _MOST_NUMBERS) -> None:
        self._most_calls, self._most_numbers = most_calls, most_numbers
        self._kept: OrderedDict[Hashable, tuple[Expectation, int]] = OrderedDict()
        # Once glibc has freed such a block, it keeps smaller ones for reuse, and the system need not clear their pages.
        np.empty(_LARGE_BLOCK, np.uint8)

    def expectation(self, operator: Operator, arguments: Mapping[str, Any]) -> Expectation:
        key = (operator, *((name, _fingerprint(value)) for name, value in arguments.items()))
        if key in self._kept:
            self._kept.move_to_end(key)
            return self._kept[key][0]
        expectation = expectation_of(read_call(operator, (), arguments), is_one_of_many=True)
        self._kept[key] = expectation, sum(x.size for _, x in slots(arguments))
        while len(self._kept) > self._most_calls or (
            len(self._kept) > 2 and sum(size for _, size in self._kept.values()) > self._most_numbers
        ):
            self._kept.popitem(last=False)
        return expectation


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, list):
        return tuple(map(_fingerprint, value))
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
