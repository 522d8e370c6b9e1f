"""int4 weights that are packed once, and torch's packed kernels behind the signature of `int4_matmul`."""

import functools
from collections.abc import Callable

from torch import Tensor

from accel.backends import torch_int4
from accel.core.traced import materialized
from accel.dispatch.routes import common_device
from accel.dispatch.select import choose
from refimpl.core.calls import Call, inspect_call
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import find_operator
from refimpl.ops.quantized import LARGEST_CODE

Layer = Callable[[Tensor], Tensor]


def pack_int4(codes: Tensor, group_size: int, scales_and_zeros: Tensor, *, backend: str | None = None) -> Layer:
    """Pack int4 weights once, where `accel.int4_matmul` would at every call.

    The packing depends on the device and the release, so save the codes and not this. No gradient is defined: a packed
    kernel raises if one is asked of it.

    Args:
        codes: (N, K) whole numbers from 0 to 15, one to an element. They are checked and copied.
        group_size: How many codes along K share a scale and a zero.
        scales_and_zeros: (K / group_size, N, 2). A kernel that computes (q − zero point) · scale has zero = (8 − zero
            point) · scale.
        backend: `"triton"` is made for up to 16 rows of x. `"torch"` runs torch's packed kernel if that takes the
            weights, and else writes them out at every call. Any other gets the codes as they are.

    Returns:
        `int4_matmul` as a function of x alone.
    """
    for name, x, ndim in (("codes", codes, 2), ("scales_and_zeros", scales_and_zeros, 3)):
        if not isinstance(x, Tensor) or x.ndim != ndim:
            seen = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise InvalidInput(f"pack_int4: {name} {seen}; it must be a tensor of {ndim} dimensions.")
    K, dtype, device = codes.shape[1], scales_and_zeros.dtype, codes.device
    codes, pairs = materialized(codes), materialized(scales_and_zeros.detach())
    kernel = choose(_checked(pairs.new_empty((1, K)), codes, group_size, pairs), device, backend)
    if own := getattr(kernel.function, "packed_layer", None):
        multiply = own(codes, group_size, pairs)
    elif kernel.backend == "torch" and not torch_int4.refusal(codes, dtype):
        multiply = torch_int4.packed_layer(codes, group_size, pairs)
    else:
        multiply = functools.partial(_unpacked, kernel.function, codes.clone(), group_size, pairs.clone())

    def layer(x: Tensor) -> Tensor:
        if not (isinstance(x, Tensor) and x.ndim == 2 and x.shape[1] == K and x.dtype == dtype and x.device == device):
            seen = f"{tuple(x.shape)}, {x.dtype}, on {x.device}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise InvalidInput(f"int4_matmul: x is {seen}; these weights take (M, {K}), {dtype}, on {device}.")
        return multiply(materialized(x))  # type: ignore[no-any-return]

    return layer


def torch_int4_matmul(x: Tensor, codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    """`int4_matmul` by torch's packed kernel. It packs the codes at every call, so it is for checking, not speed.

    On a CPU it takes float32, float16 and bfloat16, with N a multiple of 16. On CUDA it takes bfloat16, with N a
    multiple of 8. It refuses anything else.

    Args:
        x: (M, K) activations.
        codes: (N, K) whole numbers from 0 to 15.
        group_size: How many codes along K share a scale and a zero.
        scales_and_zeros: (K / group_size, N, 2).
    """
    _checked(x, codes, group_size, scales_and_zeros)
    return torch_int4.packed_layer(codes, group_size, scales_and_zeros)(x)


def _unpacked(kernel: Callable[..., Tensor], codes: Tensor, group_size: int, pairs: Tensor, x: Tensor) -> Tensor:
    return kernel(x, codes, group_size, pairs)


def _checked(x: Tensor, codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Call:
    """The codes' values too, since one that is out of range would spoil its neighbour when packed."""
    operator = find_operator("int4_matmul")
    arguments = {"x": x, "codes": codes, "group_size": group_size, "scales_and_zeros": scales_and_zeros}
    common_device(operator, arguments)
    call = inspect_call(operator, arguments)
    low, high = map(int, codes.aminmax()) if codes.numel() else (0, 0)
    if low < 0 or high > LARGEST_CODE:
        raise InvalidInput(f"int4_matmul: codes holds {low if low < 0 else high}; it must lie in [0, {LARGEST_CODE}].")
    return call
