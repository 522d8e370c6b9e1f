"""Wrong addmms and baddbmms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.ops.mistakes import Compute, Variants


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    left, right = ("mat1", "mat2") if "mat1" in arguments else ("batch1", "batch2")
    c, a, b, beta, alpha = (arguments[name] for name in ("input", left, right, "beta", "alpha"))
    is_backward = op.endswith("_backward")
    if alpha != 1:
        yield "alpha applied to the input as well", lambda: compute(beta=alpha * beta)
        yield "gradients without alpha", lambda: compute(alpha=1.0) if is_backward else compute()
    if beta != 1:
        yield "a gradient without beta", lambda: compute(beta=1.0) if is_backward else compute()
    if alpha != beta:
        yield "alpha and beta swapped", lambda: compute(alpha=beta, beta=alpha)
    if beta == 0 and not is_backward:
        yield "0 · input, which reads it", lambda: compute() + 0 * c
    yield "the product alone", lambda: compute(beta=0.0)
    yield "sums without their last term", lambda: compute(**{left: a * (np.arange(a.shape[-1]) < a.shape[-1] - 1)})
    for name, factor in ((left, a), (right, b)):
        if factor.shape[-1] == factor.shape[-2]:
            yield f"`{name}` transposed", lambda n=name, x=factor: compute(**{n: x.mT})  # type: ignore[misc]
        if factor.ndim == 3:
            first = np.broadcast_to(factor[:1], factor.shape)
            yield f"the first matrix of `{name}` for the whole batch", lambda n=name, x=first: compute(**{n: x})  # type: ignore[misc]
    if c.ndim == 1 and len(c) == a.shape[-2]:
        yield "a bias added to the rows, not the columns", lambda: compute(input=c[:, None])
