"""Wrong binary cross entropies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.ops.mistakes import Compute, Variants, scaled


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, weight, count = arguments["input"], arguments["weight"], arguments["input"].size
    if arguments["reduction"] == "mean" and count > 1:
        yield "a mean over n − 1", lambda: scaled(compute(), count / (count - 1))
        yield "the sum, not the mean", lambda: scaled(compute(), count)
        yield "a mean over the first axis only", lambda: scaled(compute(), count / len(x))
    if arguments["reduction"] == "mean" and weight is not None and count:
        total = np.broadcast_to(weight, x.shape).sum()
        yield "a mean that divides by the sum of the weights", lambda: scaled(compute(), count / total)
    if arguments.get("pos_weight") is not None:
        both = arguments["pos_weight"] * (1 if weight is None else weight)
        yield "pos_weight applied to both terms", lambda: compute(weight=both, pos_weight=None)
    if "logits" not in op:
        for eps in (1e-12, 1e-8, 1e-7, 1e-6):
            yield f"probabilities clamped to [{eps:g}, 1 − {eps:g}]", lambda e=eps: compute(input=x.clip(e, 1 - e))  # type: ignore[misc]
    yield "targets rounded to 0 or 1", lambda: compute(target=arguments["target"].round())
