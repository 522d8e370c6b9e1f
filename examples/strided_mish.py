"""A Mish kernel with the commonest fault there is: it takes its input to be contiguous.

accel validate examples/strided_mish.py:mish --op mish --dtype float32
"""

import torch


def mish(x: torch.Tensor) -> torch.Tensor:
    # Like a kernel that is handed a pointer and a count, this walks through memory and never looks at the strides.
    flat = x.as_strided((x.numel(),), (1,))
    return (flat * torch.tanh(torch.nn.functional.softplus(flat))).view(x.shape)
