"""torch's `CausalBias`: a tensor by its type, which stands for a causal mask that its memory does not hold."""

import sys
from typing import Any

from refimpl.core.errors import InvalidCall


def without_causal_bias(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Attention's arguments, with the options that mean the same in the place of such a mask."""
    bias, mask = (
        sys.modules.get("torch.nn.attention.bias"),
        arguments["attn_mask"],
    )  # importing it would load the compiler
    if bias is None or not isinstance(mask, bias.CausalBias):
        return None
    lengths = arguments["query"].shape[-2], arguments["key"].shape[-2]
    if arguments["is_causal"] or (mask.seq_len_q, mask.seq_len_kv) != lengths:
        raise InvalidCall(
            "scaled_dot_product_attention", f"a CausalBias must have the lengths {lengths}, without is_causal."
        )
    align = "bottom_right" if mask.variant == bias.CausalVariant.LOWER_RIGHT else "top_left"
    return arguments | {"attn_mask": None, "is_causal": True, "causal_align": align}
