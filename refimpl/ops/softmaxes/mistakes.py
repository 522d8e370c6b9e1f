"""Wrong softmaxes."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.ops.mistakes import Compute, Variants, scaled
from refimpl.ops.softmaxes.reference import as_rows, from_rows, log_probabilities, probabilities, row_sums

_TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, dim, is_log = arguments["input"], arguments["dim"], op.startswith("log")
    rows = as_rows(x, dim)
    length = rows.shape[-1]
    for name, other in (("first", 0), ("second", 1)):
        if other < x.ndim - 1 and other != dim % x.ndim:
            yield f"rows along the {name} dimension", functools.partial(compute, dim=other)
    yield "powers of 2 in the place of powers of e", lambda: compute(input=x * math.log(2))
    yield "the softmax of −x", lambda: compute(input=-x)
    padded = functools.partial(_padded, arguments, compute)
    yield "rows padded to a power of two with 0, not −inf", lambda: padded((1 << (length - 1).bit_length()) - length)
    for tile in _TILES:
        yield f"rows padded to a multiple of {tile} with 0, not −inf", functools.partial(padded, -length % tile)
    if is_log:
        yield "logarithms to base 2", lambda: scaled(compute(), 1 / math.log(2))
    if op.endswith("_backward"):
        g = as_rows(arguments["grad_output"], dim)
        for text, formula in (_LOG_GRADIENTS if is_log else _GRADIENTS).items():
            yield text, lambda f=formula: from_rows(f(g, rows), x.shape, dim)  # type: ignore[misc]
        return
    yield from ((text, compute) for text in (_LOG_GRADIENTS if is_log else _GRADIENTS))
    other_form = probabilities if is_log else log_probabilities
    yield "softmax, not its logarithm" if is_log else "log_softmax", lambda: from_rows(other_form(rows), x.shape, dim)

    def without_last() -> Array:
        logs = log_probabilities(rows)
        logs = logs - np.log(row_sums(np.exp(logs[..., :-1])))
        return from_rows(logs if is_log else np.exp(logs), x.shape, dim)

    yield "a sum without the row's last entry", without_last


def _padded(arguments: Mapping[str, Any], compute: Compute, extra: int) -> Array:
    x, dim = arguments["input"], arguments["dim"]
    rows = {name: as_rows(arguments[name], dim) for name in ("input", "grad_output") if name in arguments}
    longer = {name: np.concatenate([r, np.zeros((*r.shape[:-1], extra))], -1) for name, r in rows.items()}
    return from_rows(compute(**longer, dim=-1)[..., : rows["input"].shape[-1]], x.shape, dim)


_GRADIENTS = {
    "a gradient of g · y, without the row's sum": lambda g, x: g * probabilities(x),
    "a gradient of g · y · (1 − y), from the Jacobian's diagonal alone": lambda g, x: (
        g * probabilities(x) * (1 - probabilities(x))
    ),
    "a gradient with Σ g in the place of Σ g y": lambda g, x: probabilities(x) * (g - row_sums(g)),
}
_LOG_GRADIENTS = {
    "a gradient of g, without the row's sum": lambda g, x: g,
    "a gradient of g · (1 − exp y), from the Jacobian's diagonal alone": lambda g, x: g * (1 - probabilities(x)),
    "a gradient with y in the place of exp y": lambda g, x: g - log_probabilities(x) * row_sums(g),
}
