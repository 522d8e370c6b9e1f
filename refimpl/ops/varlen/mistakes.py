"""Wrong packed attentions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.operators import find_operator
from refimpl.ops.attention.mistakes import scale_variants
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.varlen.reference import Packing, each_sequence


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    yield from scale_variants(arguments, compute, 0)
    if "grad_output" not in arguments:
        options = dict(arguments)
        operands = [options.pop(name) for name in ("query", "key", "value")]

        def top_left(*heads: Any, **settings: Any) -> Any:
            return find_operator("sdpa").formula(*heads, **settings | {"causal_align": "top_left"})

        yield "top-left alignment", lambda: each_sequence(top_left, *operands, Packing(**options))  # type: ignore[call-arg]
    if (table := arguments["block_table"]) is not None:
        yield (
            "pages taken in order, whatever block_table says",
            lambda: compute(block_table=np.arange(table.size).reshape(table.shape)),
        )
