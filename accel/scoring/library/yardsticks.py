"""Each operator written plainly in the storage type: the yardstick of the "twice the eager error" rule."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.torch.optimizers import adagrad_formula, adam_formula
from accel.scoring.entries import EAGER
from refimpl.ops.attention.reference import Rules
from refimpl.ops.multi_head.reference import head_scale, join_heads, split_heads, thirds
from refimpl.ops.optimizers.reference import Settings
from refimpl.ops.varlen.reference import Packing


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    s = q @ k.mT * rules.scale_for(q.shape[-1])
    s = s if rules.softcap is None else rules.softcap * torch.tanh(s / rules.softcap)
    first, last = rules.band(q.shape[-2], k.shape[-2])
    s = s.masked_fill(~torch.ones(s.shape[-2:], dtype=torch.bool).tril(last).triu(first), -torch.inf)
    if mask is not None:
        s = torch.where(mask, s, -torch.inf) if mask.dtype == torch.bool else s + mask
    s = s.to(torch.promote_types(q.dtype, torch.float32))
    if rules.sinks is not None:
        sinks = torch.as_tensor(rules.sinks).reshape((-1, 1, 1) if s.ndim > 2 else (1, 1))
        s = torch.cat([s, sinks.to(s.dtype).expand(*s.shape[:-1], 1)], -1)
    empty = (s == -torch.inf).all(-1, keepdim=True)
    p = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).to(q.dtype)
    return p if rules.sinks is None else p[..., :-1], s.detach().logsumexp(-1)


def _attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Any:
    rules = Rules(**options)
    if rules.enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
    if rules.sinks is not None:  # the values alone may have all the heads
        q = q.expand(*torch.broadcast_shapes(q.shape[:-2], v.shape[:-2]), -1, -1)
    p, lse = _weights(q, k, attn_mask, rules)
    out = p @ v
    return (out, lse.expand(out.shape[:-1])) if rules.return_lse else out


def _varlen(query: Tensor, key: Tensor, value: Tensor, *positions: Any, sinks: Any = None, **options: Any) -> Any:
    def plain(x: Any) -> Any:
        return x.numpy() if isinstance(x, Tensor) else x

    packing = Packing(*map(plain, positions), **{name: plain(x) for name, x in options.items()} | {"sinks": sinks})
    parts = [
        _attention(
            *(x.transpose(0, 1) for x in (query[rows], key[keys], value[keys])), return_lse=True, **packing.options
        )
        for rows, keys in packing.sequences(key.shape)
    ]
    out, lse = (torch.cat(each, 1) for each in zip(*parts))
    return (out.transpose(0, 1), lse) if packing.return_lse else out.transpose(0, 1)


def _transform(qkv: Tensor, bias: Tensor, heads: int, lengths: Tensor | None) -> Any:
    q, k, v = (split_heads(x, heads) for x in thirds(qkv + bias, -1))
    return q * head_scale(q), k, v


def _multi_head(*operands: Any, mask: Any, mask_type: int | None, lengths: Any, **options: bool) -> Any:
    *tokens, _, heads, weight, bias, proj_weight, proj_bias = operands
    q, k, v = (split_heads(F.linear(*layer), heads) for layer in zip(tokens, thirds(weight, 0), thirds(bias, 0)))
    if lengths is not None:
        mask, mask_type = torch.arange(q.shape[2]) >= lengths[:, None], 1
    p, _ = _weights(q, k, None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0, Rules())
    weights = (p.mean(1) if options["average_attn_weights"] else p) if options["need_weights"] else None
    return F.linear(join_heads(p @ v), proj_weight, proj_bias), weights


def _stepper(formula: Callable[..., list[Tensor]], **fixed: Any) -> Callable[..., None]:
    def step(*lists: list[Tensor], **options: Any) -> None:
        s = Settings(**options, **fixed)
        if s.skips:
            return
        for p, g, *state, t in zip(*(members for members in lists if members)):
            g = g if s.grad_scale is None else g.div_(s.grad_scale)
            g = (-g if s.maximize else g) + (0 if s.decoupled else s.weight_decay) * p
            for old, new in zip((p, *state), formula(s, t.double(), p, g, *state)):
                old.copy_(new)

    return step


EAGER |= {
    "scaled_dot_product_attention": _attention,
    "varlen_attention": _varlen,
    "transform_bias_rescale_qkv": _transform,
    "multi_head_attention": _multi_head,
    "fused_adam": _stepper(adam_formula),
    "fused_adamw": _stepper(adam_formula, decoupled=True),
    "fused_adagrad": _stepper(adagrad_formula),
}
