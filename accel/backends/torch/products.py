"""Matrix products with an addend.

In 16 bits cuBLAS may add up the parts of a split sum in the storage type, under a setting that the process shares.
Some of its kernels also store the product before they add the input. So a lone product, or one with a bias vector, is
made with that setting off. One that has another addend, is batched or is traced is taken in float32, and rounded once.
torch leaves TF32 off for matrix products; these use it only if the program has turned it on.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.backends.custom_operators import needs_autograd
from accel.backends.precision import wide
from accel.core import private_torch
from accel.core.discovery import torch_function
from accel.core.traced import are_plain, is_batched, is_traced, is_transformed
from accel.dispatch.conventions import staged
from accel.dispatch.registry import register
from refimpl.core.layouts import ALIGNMENT
from refimpl.core.operators import all_operators

_NARROW = (torch.float16, torch.bfloat16)
_USES_CUBLASLT = os.environ.get("DISABLE_ADDMM_CUDA_LT") != "1"
_addmm = torch.addmm
_LONGEST_REACH = 2**31 - 1  # cuBLAS takes leading dimensions as 32-bit numbers
_TILE, _LONGEST_UNSPLIT, _MOST_SPLIT = 128, 2048, 1 << 21  # terms, terms and results; docs/pytorch.md has the fault
_BFLOAT16_CAPABILITY = 8  # older cards give no float32 result for bfloat16 factors


def _register(op: str, own: Any) -> None:
    def general(input: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Any:
        if has_wide_results(a):
            return rounded_once(input, a, b, beta=beta, alpha=alpha)
        return own(wide(input), wide(within_reach(a)), wide(within_reach(b)), beta=beta, alpha=alpha).to(input.dtype)

    def kernel(input: Tensor, a: Tensor, b: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Callable[..., Any]:
        usual = functools.partial(general, beta=float(beta), alpha=float(alpha))
        if a.element_size() >= 4 and _is_eager(input, a, b) and within_reach(a) is a and within_reach(b) is b:
            return own if beta == alpha == 1 else functools.partial(own, beta=float(beta), alpha=float(alpha))
        if not (has_wide_results(a) and _is_eager(input, a, b) and _has_bias_epilogue(input, a, b, beta, alpha)):
            return usual
        return _with_bias

    kernel.__name__ = kernel.__qualname__ = op
    register(op, backend="torch", priority=0)(staged()(kernel))


for _operator in all_operators():
    if _operator.spec.family == "products":
        _register(_operator.name, torch_function(_operator))


def has_wide_results(factor: Tensor) -> bool:
    """Whether torch can multiply such matrices into a float32 result. No transform has a rule for that."""
    if not factor.is_cuda or is_transformed() or factor.dtype not in _NARROW or torch.version.hip is not None:
        return False
    if factor.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_properties(factor.device).major >= _BFLOAT16_CAPABILITY


def within_reach(factor: Tensor) -> Tensor:
    """A dense copy of matrices whose rows or columns lie far apart in a huge tensor."""
    reach = sum((size - 1) * stride for size, stride in zip(factor.shape[-2:], factor.stride()[-2:]))
    return factor.contiguous() if reach > _LONGEST_REACH and not factor.mT.is_contiguous() else factor


def may_lose_terms(rows: int, terms: int, columns: int) -> bool:
    """Where cuBLAS splits a long sum for a small result, it can drop the terms past the last whole tile."""
    return terms > _LONGEST_UNSPLIT and terms % _TILE > 0 and rows * columns < _MOST_SPLIT


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in float32 or wider. Autograd does not work through it on CUDA."""
    a, b = within_reach(a), within_reach(b)
    if has_wide_results(a) and a.numel() and b.numel():
        product, terms = functools.partial(torch.mm if a.ndim == 2 else torch.bmm, out_dtype=torch.float32), a.shape[-1]
        if not may_lose_terms(a.shape[-2], terms, b.shape[-1]):
            return product(a, b)
        whole = terms - terms % _TILE
        return product(a[..., :whole], b[..., :whole, :]).add_(product(a[..., whole:], b[..., whole:, :]))
    return wide(a) @ wide(b)


def _is_eager(c: Tensor | None, a: Tensor, b: Tensor) -> bool:
    return not torch.compiler.is_compiling() and are_plain(c, a, b)


class _SummingInFloat32:
    """While any thread is inside this block, cuBLAS adds up split sums so. Others' products are then more exact too."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.read, self.write = private_torch.narrow_sums_switch(dtype)
        self.lock, self.inside = threading.Lock(), 0

    def __enter__(self, *unused: object) -> None:
        with self.lock:
            if not self.inside:
                self.before = setting if type(setting := self.read()) is tuple else (setting,)
                self.write(False, *self.before[1:])
            self.inside += 1

    def __exit__(self, *unused: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                self.write(*self.before)


SUMMING_IN_FLOAT32 = {dtype: _SummingInFloat32(dtype) for dtype in _NARROW}


def _has_bias_epilogue(c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> bool:
    """Whether torch gives the call to cuBLASLt, whose kernels add a bias vector before they round."""
    if (beta, alpha, a.ndim, c.shape, c.stride()) != (1, 1, 2, b.shape[1:], (1,)) or not _USES_CUBLASLT:
        return False
    (M, K), N = a.shape, len(c)
    if may_lose_terms(M, K, N) or (needs_autograd(a, b) and (may_lose_terms(M, N, K) or may_lose_terms(K, M, N))):
        return False
    has_vectors = all(x.data_ptr() % ALIGNMENT == 0 for x in (c, a, b)) and (K | N) % 8 == 0
    return (
        has_vectors
        and bool(a.numel() and b.numel())
        and a.is_contiguous()
        and (b.is_contiguous() or b.mT.is_contiguous())
    )


def _with_bias(c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """torch's own call and its own backward, each with the setting off."""
    if is_traced(a):
        return rounded_once(c, a, b)
    with (block := SUMMING_IN_FLOAT32[a.dtype]):
        out = _addmm(c, a, b)
    if node := out.grad_fn:
        node.register_prehook(block.__enter__)
        node.register_hook(block.__exit__)
    return out


def rounded_once(input: Tensor | None, a: Tensor, b: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """beta · input + alpha · a @ b, rounded once, as are its gradients."""
    if not torch.compiler.is_compiling() and (is_transformed() or is_batched(a) or is_batched(b)):  # in a backward
        product = alpha * (wide(a) @ wide(b))
        return (product if input is None or not beta else product + beta * wide(input)).to(a.dtype)
    is_usual = has_wide_results(a) and _is_eager(input, a, b)
    if is_usual and input is not None and _has_bias_epilogue(input, a, b, beta, alpha):
        return _with_bias(input, a, b)
    is_recorded = not _is_eager(input, a, b) or needs_autograd(input, a, b)
    function: Any = _RoundedOnce.apply if is_recorded else _RoundedOnce.forward  # `apply` outlasts a small product
    return function(input, a, b, float(beta), float(alpha))  # type: ignore[no-any-return]


class _RoundedOnce(torch.autograd.Function):
    @staticmethod
    def forward(c: Tensor | None, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
        is_eager, has_addend = a.is_cuda and _is_eager(c, a, b), c is not None and beta != 0
        is_lone = is_eager and alpha and not has_addend and a.ndim == 2 and a.numel() and b.numel()
        if is_lone and has_wide_results(a) and not may_lose_terms(len(a), *b.shape):
            with SUMMING_IN_FLOAT32[a.dtype]:
                return torch.addmm(a.new_empty(()), within_reach(a), within_reach(b), beta=0, alpha=alpha)
        total = wide_product(a, b)
        if alpha != 1:
            total.mul_(alpha)
        if c is not None and has_addend:
            total = torch.add(total, c, alpha=beta, out=a.new_empty(total.shape) if is_eager else None)
        return total.to(a.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        c, a, b, ctx.beta, ctx.alpha = inputs
        ctx.shape = None if c is None else c.shape
        ctx.save_for_backward(a, b)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        dc = None
        if wanted[0]:  # torch's sum rounds only once
            dc = g.sum_to_size(ctx.shape) if ctx.beta == 1 else (wide(g).sum_to_size(ctx.shape) * ctx.beta).to(g.dtype)
        da = rounded_once(None, g, b.mT, alpha=ctx.alpha) if wanted[1] else None
        db = rounded_once(None, a.mT, g, alpha=ctx.alpha) if wanted[2] else None
        return dc, da, db, None, None
