"""Judge attention on what a real model feeds it: distilgpt2's queries, keys and values as it reads a text.

    pip install ".[examples]"
    python examples/real_attention.py

On a GPU it judges the Triton kernel, and on a CPU the torch backend. For a machine that cannot download the model,
`--save FILE` captures the tensors elsewhere and `--load FILE` reads them.
"""

import argparse

import torch
from safetensors.torch import load_file, save_file

import accel
import refimpl

# The opening of Jane Austen's "Pride and Prejudice" (1813), in the public domain.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood, this "
    "truth is so well fixed in the minds of the surrounding families, that he is considered as the rightful property "
    "of some one or other of their daughters."
)


def capture():
    """Each layer's projected tokens, and the gradient that the model's own loss sends back to its attention."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model, ids = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    qkv, attended = [], []
    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(lambda module, inputs, output: qkv.append(output.detach()))
        block.attn.c_proj.register_forward_pre_hook(lambda module, inputs: attended.append(inputs[0]))
    logits = model(torch.tensor([ids[:-1]])).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")
    gradients = torch.autograd.grad(loss, attended)
    return {"qkv": torch.cat(qkv), "gradient": torch.cat(gradients)}


def heads(tokens):
    """(layers, L, 768) as (layers, 12, L, 64): a strided view, as in the model."""
    return tokens.unflatten(-1, (12, 64)).transpose(1, 2)


def judge(attention, tensors, device, dtype):
    q, k, v = (heads(part).requires_grad_() for part in tensors["qkv"].to(device, dtype).chunk(3, -1))
    upstream = heads(tensors["gradient"].to(device, dtype))
    out = attention(q, k, v)
    gradients = torch.autograd.grad(out, (q, k, v), upstream)
    return {
        "output": refimpl.check(out, "sdpa", q, k, v, is_causal=True),
        "gradients": refimpl.check(gradients, "sdpa_backward", upstream, q, k, v, is_causal=True),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", metavar="FILE")
    parser.add_argument("--load", metavar="FILE")
    arguments = parser.parse_args()
    tensors = load_file(arguments.load) if arguments.load else capture()
    if arguments.save:
        save_file(tensors, arguments.save)
    device, backend = ("cuda", "triton") if torch.cuda.is_available() else ("cpu", "torch")

    def right(q, k, v):
        return accel.sdpa(q, k, v, is_causal=True, backend=backend)

    def without_last_key(q, k, v):
        return right(q, k[:, :, :-1], v[:, :, :-1])

    as_expected = True
    for attention, name, expected in ((right, backend, "pass"), (without_last_key, "ignoring the last key", "fail")):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            for part, verdict in judge(attention, tensors, device, dtype).items():
                print(f"{name} · {device} · {dtype} · {part} · {str(verdict).splitlines()[0]}")
                as_expected &= verdict.status == expected
    raise SystemExit(not as_expected)


if __name__ == "__main__":
    main()
