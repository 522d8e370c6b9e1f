"""Small language models: Hugging Face's families, and one that shares no code with them."""

import torch
import torch.nn.functional as F
from torch import nn

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "phi3", "gpt2")


def family(name, **more):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 200}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if name == "gpt2":
        sizes |= {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "n_positions": 32}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    torch.manual_seed(0)
    # torch's attention has no soft cap, which Gemma 2 needs.
    config = transformers.AutoConfig.for_model(name, **sizes | more)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager" if name == "gemma2" else "sdpa"
    )


def spin(x, c, s):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1) * s[:, None] + x * c[:, None]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.g = nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        return x / (x.square().sum(-1, keepdim=True) / 32 + 1e-4).sqrt() * self.g


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, c, s):
        q, k, v = self.into(x).view(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(spin(q, c, s), spin(k, c, s), v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Widen(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.back, self.drop = nn.Linear(32, 80), nn.Linear(40, 32), nn.Dropout(0.0)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return self.drop(self.back(value * gate * gate.sigmoid()))


class Unseen(nn.Module):
    """Its tables' halves differ, and its loss drops the last token."""

    def __init__(self):
        super().__init__()
        self.words, self.last = nn.Embedding(200, 32), nn.Linear(32, 200)
        self.before, self.mix, self.between, self.widen = Scale(), Mix(), nn.LayerNorm(32), Widen()
        self.register_buffer("tables", torch.rand(2, 2, 32, 16))

    def forward(self, ids, labels=None, use=None):
        x = self.words(ids)
        x = x + self.mix(self.before(x), *self.tables[:, :, : ids.shape[1]])
        logits = self.last(x + self.widen(self.between(x)))
        if labels is None:
            return use(logits) if use else logits
        return F.cross_entropy(logits[:, :-1].reshape(-1, 200), labels[:, 1:].flatten(), label_smoothing=0.1), logits
