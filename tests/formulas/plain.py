"""Each operator as a user would write it in torch, leaving open what the operator leaves open."""

import math

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from accel.core.discovery import torch_function
from accel.core.placement import with_torch_dtypes
from accel.scoring.entries import EAGER


class AnyOrderOfTies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{name: x for name, x in (kwargs or {}).items() if name != "stable"})


def sparsify(x, **options):
    with AnyOrderOfTies():
        return EAGER["sparsify_2_4"](x, **options)


def multi_head(
    query, key, value, width, heads, weight, bias, proj_weight, proj_bias, *, mask, mask_type, lengths, **options
):
    layers = zip((query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (F.linear(*layer).unflatten(-1, (heads, -1)).transpose(1, 2) for layer in layers)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if lengths is not None:
        mask, mask_type = torch.arange(key.shape[1]) >= lengths[:, None], 1
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -math.inf)
    p = scores.softmax(-1)
    has_weights = options["need_weights"] and query.numel()  # torch's layer has none for an empty input
    weights = (p.mean(1) if options["average_attn_weights"] else p) if has_weights else None
    return F.linear((p @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias), weights


def quantize(x, format, **options):
    """With a scale for each row, or as MXFP4 has them."""
    x = x.float()
    if format == "mxfp4":
        blocks = x.unflatten(-1, (-1, 32))
        scales = torch.exp2(blocks.abs().amax(-1).clamp(min=2**-125).frexp().exponent - 3.0)
        scaled = (blocks / scales[..., None]).flatten(-2)
        size = scaled.abs().clamp(max=6)
        codes = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round()
        return (codes + 8 * (scaled < 0)).to(torch.uint8), scales.to(torch.float8_e8m0fnu)
    largest = 127 if format == "int8" else 448
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
    scaled = (x / scales).clamp(-largest, largest)
    return scaled.round().to(torch.int8) if format == "int8" else scaled.to(torch.float8_e4m3fn), scales


WRITTEN = {"quantize": quantize, "sparsify_2_4": sparsify, "multi_head_attention": multi_head}


def without_padding(results, arguments):
    """The rows past a sequence's length may hold anything."""
    if (lengths := arguments.get("lengths")) is None:
        return results

    def cleared(y):
        is_real = torch.arange(y.shape[-2])[:, None] < lengths.view(-1, *[1] * (y.ndim - 1))
        return torch.where(is_real, y, 0)

    return tuple(None if y is None else cleared(y) for y in results)


def by_autograd(formula, operator):
    names = [name for name in operator.required if name in operator.spec.operands]

    def backward(upstream, *args, **kwargs):
        with torch.enable_grad():
            given = dict(zip(operator.required, args))
            leaves = {name: given[name].detach().requires_grad_() for name in names}
            return torch.autograd.grad(formula(*(given | leaves).values(), **kwargs), list(leaves.values()), upstream)

    return backward


def formula_for(operator, options):
    """torch's own function if it has every option, and else the operator written out."""
    if operator.is_backward:
        return by_autograd(formula_for(operator.forward, options), operator.forward)
    own = None if operator.spec.in_place else torch_function(operator)
    has_all = own and operator.spec.family not in ("multi_head", "varlen", "quantized", "sparsity", "grouped")
    has_all = has_all and operator.name != "scaled_mm"
    written = WRITTEN.get(operator.name) or EAGER.get(operator.name, own)
    formula = own if has_all and set(options) <= set(operator.torch_options) else written
    defaults = {} if formula is own else {name: operator.defaults[name] for name in operator.kernel_options}
    defaults |= {"dim": -1} if "softmax" in operator.name else {}  # without one, torch takes the first of three
    defaults |= {"return_complex": True} if "return_complex" in operator.defaults else {}
    return lambda *args, **kwargs: without_padding(
        formula(*args, **with_torch_dtypes(operator, defaults | kwargs)), kwargs
    )
