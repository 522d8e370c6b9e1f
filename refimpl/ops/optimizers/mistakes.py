"""Wrong optimizer steps."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from refimpl.core.operators import find_operator
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.optimizers.reference import bias_correction


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    steps, eps = arguments["state_steps"], arguments["eps"]
    yield "a step count one too high", lambda: compute(state_steps=[t + 1 for t in steps])
    yield "a step count one too low", lambda: compute(state_steps=[t - 1 for t in steps])
    yield "the first tensor's step count used for all", lambda: compute(state_steps=steps[:1] * len(steps))
    if arguments["grad_scale"] is not None:
        yield "gradients that are not written back", lambda: compute()._replace(grads=arguments["grads"])
    if arguments["found_inf"] is not None:
        yield "a step skipped on any non-zero found_inf", lambda: compute(found_inf=np.array(1.0))

    def dividing_by(denominator: Callable[[Any, Any], Any]) -> Any:
        """The step with `denominator(second moment, its bias correction)` in the place of the right one."""
        right, still = compute(), compute(eps=np.inf)
        squares = right[-1] if "adagrad" in op or arguments["amsgrad"] else right.exp_avg_sqs
        params = []
        for p, start, v, t in zip(right.params, still.params, squares, steps):
            c = bias_correction(arguments.get("beta2", 0.0), float(t))
            params.append(start + (p - start) * (np.sqrt(v / c) + eps) / denominator(v, c))
        return right._replace(params=params)

    yield "a step in which epsilon is inside the square root", lambda: dividing_by(lambda v, c: np.sqrt(v / c + eps))
    if "adagrad" in op:
        return
    yield "a step in which epsilon is inside the square root", lambda: dividing_by(lambda v, c: np.sqrt((v + eps) / c))
    yield "epsilon added before the bias correction", lambda: dividing_by(lambda v, c: (np.sqrt(v) + eps) / np.sqrt(c))
    yield "no bias correction of the second moment", lambda: dividing_by(lambda v, c: np.sqrt(v) + eps)
    yield "no bias correction", lambda: compute(state_steps=[np.array(1e30)] * len(steps))
    other = "fused_adam" if op == "fused_adamw" else "fused_adamw"
    words = "Adam, with the decay added to the gradient" if other == "fused_adam" else "AdamW, with decoupled decay"
    yield words, lambda: find_operator(other).formula(**arguments)
