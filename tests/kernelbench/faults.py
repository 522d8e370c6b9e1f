"""Mistakes that can be planted in any model. Each is made once, at the first operator that it fits."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel.reference.rules import EXACT
from accel.reference.tape import name_of_operator

FIRST_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "convolution": 0, "addmm": 1, "baddbmm": 1}
BIAS = {"addmm": 0, "convolution": 2}


def last_term(name, args, kwargs):
    if name in FIRST_FACTOR:
        factor = args[FIRST_FACTOR[name]] = args[FIRST_FACTOR[name]].clone()
        factor.select(1 if name == "convolution" else -1, -1).zero_()
        return True
    return False


def last_bias(name, args, kwargs):
    if name in BIAS and args[BIAS[name]] is not None:
        bias = args[BIAS[name]] = args[BIAS[name]].clone()
        bias[..., -1] = 0
        return True
    return False


def narrow_operands(name, args, kwargs):
    if name in FIRST_FACTOR:
        for i in (FIRST_FACTOR[name], FIRST_FACTOR[name] + 1):
            args[i] = args[i].half().to(args[i].dtype)
        return True
    return False


def tanh_gelu(name, args, kwargs):
    if name == "gelu":
        kwargs["approximate"] = "tanh"
        return True
    return False


def epsilon(name, args, kwargs):
    if name.endswith("_norm") and name.startswith(("native_", "cudnn_")):
        args[-1] *= 100
        return True
    return False


def last_tile(result):
    result.view(-1)[-16:] = 0


def two_percent(result):
    result *= 1.02


BEFORE = {each.__name__: each for each in (last_term, last_bias, narrow_operands, tanh_gelu, epsilon)}
AFTER = {each.__name__: each for each in (last_tile, two_percent)}


def kinds(dtype):
    return [name for name in (*BEFORE, *AFTER, "zeros") if name != "narrow_operands" or dtype == "float32"]


class Planting(TorchDispatchMode):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, args, kwargs = name_of_operator(operator), list(args), dict(kwargs or {})
        if self.kind in BEFORE and BEFORE[self.kind](name, args, kwargs):
            self.kind = None
        result = operator(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        computes = torch.is_tensor(first) and not operator.is_view and name not in (*EXACT, "unsafe_view")
        if (
            self.kind in AFTER
            and computes
            and first.is_floating_point()
            and first.numel() > 64
            and first.is_contiguous()
        ):
            AFTER[self.kind](first)
            self.kind = None
        return result


def fits(call, kind, operands):
    """Whether the call has an operator for this fault. A fused one may hide them all."""
    with torch.no_grad(), Planting(kind) as planting:
        call(*operands)
    return kind == "zeros" or planting.kind is None


def planted(call, kind):
    """`call` returns a tuple of results."""

    def faulty(*operands):
        with Planting(kind):
            first, *others = call(*operands)
        return (first * 0 if kind == "zeros" else first), *others

    return faulty
