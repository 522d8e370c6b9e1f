"""`patch` and `audit` on Hugging Face's architectures, with the backward inside the block."""

import contextlib
import faulthandler
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import accel
from accel.models import rebinding

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_A_CPU = [pytest.mark.slow] * (DEVICE == "cpu")
SIZE = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 2048}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, vocab_size=2048)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZE, num_key_value_heads=2, intermediate_size=1024)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZE, intermediate_size=4096)),
}


@pytest.fixture(autouse=True)
def no_hang():
    """A deadlock in autograd's thread cannot be interrupted."""
    faulthandler.dump_traceback_later(240, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


def step(name, dtype, use, *blocks):
    """The loss, all the gradients, and each block's report."""
    torch.manual_seed(0)
    model = MODELS[name]().to(DEVICE, torch.float32 if use == "autocast" else dtype).train()
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Dropout)):
        layer.p = 0.0
    if use == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(2048, (2, 256 if DEVICE == "cuda" else 16), device=DEVICE)
    with contextlib.ExitStack() as stack:
        reports = [stack.enter_context(block()) for block in blocks]
        with torch.autocast(DEVICE, dtype, enabled=use == "autocast"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
    return loss.item(), torch.cat([p.grad.float().flatten() for p in model.parameters()]), *reports


@pytest.mark.parametrize("use", ["plain", *(pytest.param(x, marks=ON_A_CPU) for x in ("autocast", "checkpointing"))])
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_under_patch_and_audit(name, use):
    loss, gradients = step(name, torch.bfloat16, use)
    ours, our_gradients, routing = step(name, torch.bfloat16, use, accel.patch)
    assert ours == pytest.approx(loss, rel=1e-2) and (our_gradients - gradients).norm() < 0.03 * gradients.norm()
    assert routing.routed == routing.calls > 0, str(routing)
    if use != "checkpointing":
        *_, both, report = step(name, torch.bfloat16, use, accel.patch, accel.audit)
        assert report.ok and report.calls == both.calls == routing.calls, str(report)
        assert report.judged == 2 * report.calls and 0 < report.unjudged_share < 1, str(report)


@pytest.mark.parametrize("use", ["plain", *(pytest.param(x, marks=ON_A_CPU) for x in ("autocast", "optimized"))])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_step_is_the_same_once_the_patch_has_stopped_looking(name, use, monkeypatch):
    monkeypatch.setattr(rebinding, "BEFORE_REBINDING", 50)  # these models are short
    model = MODELS[name]().to(DEVICE, torch.float32 if use == "autocast" else torch.bfloat16).eval()
    if use == "optimized":
        accel.optimize(model)
    ids, runs = torch.randint(2048, (2, 256 if DEVICE == "cuda" else 8), device=DEVICE), []
    for _ in range(4):
        with accel.patch() as routing, torch.autocast(DEVICE, torch.bfloat16, enabled=use == "autocast"):
            loss = model(ids, labels=ids, use_cache=False).loss
            is_looking = torch.overrides.has_torch_function_unary(ids)
        runs.append((routing.calls, routing.routed, loss.item()))
    assert len(set(runs)) == 1 and routing.routed > 0 and (use == "optimized" or not is_looking)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compare_names_the_faults_planted_in_smollm2(dtype):
    """It downloads the model."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "compare_model.py"))
    assert example["main"](DEVICE, dtype) == 0
