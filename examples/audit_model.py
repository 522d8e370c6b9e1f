"""Audit and patch two real models, in inference and in a training step. It needs `pip install ".[examples]"`.

python examples/audit_model.py [DEVICE]
"""

import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import accel

MODELS = {"distilbert/distilbert-base-uncased": AutoModelForMaskedLM, "distilbert/distilgpt2": AutoModelForCausalLM}
TEXTS = [
    "A kernel that passes on three round sizes may still read past the end of a row on the fourth, and nobody hears.",
    "The second sentence is shorter, so it is padded.",
]


def loss_of(model, batch, *, training):
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    with torch.set_grad_enabled(training):
        loss = model.train(training)(**batch, labels=batch["input_ids"]).loss
    if training:
        loss.backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
    return loss.item()


def main(device="cpu"):
    passed = True
    for name, kind in MODELS.items():
        tokenizer, model = AutoTokenizer.from_pretrained(name), kind.from_pretrained(name).to(device)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
        for training in (False, True):
            with accel.audit() as report:
                loss = loss_of(model, batch, training=training)
            with accel.patch() as routing, accel.audit() as ours:
                patched = loss_of(model, batch, training=training)
            print(f"\n{name}, {'a training step' if training else 'inference'}: loss {loss:.5f}\n{report}")
            print(f"With our kernels: loss {patched:.5f}\n{routing}\n{str(ours).splitlines()[-1]}")
            passed = passed and report.ok and ours.ok
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
