"""torch's own attention kernels, one at a time. Each refuses what torch says that it cannot take.

accel validate examples/torch_attention.py:flash --op sdpa --device cuda --dtype bfloat16
"""

import warnings

import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# How torch says that a call is outside a kernel's limits.
REFUSALS = (
    "No available kernel",
    "No viable backend",
    "_ptr is not correctly aligned",
    "is not correctly aligned (strideM)",
    "invalid dtype for bias",
    "Expected p_dropout < 1",
    "Dropout probability cannot be 1",
    "no kernel found to launch",
    "last dimension must be contiguous",
    "Dimension out of range",  # a mask of one dimension
    "but tensor has no dimensions",  # or of none
)


def only(backend):
    def attention(query, key, value, **options):
        try:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                return F.scaled_dot_product_attention(query, key, value, **options)
        except (RuntimeError, IndexError) as error:
            if reason := next((words for words in REFUSALS if words in str(error)), None):
                raise NotImplementedError(reason) from None
            raise

    return attention


flash = only(SDPBackend.FLASH_ATTENTION)
efficient = only(SDPBackend.EFFICIENT_ATTENTION)
cudnn = only(SDPBackend.CUDNN_ATTENTION)
