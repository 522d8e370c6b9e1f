"""The operators as functions on tensors. Each has its reference's signature, and `backend=` besides."""

from typing import Any

from accel.dispatch.routes import dispatcher
from accel.functions.causal_bias import without_causal_bias
from accel.functions.nested import attention_by_sequence, layer_on_padded, transform_on_padded
from accel.functions.softmaxes import softmax_dispatcher
from refimpl.core.operators import Function, all_operators

# What some of torch's functions take beyond dense tensors.
_HOOKS: dict[str, dict[str, Any]] = {
    "scaled_dot_product_attention": {"nested": attention_by_sequence, "rewrite": without_causal_bias},
    "transform_bias_rescale_qkv": {"nested": transform_on_padded},
    "multi_head_attention": {"nested": layer_on_padded},
}

FUNCTIONS: dict[str, Function] = {}
for _spec in (each.spec for each in all_operators()):
    _function = softmax_dispatcher(_spec.name) if _spec.casts else dispatcher(_spec.name, **_HOOKS.get(_spec.name, {}))
    FUNCTIONS |= dict.fromkeys((_spec.name, *_spec.aliases), _function)
globals().update(FUNCTIONS)  # pickle looks for them here
