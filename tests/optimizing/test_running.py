"""Optimised models with our kernels at work, however small the layers, on the GPU or in Triton's interpreter."""

import contextlib
import copy
import sys
from unittest import mock

import pytest
import torch
from optimizing.models import FAMILIES, Unseen, family
from support import run_on_triton
from torch.distributed import HashStore, destroy_process_group, init_process_group
from torch.distributed.fsdp import fully_shard

import accel
import refimpl
from accel.optimizing import attention, feed_forward, heads, norms, replacement


@contextlib.contextmanager
def at_any_size():
    with contextlib.ExitStack() as stack:
        settings = [(each, "FEW_ELEMENTS", 0) for each in (attention, feed_forward, norms)]
        for module, name, value in [*settings, (heads, "FEWEST_LOGITS", 0), (attention, "_FEWEST_QUERIES", 0)]:
            stack.enter_context(mock.patch.object(module, name, value))
        stack.enter_context(mock.patch.object(replacement, "is_on_gpu", lambda x: True))
        yield


def pair(model):
    accel.optimize(optimized := copy.deepcopy(model))
    return optimized, model


def nodes(loss):
    found, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {node.name().removesuffix("Backward") for node in found}


def assert_same_step(models, step, ours=(), tolerance=1e-4):
    losses = [step(each) for each in models]
    assert nodes(losses[0]) >= set(ours), nodes(losses[0])
    torch.testing.assert_close(*losses, rtol=tolerance, atol=0)
    for loss in losses:
        loss.backward()
    for (name, mine), theirs in zip(models[0].named_parameters(), models[1].parameters()):
        if theirs.requires_grad:
            found = getattr(mine.grad, "full_tensor", lambda: mine.grad)()  # noqa: B023
            assert (found - theirs.grad).norm() <= tolerance * theirs.grad.norm() + 1e-7, name
    for each in models:
        each.zero_grad()


def ids():
    return torch.arange(18).view(2, 9) * 7 % 100


def own_loss(model):
    return model(ids(), labels=ids()).loss


@at_any_size()
def every_family():
    for name in FAMILIES:
        kinds = ["norm", "linear_cross_entropy", *(["activation"] if name == "gpt2" else ["gated", "rope"])]
        assert_same_step(pair(family(name)), own_loss, kinds)


@at_any_size()
def an_unseen_model():
    assert_same_step(pair(Unseen()), lambda m: m(ids(), ids())[0], ["norm", "gated", "rope", "linear_cross_entropy"])


@at_any_size()
def checkpointing_and_autocast():
    for is_reentrant in (False, True):
        models = pair(family("llama"))
        models[0].gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        assert_same_step(models, own_loss)
    with torch.autocast(ids().device.type, torch.float16, cache_enabled=False):
        assert_same_step(pair(family("llama")), own_loss, ["norm", "gated", "rope", "linear_cross_entropy"], 1e-2)


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.out_features = base.requires_grad_(False), base.out_features
        self.a, self.b = torch.nn.Linear(base.in_features, 2), torch.nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@at_any_size()
def adapters_before_or_after():
    def adapted(model):
        torch.manual_seed(1)
        model.lm_head.requires_grad_(False)
        for layer in model.model.layers:
            layer.mlp.gate_proj, layer.self_attn.q_proj = Adapter(layer.mlp.gate_proj), Adapter(layer.self_attn.q_proj)
        return model

    for models in (pair(adapted(family("llama"))), [*map(adapted, pair(family("llama")))]):
        assert_same_step(models, own_loss, ["gated", "rope", "linear_cross_entropy"])


@at_any_size()
def sharding():
    init_process_group("nccl" if torch.cuda.is_available() else "gloo", store=HashStore(), rank=0, world_size=1)
    for has_own_group in (False, True):
        models = pair(family("llama"))
        for each in [*models[0].model.layers, *[models[0].lm_head] * has_own_group, models[0]]:
            fully_shard(each)
        assert_same_step(models, own_loss, ["norm", "gated", *["linear_cross_entropy"] * (not has_own_group)])
    destroy_process_group()


@at_any_size()
def compiling():
    models = pair(Unseen())
    models[0].compile(backend="aot_eager", fullgraph=True)
    assert_same_step(models, lambda m: m(ids(), ids())[0])


class OwnLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().sum()

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


@at_any_size()
def logits_on_demand():
    models = pair(Unseen())
    assert type(models[0](ids())) is torch.Tensor
    for use in (
        OwnLoss.apply,
        lambda z: (z.float() / 3).mul_(2)[..., :5].exp().sum(),
        lambda z: torch.cat([z, z]).std(),
    ):
        assert_same_step(models, lambda m, use=use: m(ids(), use=use))
    assert_same_step(models, lambda m: (lambda loss, z: loss + z.square().mean())(*m(ids(), ids())))
    loss, logits = models[0](ids(), ids())
    assert logits.shape == (2, 9, 200) and not logits.recipe.source.made
    loss.backward()
    torch.optim.SGD(models[0].parameters(), 0.1).step()
    with pytest.raises(refimpl.InvalidInput, match="before the optimizer's step"):
        logits.argmax(-1)


@at_any_size()
def hooks_see_real_tensors():
    models, seen = pair(family("llama")), []
    for each in (models[0].lm_head, models[0].model.layers[0].mlp.act_fn):
        each.register_forward_hook(lambda module, args, out: seen.append(type(out)))
    assert_same_step(models, own_loss)
    assert seen == [torch.Tensor] * 2


@at_any_size()
def the_rotation_is_not_shown_to_the_mode():
    """Each shape or stride that it read would cost the host microseconds, and a training step waits for the host."""
    model, mode = pair(family("llama", num_hidden_layers=1))[0].to(ids().device), attention._OurAttention
    with mock.patch.object(mode, "__torch_function__", autospec=True, side_effect=mode.__torch_function__) as seen:
        own_loss(model)
    functions = [each.args[1] for each in seen.call_args_list]
    assert torch.nn.functional.scaled_dot_product_attention in functions
    assert torch.Tensor.data_ptr not in functions and len(functions) < 50


@at_any_size()
def compared_with_the_original():
    report = accel.compare(*pair(family("llama", num_hidden_layers=1)), ids(), labels=ids())
    assert report.ok, report


CHECKS = [every_family, an_unseen_model, checkpointing_and_autocast, adapters_before_or_after, sharding, compiling]
CHECKS += [logits_on_demand, hooks_see_real_tensors, the_rotation_is_not_shown_to_the_mode, compared_with_the_original]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
@pytest.mark.parametrize("check", CHECKS)
def test_an_optimised_model(check):
    run_on_triton(check)
