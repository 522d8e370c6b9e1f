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
            eager = gigaflop / triton.testing.do_bench(call, warmup=100, rep=400, return_mode="median")
            graph = gigaflop / triton.testing.do_bench_cudagraph(call, rep=50, return_mode="median")
            print(f"causal={causal!s:5}  {name:6}  {eager:.0f} TFLOP/s call by call, {graph:.0f} in a CUDA graph")
