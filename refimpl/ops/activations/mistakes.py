"""Wrong activations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from refimpl.ops.mistakes import Compute, Variants


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, g = arguments["input"], arguments.get("grad_output")

    def gated(factor: float) -> Any:
        s = expit(factor * x)
        return x * s if g is None else g * s * (1 + factor * x * (1 - s))

    if op.startswith("gelu"):
        exact = arguments["approximate"] == "none"
        yield "tanh GELU" if exact else "exact (erf) GELU", lambda: compute(approximate="tanh" if exact else "none")
        yield "the sigmoid approximation of GELU, x · σ(1.702 x)", lambda: gated(1.702)
    if op.startswith("leaky_relu"):
        a = arguments["negative_slope"]
        yield (
            "max(x, a·x), which is LeakyReLU only for a ≤ 1",
            lambda: np.where(x > a * x, 1, a) * (x if g is None else g),
        )
        yield "a slope of 1 at x = 0", lambda: np.where(x >= 0, 1, a) * (x if g is None else g)
        yield "a slope of 0 at x = 0", lambda: np.where(x > 0, 1, a * (x != 0)) * (x if g is None else g)
    yield "SiLU, x · σ(x)", lambda: gated(1.0)
    yield "ReLU", lambda: (x > 0) * (x if g is None else g)
    yield "the identity", lambda: x if g is None else g
