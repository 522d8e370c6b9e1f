"""A small language model with a cache, tied weights and a loss, and right and wrong kernels for it."""

import copy
import types

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WORDS = 32, 50
IDS = torch.randint(WORDS, (2, 12), generator=torch.Generator().manual_seed(0))


class Cache:
    def __init__(self):
        self.keys = []


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return self.weight * (x.float() * torch.rsqrt(x.float().square().mean(-1, True) + 1e-6)).to(x.dtype)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache=None, is_causal=True, turn=1):
        q, k, v = self.qkv(x).chunk(3, -1)
        q = q.roll(turn, -1)
        if cache is not None:
            cache.keys.append(k)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)), None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.mlp, self.dropout = Attention(), Norm(), Mlp(), nn.Dropout(0.0)

    def forward(self, x, cache):
        x = x + self.attention(x, cache=cache, is_causal=True)[0]
        return x + self.dropout(self.norm(self.mlp(x)))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Layer(), Layer()])
        self.head, self.spare = nn.Linear(WIDTH, WORDS, bias=False), nn.Tanh()
        self.head.weight = self.embedding.weight

    def hidden(self, ids, cache):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, cache)
        return x * 0.1

    def forward(self, ids, labels=None):
        logits = self.head(self.hidden(ids, cache := Cache()))
        loss = {} if labels is None else {"loss": F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())}
        return loss | {"logits": logits, "cache": cache}


class Backward(torch.autograd.Function):
    """Passes a tensor on, and changes its gradient."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def fused_norm(self, x, eps=1e-6):
    return F.rms_norm(x.float(), (WIDTH,), self.weight.float(), eps).to(x.dtype)


def wrong_norm(self, x):
    return fused_norm(self, x, 1e-2)


def fused_mlp(self, x, change=lambda gradient: gradient):
    gate = Backward.apply(self.gate(x), change).float()
    return self.down((gate * gate.sigmoid() * self.up(x)).to(x.dtype))


def wrong_mlp(self, x):
    return fused_mlp(self, x, lambda gradient: gradient * 0.9)


def models(dtype=torch.float32, **forwards):
    """A patched model and its reference. Two underscores in a keyword stand for a dot."""
    torch.manual_seed(0)
    reference = Language().to(dtype)
    model = copy.deepcopy(reference)
    for name, forward in forwards.items():
        module = model.get_submodule(name.replace("__", ".").removeprefix("root"))
        module.forward = types.MethodType(forward, module)
    return model, reference
