"""Training steps and decoding by the wall clock: eager torch beside `accel.patch`, `accel.optimize` and Liger.

    python examples/time_models.py [MODEL...]

It needs a GPU with 80 GB, and `transformers`. The weights are random, so nothing is downloaded. All of a model's
versions are timed in turns, since a host's speed drifts.
"""

import contextlib
import gc
import importlib
import importlib.util
import statistics
import sys
import time
from unittest import mock

import torch
import transformers

import accel

QUIET = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
TIED = {"tie_word_embeddings": True}
# The family, its settings, and a batch's shape.
MODELS = {
    "gpt2": ("gpt2", QUIET, (8, 1024)),
    "gpt2-dropout": ("gpt2", {}, (8, 1024)),
    "llama-1b": ("llama", LLAMA | TIED | {"num_attention_heads": 32, "num_key_value_heads": 8}, (4, 2048)),
    "qwen2-1.5b": ("qwen2", QWEN | TIED | {"num_attention_heads": 12, "num_key_value_heads": 2}, (4, 2048)),
}
TURNS, NEW_TOKENS = 9, 24


class Version:
    """One way to run a model, with its own weights and optimizer."""

    def __init__(self, name: str, config: transformers.PretrainedConfig) -> None:
        before = torch.cuda.memory_allocated()
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="sdpa", dtype=torch.bfloat16
            )
        self.block = accel.patch if name == "patch" else contextlib.nullcontext
        if name == "Liger":
            self.block = self.with_liger()
        if name == "optimize":
            accel.optimize(self.model)
        parameters = self.model.parameters()
        self.optimizer = (
            accel.optim.AdamW(parameters, 1e-5) if name == "patch" else torch.optim.AdamW(parameters, 1e-5, fused=True)
        )
        self.held = torch.cuda.memory_allocated() - before

    def with_liger(self):
        """Liger also rebinds names in the model's module, which must not reach the other versions."""
        module = sys.modules[type(self.model).__module__]
        plain = dict(vars(module))
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{self.model.config.model_type}")(model=self.model)
        changed = {name: x for name, x in vars(module).items() if plain.get(name) is not x}
        vars(module).update(plain)
        return lambda: mock.patch.multiple(module, **changed)

    def train(self, ids: torch.Tensor) -> None:
        with self.block():
            loss = self.model.train()(input_ids=ids, labels=ids).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def decode(self, ids: torch.Tensor) -> None:
        lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
        with self.block(), torch.no_grad():
            self.model.eval().generate(ids[:1, :128], do_sample=False, pad_token_id=0, **lengths)

    def peak(self, ids: torch.Tensor) -> float:
        """In GiB, of a step once the optimizer has its state, as if no other version were on the GPU."""
        others = torch.cuda.memory_allocated() - self.held
        self.train(ids)
        torch.cuda.reset_peak_memory_stats()
        self.train(ids)
        return (torch.cuda.max_memory_allocated() - others) / 2**30


def milliseconds(calls: dict, ids: torch.Tensor) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + TURNS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            call(ids)
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: 1e3 * statistics.median(each[1:]) for name, each in times.items()}


def compare(title: str) -> None:
    family, settings, shape = MODELS[title]
    config = transformers.AutoConfig.for_model(family, **settings)
    has_liger = family != "gpt2" and importlib.util.find_spec("liger_kernel")
    versions = {name: Version(name, config) for name in ["eager", "patch", "optimize", *["Liger"] * bool(has_liger)]}
    ids = torch.randint(config.vocab_size, shape, device="cuda")
    peaks = {name: each.peak(ids) for name, each in versions.items()}
    steps = milliseconds({name: each.train for name, each in versions.items()}, ids)
    decoding = milliseconds({name: each.decode for name, each in versions.items()}, ids)
    for name in versions:
        print(
            f"{title}, {name}: a step takes {steps[name]:.1f} ms ({steps['eager'] / steps[name]:.2f}x) "
            f"and {peaks[name]:.2f} GiB; decoding {decoding[name]:.0f} ms ({decoding['eager'] / decoding[name]:.2f}x)",
            flush=True,
        )


if __name__ == "__main__":
    for title in sys.argv[1:] or MODELS:
        compare(title)
        gc.collect()
