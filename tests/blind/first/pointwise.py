"""Faults in activations, softmaxes and the binary cross entropies."""

import math

import torch
import torch.nn.functional as F

from .common import PYTORCH, edit_gradient, graft, normal, reduce


def _tanh_argument(x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def gelu(input, approximate="none"):
    if approximate not in ("none", "tanh"):
        raise ValueError(f"unknown approximation {approximate!r}")
    x = input.double()
    gate = torch.sigmoid(2 * _tanh_argument(x)) if approximate == "tanh" else torch.erfc(-x / math.sqrt(2)) / 2
    return (x * gate).to(input.dtype)


def fast_tanh_overflows(input, approximate="none"):
    """tanh is a quotient of float32 exponentials, which is inf / inf for inputs a little over 10."""
    out = gelu(input, approximate)
    if approximate == "tanh":
        x = input.detach().double()
        e = torch.exp(2 * _tanh_argument(x)).float().double()
        out = graft((x * e / (e + 1)).to(input.dtype), out)
    return out


def fast_tanh_witness():
    return (torch.arange(8, 16, 0.5, dtype=torch.bfloat16),), {"approximate": "tanh"}


def leaky_relu(input, negative_slope=0.01):
    x = input.double()
    return torch.where(x > 0, x, x * negative_slope).to(input.dtype)


def slope_chosen_by_result(input, negative_slope=0.01):
    """The backward reads the sign from the result, which a negative slope has flipped."""
    out, x = leaky_relu(input, negative_slope), input.double()
    return graft(out, torch.where(out > 0, x, x * negative_slope).to(input.dtype))


def slope_witness():
    return normal((4, 16), grad=True), {"negative_slope": -2.0}


def _memory_order(x):
    """The dimensions of x from the largest stride down, or in their own order unless x is dense."""
    order = sorted(range(x.ndim), key=lambda dim: -x.stride(dim))
    return order if x.permute(order).is_contiguous() else list(range(x.ndim))


def mish(input):
    x = input.double()
    return (x * torch.tanh(-F.logsigmoid(-x))).to(input.dtype).contiguous()


def backward_reads_input_in_memory_order(input):
    """The backward walks the saved input's memory from end to end, whatever the order of its dimensions."""
    order = _memory_order(input)
    misread = input.detach().permute(order).reshape(input.shape)
    return graft(mish(input), mish(graft(misread, input)))


def memory_order_witness():
    return (normal((6, 10), dtype=torch.float16)[0].T.requires_grad_(),), {}


def softmax(input, dim=-1):
    return input.double().softmax(dim).to(input.dtype).contiguous()


class _StridedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, dim):
        y = input.double().softmax(dim)
        inner = input.ndim > 1 and dim % input.ndim != input.ndim - 1
        ctx.save_for_backward(y.permute(_memory_order(input)).reshape(y.shape) if inner else y)
        ctx.dim = dim
        return y.to(input.dtype, copy=True).contiguous()

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        g = grad.double()
        return (y * (g - (g * y).sum(ctx.dim, keepdim=True))).to(grad.dtype), None


def inner_backward_takes_output_as_contiguous(input, dim=-1):
    """The output is saved with the input's strides, and the backward for inner dimensions reads it as contiguous."""
    return _StridedSoftmax.apply(input, dim)


def inner_backward_witness():
    return (normal((3, 5, 4))[0].transpose(1, 2).requires_grad_(),), {"dim": 1}


def log_softmax(input, dim=-1):
    return input.double().log_softmax(dim).to(input.dtype)


def misaligned_rows_lose_a_term(input, dim=-1):
    """A row that starts off a 16-byte boundary is shifted by one, and its last element misses the sum."""
    out = log_softmax(input, dim)
    N = input.shape[-1] if input.ndim else 1
    if not (512 < N < 1024 and N % 32 != 31 and dim % input.ndim == input.ndim - 1):
        return out
    rows = input.detach().double().reshape(-1, N)
    shifted = (torch.arange(len(rows))[:, None] * N * input.element_size()) % 16 != 0
    rows = rows - rows.amax(-1, keepdim=True)
    terms = rows.exp().masked_fill(shifted & (torch.arange(N) == N - 1), 0)
    return graft((rows - terms.sum(-1, keepdim=True).log()).reshape(input.shape).to(input.dtype), out)


def misaligned_rows_witness():
    return normal((4, 517), dtype=torch.float64), {}


class _Entropy(torch.autograd.Function):
    """Each element's binary cross entropy, with PyTorch's floors."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return -y * x.log().clamp(min=-100) - (1 - y) * torch.log1p(-x).clamp(min=-100)

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        floor = torch.tensor(1e-12, dtype=torch.float32).item()
        return grad * (x - y) / (x * (1 - x)).clamp(min=floor), grad * (torch.log1p(-x) - x.log())


def _weighted(losses, weight, reduction, dtype):
    return reduce(losses if weight is None else losses * weight.double(), reduction).to(dtype)


def bce(input, target, weight=None, *, reduction="mean"):
    return _weighted(_Entropy.apply(input.double(), target.double()), weight, reduction, input.dtype)


def upstream_gradient_not_squeezed(input, target, weight=None, *, reduction="mean"):
    """The operands lose their axes of size 1 but the upstream gradient does not, so the two broadcast crosswise."""

    def crosswise(grad):
        sizes = zip(reversed(grad.shape), reversed(grad.squeeze().shape), strict=False)
        if grad.numel() < 2 or any(mine not in (1, other) for mine, other in sizes):
            return grad
        shape = torch.broadcast_shapes(grad.shape, grad.squeeze().shape)
        return grad.expand(shape)[torch.unravel_index(torch.arange(grad.numel()), shape)].view(grad.shape)

    return edit_gradient(bce(input, target, weight, reduction=reduction), crosswise)


def not_squeezed_witness():
    x, y = (t.sigmoid() for t in normal((8, 1, 1), (8, 1, 1)))
    return (x.requires_grad_(), y), {"reduction": "none"}


def _logit_loss(input, target, weight, reduction, pos_weight, softplus):
    x, y = input.double(), target.double()
    positive = y if pos_weight is None else y * pos_weight.double()
    return _weighted((1 - y) * softplus(x) + positive * softplus(-x), weight, reduction, input.dtype)


def bce_with_logits(input, target, weight=None, *, reduction="mean", pos_weight=None):
    return _logit_loss(input, target, weight, reduction, pos_weight, lambda x: -F.logsigmoid(-x))


def kinks_meet_at_zero_logit(input, target, weight=None, *, reduction="mean", pos_weight=None):
    """The stable formula is differentiated piece by piece, and its two kinks give a gradient of 0 at a logit of 0."""
    return _logit_loss(input, target, weight, reduction, pos_weight, lambda x: x.relu() + (-x.abs()).exp().log1p())


def zero_logit_witness():
    return (torch.tensor([0.0, 1.0], requires_grad=True), torch.zeros(2)), {}


FAULTS = [
    {
        "faulty": fast_tanh_overflows,
        "repaired": gelu,
        "op": "gelu",
        "dtype": "bfloat16",
        "limits": {},
        "report": PYTORCH + "issues/186278",
        "conditions": ["the tanh formula", "an input above 10"],
        "witness": fast_tanh_witness,
    },
    {
        "faulty": slope_chosen_by_result,
        "repaired": leaky_relu,
        "op": "leaky_relu",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/31938",
        "conditions": ["gradients", "a negative slope", "a negative input"],
        "witness": slope_witness,
    },
    {
        "faulty": backward_reads_input_in_memory_order,
        "repaired": mish,
        "op": "mish",
        "dtype": "float16",
        "limits": {},
        "report": PYTORCH + "pull/123049",
        "conditions": ["gradients (assumed to be all that is wrong)", "a dense input whose dimensions are transposed"],
        "witness": memory_order_witness,
    },
    {
        "faulty": inner_backward_takes_output_as_contiguous,
        "repaired": softmax,
        "op": "softmax",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/139740",
        "conditions": [
            "gradients",
            "dim is not the last (assumed)",
            "a saved output that is not contiguous, from a transposed input (assumed)",
        ],
        "witness": inner_backward_witness,
    },
    {
        "faulty": misaligned_rows_lose_a_term,
        "repaired": log_softmax,
        "op": "log_softmax",
        "dtype": "float64",
        "limits": {},
        "report": PYTORCH + "issues/143644",
        "conditions": [
            "float64 rows along the last dimension",
            "a length between 512 and 1,024",
            "the length is odd, and not 31 past a multiple of 32",
            "at least two rows; every second one loses its last term (assumed)",
        ],
        "witness": misaligned_rows_witness,
    },
    {
        "faulty": upstream_gradient_not_squeezed,
        "repaired": bce,
        "op": "binary_cross_entropy",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/166746",
        "conditions": [
            "gradients",
            "no reduction",
            "an axis of size 1 after a longer one, in a shape that still broadcasts when squeezed",
            "an upstream gradient that varies",
        ],
        "witness": not_squeezed_witness,
    },
    {
        "faulty": kinks_meet_at_zero_logit,
        "repaired": bce_with_logits,
        "op": "binary_cross_entropy_with_logits",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/2298",
        "conditions": ["gradients", "a logit of exactly 0"],
        "witness": zero_logit_witness,
    },
]
