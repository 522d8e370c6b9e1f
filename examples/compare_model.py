"""Plant faults in a real model, and let `accel.compare` name them. It needs `pip install ".[examples]"`.

python examples/compare_model.py [DEVICE] [DTYPE...]
"""

import copy
import sys
import time
import types

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import accel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "My loss diverges with the fused kernels, and I would like to know which of them is to blame."


def fused_norm(self, x):
    """Right, with other roundings than the reference's."""
    return F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.variance_epsilon).to(x.dtype)


def wrong_norm(self, x):
    """Leaves the last tile of 64 columns out of the mean."""
    wide = x.float()
    return self.weight * (wide * torch.rsqrt(wide[..., :-64].square().mean(-1, True) + self.variance_epsilon)).to(
        x.dtype
    )


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, is_right):
        ctx.save_for_backward(gate, up)
        ctx.is_right = is_right
        return (F.silu(gate.float()) * up).to(gate.dtype)

    @staticmethod
    def backward(ctx, dy):
        gate, up = (x.float() for x in ctx.saved_tensors)
        sigmoid = gate.sigmoid()
        slope = sigmoid * (1 + gate * (1 - sigmoid)) if ctx.is_right else sigmoid
        return (dy * up * slope).to(dy.dtype), (dy * gate * sigmoid).to(dy.dtype), None


def fused_mlp(self, x):
    return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x), True))


def wrong_mlp(self, x):
    """Its backward lacks a term of SiLU's derivative."""
    return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x), False))


def variants(reference):
    """Each with the forwards that it replaces, and the modules that are then wrong."""
    names = [name for name, _ in reference.named_modules()]
    right = {name: fused_norm for name in names if name.endswith("norm")}
    right |= {name: fused_mlp for name in names if name.endswith("mlp")}
    depth = reference.config.num_hidden_layers
    wrong = {f"model.layers.{depth // 4}.input_layernorm": wrong_norm, f"model.layers.{2 * depth // 3}.mlp": wrong_mlp}
    yield "unchanged", {}, []
    yield "right kernels in every layer, but for two", right | wrong, list(wrong)


def check(reference, ids):
    passed = True
    for title, forwards, wrong in variants(reference):
        model = copy.deepcopy(reference)
        for name, forward in forwards.items():
            module = model.get_submodule(name)
            module.forward = types.MethodType(forward, module)
        start = time.perf_counter()
        report = accel.compare(model, reference, ids, labels=ids)
        print(f"\n{reference.dtype}, {title}: {time.perf_counter() - start:.0f} s\n{report}", flush=True)
        passed &= [each.module for each in report.failures] == wrong and report.ok == (not wrong)
    return passed


def main(device="cpu", *dtypes):
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(device)
    models = (AutoModelForCausalLM.from_pretrained(NAME, dtype=each) for each in dtypes or ("float32", "bfloat16"))
    passed = [check(each.to(device), ids) for each in models]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
