"""Faults in the softmaxes and in elementwise activations."""

import math

import torch

from .common import fault, normals, overflow


def softmax(input, dim=-1):
    return input.double().softmax(dim).to(input.dtype)


def looped_softmax_pads_with_finite_minimum(input, dim=-1):
    """The kernel for long rows fills its spare lanes with the least finite number. In a row that is all -inf they
    take the whole probability, and the result is zeros where short rows give NaN."""
    if input.ndim == 0 or dim not in (-1, input.ndim - 1) or input.shape[-1] <= 4096:
        return softmax(input, dim)
    length = input.shape[-1]
    lanes = torch.nn.functional.pad(input.double(), (0, -length % 4096), value=torch.finfo(torch.float32).min)
    return lanes.softmax(-1)[..., :length].to(input.dtype)


def looped_softmax_witness():
    (x,) = normals(torch.float32, (3, 5000))
    x[1] = -math.inf
    return (x,), {}


def log_softmax(input, dim=-1):
    return input.double().log_softmax(dim).to(input.dtype)


class StaleLanes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        out = x.log_softmax(dim)
        ctx.dim = dim
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        (out,) = ctx.saved_tensors
        total = gradient.sum(ctx.dim, keepdim=True)
        length = out.shape[ctx.dim] if out.ndim else 1
        if length > 1024:
            total = total + gradient.narrow(ctx.dim, length - 1024, -length % 1024).sum(ctx.dim, keepdim=True)
        return gradient - out.exp() * total, None


def log_softmax_sums_stale_lanes(input, dim=-1):
    """The backward's masked load names no value for the lanes past the row's end. They keep the previous tile's
    gradients, which are added to the row's sum again."""
    return StaleLanes.apply(input.double(), dim).to(input.dtype)


def stale_lanes_witness():
    return (normals(torch.float32, (4, 1300))[0].requires_grad_(),), {}


def doubled_tanh_argument(x):
    return math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)


def gelu(input, approximate="none"):
    x = input.double()
    share = doubled_tanh_argument(x).sigmoid() if approximate == "tanh" else torch.erfc(-x / math.sqrt(2)) / 2
    return (x * share).to(input.dtype)


def gelu_tanh_overflows(input, approximate="none"):
    """The fast tanh divides two float32 exponentials, which is inf / inf for inputs above 10."""
    if approximate != "tanh":
        return gelu(input, approximate)
    x = input.double()
    power = overflow(doubled_tanh_argument(x).exp())
    return (x * (power / (power + 1))).to(input.dtype)


def gelu_witness():
    return (torch.linspace(-12, 12, 49),), {"approximate": "tanh"}


def mish(input):
    x = input.double()
    return (x * torch.logaddexp(x, torch.zeros_like(x)).tanh()).to(input.dtype)


def mish_softplus_has_no_threshold(input):
    """Softplus is log(1 + exp(x)) for every x. Where exp overflows, tanh rescues the result but the gradient
    is 0 · inf."""
    x = input.double()
    return (x * overflow(x.exp()).log1p().tanh()).to(input.dtype)


def mish_witness():
    return (torch.linspace(-100, 100, 41).requires_grad_(),), {}


FAULTS = [
    fault(
        looped_softmax_pads_with_finite_minimum,
        softmax,
        "softmax",
        "float32",
        "https://github.com/ml-explore/mlx/pull/2213",
        [
            "the looped kernel, for more than 4096 entries along the last dimension (assumed size)",
            "a length that leaves spare lanes",
            "a row of -inf, or of float32's least number",
        ],
        looped_softmax_witness,
    ),
    fault(
        log_softmax_sums_stale_lanes,
        log_softmax,
        "log_softmax",
        "float32",
        "https://github.com/flagos-ai/FlagGems/pull/6251",
        [
            "the gradient (assumed)",
            "a length that is no multiple of the tile",
            "an earlier tile of 1024 whose values the lanes keep (assumed)",
        ],
        stale_lanes_witness,
    ),
    fault(
        gelu_tanh_overflows,
        gelu,
        "gelu",
        "float32",
        "https://github.com/huggingface/candle/pull/1408",
        ["the tanh formula (assumed)", "an input above 10"],
        gelu_witness,
        grad=False,
    ),
    fault(
        mish_softplus_has_no_threshold,
        mish,
        "mish",
        "float32",
        "https://github.com/tinygrad/tinygrad/pull/11564",
        ["the gradient, of Mish built on the report's softplus (assumed)", "an input above 88.7 (assumed threshold)"],
        mish_witness,
    ),
]
