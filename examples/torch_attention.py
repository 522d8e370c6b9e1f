"""torch's own attention kernels, one at a time. Each refuses what torch says that it cannot take.

    accel validate examples/torch_attention.py:flash --op sdpa --device cuda --dtype bfloat16
"""

import warnings

import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def only(backend):
    def attention(query, key, value, **options):
        try:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                return F.scaled_dot_product_attention(query, key, value, **options)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise NotImplementedError(f"torch does not give this call to {backend.name}") from None
            raise

    return attention


flash = only(SDPBackend.FLASH_ATTENTION)
efficient = only(SDPBackend.EFFICIENT_ATTENTION)
cudnn = only(SDPBackend.CUDNN_ATTENTION)
