"""The Triton attention forward beside torch's flash backend, in bfloat16 at (4, 48, 1024, 64). Needs a CUDA GPU.

python -m benchmarks.attention_forward
"""

import functools

import torch
import torch.nn.functional as F
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
import refimpl

B, H, L, E = 4, 48, 1024, 64

print(torch.cuda.get_device_name(), "· torch", torch.__version__, "· triton", triton.__version__)
q, k, v = torch.randn(3, B, H, L, E, device="cuda", dtype=torch.bfloat16)
for causal in (False, True):
    ours = functools.partial(accel.sdpa, q, k, v, is_causal=causal, backend="triton")
    flash = functools.partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal)
    refimpl.assert_correct(ours()[-1, -2:], "sdpa", q[-1, -2:], k[-1, -2:], v[-1, -2:], is_causal=causal)
    gigaflop = 4 * B * H * L * L * E / (2 if causal else 1) / 1e9
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for name, call in (("triton", ours), ("flash", flash)):
            median, slow, fast = (gigaflop / ms for ms in triton.testing.do_bench(call, quantiles=[0.5, 0.8, 0.2]))
            print(f"causal={causal!s:5}  {name:6}  {median:.0f} TFLOP/s  (middle 60%: {slow:.0f} to {fast:.0f})")
