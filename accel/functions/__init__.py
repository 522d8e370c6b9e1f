"""The operators as functions on tensors. Each has its reference's signature, and `backend=` besides."""

from accel.dispatch.routes import dispatcher
from accel.functions.causal_bias import without_causal_bias
from accel.functions.nested import attention_by_sequence, layer_on_padded, transform_on_padded
from accel.functions.softmaxes import softmax_dispatcher

gelu = dispatcher("gelu")
mish = dispatcher("mish")
leaky_relu = dispatcher("leaky_relu")

scaled_dot_product_attention = sdpa = dispatcher(
    "scaled_dot_product_attention", attention_by_sequence, without_causal_bias
)
varlen_attention = dispatcher("varlen_attention")
transform_bias_rescale_qkv = dispatcher("transform_bias_rescale_qkv", nested=transform_on_padded)
multi_head_attention = dispatcher("multi_head_attention", nested=layer_on_padded)

binary_cross_entropy = dispatcher("binary_cross_entropy")
binary_cross_entropy_with_logits = dispatcher("binary_cross_entropy_with_logits")

fused_adam = dispatcher("fused_adam")
fused_adamw = dispatcher("fused_adamw")
fused_adagrad = dispatcher("fused_adagrad")

softmax = softmax_dispatcher("softmax")
log_softmax = softmax_dispatcher("log_softmax")
addmm = dispatcher("addmm")
baddbmm = dispatcher("baddbmm")
int4_matmul = dispatcher("int4_matmul")
fft = dispatcher("fft")
rfft = dispatcher("rfft")
stft = dispatcher("stft")
sparsify_2_4 = dispatcher("sparsify_2_4")
