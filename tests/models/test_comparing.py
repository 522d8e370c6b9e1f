"""`accel.compare`, on a small language model."""

import copy
import functools
import random
import runpy
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models.language import (
    IDS,
    WIDTH,
    Attention,
    Backward,
    Cache,
    Layer,
    Norm,
    fused_mlp,
    fused_norm,
    models,
    wrong_mlp,
    wrong_norm,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel
import refimpl
from accel.runtime.targets import find_named
from accel.validation.replay import replay
from accel.validation.settings import parse_settings


def named(report):
    return [each.module for each in report.failures]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_kernels_pass_and_wrong_ones_are_named_without_their_parents(dtype):
    right = {"layers__0__norm": fused_norm, "layers__1__mlp": fused_mlp}
    report = accel.compare(*models(dtype, **right), IDS, labels=IDS)
    assert report.ok and "layers.1.mlp" in report.passed and 0 < report.resolution < 0.05, str(report)
    assert report.unjudged == {"spare": "never called", "layers.1.mlp.act": report.unjudged["layers.1.mlp.act"]}
    report = accel.compare(*models(dtype, **right, layers__1__norm=wrong_norm, layers__0__mlp=wrong_mlp), IDS)
    assert (report.ok, named(report)) == (False, ["layers.0.mlp", "layers.1.norm"]), str(report)
    assert all(0 < each.resolution < 0.1 for each in report.failures)
    assert "FAIL  layers.1.norm · Norm" in str(report)


def test_a_parent_is_named_for_its_own_fault_beside_a_wrong_child():
    def layer(self, x, cache):
        x = x + self.attention(x, cache=cache, is_causal=True)[0]
        return x * 1.001 + self.dropout(self.norm(self.mlp(x)))

    def attention(self, x, **options):
        return Attention.forward(self, x, turn=-1, **options)

    changes = {"layers__0": layer, "layers__0__norm": wrong_norm, "layers__1__attention": attention}
    report = accel.compare(*models(**changes), IDS, labels=IDS)
    assert named(report) == ["layers.0.norm", "layers.0", "layers.1.attention"], str(report)


def test_a_child_is_not_blamed_for_the_options_that_its_parent_gives_it():
    def layer(self, x, cache):
        x = x + self.attention(x, cache=cache, is_causal=False)[0]
        return x + self.dropout(self.norm(self.mlp(x)))

    report = accel.compare(*models(layers__1=layer), IDS)
    assert named(report) == ["layers.1"], str(report)


def test_work_may_be_shared_with_a_child_in_another_way():
    def mlp(self, x):
        return -self.down(-self.act(self.gate(x)) * self.up(x)) + 2 * self.down.bias

    report = accel.compare(*models(layers__0__mlp=mlp), IDS)
    assert report.ok, str(report)


@pytest.mark.parametrize(("change", "wrong"), [(lambda gradient: gradient, []), (torch.ones_like, [""])])
def test_a_fused_loss_that_returns_no_logits_and_may_ignore_its_upstream_gradient(change, wrong):
    def fused(self, ids, labels):
        logits = self.hidden(ids, Cache()).flatten(0, 1) @ self.head.weight.T
        loss = (logits.logsumexp(-1) - logits.gather(1, labels.view(-1, 1))[:, 0]).mean()
        return {"loss": Backward.apply(loss, change), "logits": None}

    report = accel.compare(*models(root=fused), IDS, labels=IDS)
    assert named(report) == wrong and report.ok == (not wrong), str(report)
    assert "does not return them: out.logits" in str(report) and "head" in report.unjudged


def test_overwriting_is_a_fault_only_where_the_tensor_is_still_needed():
    def overwriting(self, x):
        def spoil(gradient):
            kept = gradient.clone()
            gradient.data.zero_()
            return kept

        return Backward.apply(Norm.forward(self, x), spoil)

    model, reference = models(layers__0__norm=overwriting)
    assert accel.compare(model.layers[0].norm, reference.layers[0].norm, torch.randn(9, WIDTH)).ok
    report = accel.compare(model, reference, IDS)
    assert named(report) == ["layers.0"] and "layers.0.norm overwrites the upstream" in str(report), str(report)


def test_nothing_is_changed():
    def meddling(self, x):
        self.calls = getattr(self, "calls", 0) + random.random()
        out = F.linear(x, self.weight, self.bias)
        self.weight.data.mul_(1 + 1e-7), x.data.add_(0)
        return out

    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.ReLU(inplace=True))
    model, x = copy.deepcopy(reference), torch.randn(40, 8, requires_grad=True)
    model[0].forward = types.MethodType(meddling, model[0])
    model[0].bias.grad = torch.ones(8)

    def state():
        tensors = [x for each in (model, reference) for x in (*each.parameters(), *each.buffers())]
        values = [(id(x), x.tolist(), x.grad is None or x.grad.tolist()) for x in (x, *tensors)]
        return values, [list(vars(x)) for x in model.modules()], torch.get_rng_state().tolist(), random.getstate()

    before = state()
    report = accel.compare(model, reference, x)
    assert state() == before and report.ok, str(report)


def test_different_parameters_are_no_fault_of_a_kernel():
    model, reference = models()
    model.layers[0].norm.weight.data += 1
    report = accel.compare(model, reference, IDS)
    assert (report.ok, report.differing) == (True, ["layers.0.norm.weight"]) and "no fault of a kernel" in str(report)


def test_dropout_hides_no_other_fault_and_is_never_one():
    model, reference = models(layers__0__mlp=wrong_mlp, layers__1__norm=fused_norm)
    for each in (*model.layers, *reference.layers):
        each.dropout.p = 0.3
    assert named(accel.compare(model, reference, IDS)) == ["layers.0.mlp"]
    model.layers[1].dropout.forward = lambda x: x * (torch.randn_like(x) > -0.52) / 0.7
    assert "it is random" in accel.compare(model, reference, IDS).undecided["layers.1.dropout"]
    report = accel.compare(model.layers[0].dropout, reference.layers[0].dropout.eval(), torch.randn(400))
    assert (report.status, report.undecided) == ("inconclusive", {"": "only one of the two is in training mode"})


def test_a_reference_without_float64_is_no_finding():
    class Outside(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.detach().numpy() * 2)

    report = accel.compare(nn.Sequential(nn.Tanh()), nn.Sequential(Outside()), torch.randn(400))
    assert (report.ok, report.failures) == (False, []) and "cannot run in float64" in report.undecided["0"]


def test_every_call_of_a_module_is_judged():
    class Thrice(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Softplus()

        def forward(self, x):
            return self.act(self.act(self.act(x) * 2) * 8)

    model = Thrice()
    model.act.forward = lambda x: F.softplus(x).clamp(max=10)
    (failure,) = accel.compare(model, Thrice(), torch.linspace(-1, 1, 400)).failures
    assert failure.module == "act" and "in call 3 of 3" in str(failure)


@pytest.mark.parametrize("block", [lambda: torch.autocast("cpu"), torch.no_grad, torch.inference_mode])
def test_the_callers_modes_apply(block):
    pair = models(layers__0__mlp=wrong_mlp, layers__1__mlp=fused_mlp, layers__1__norm=wrong_norm)
    with block():
        report = accel.compare(*pair, IDS.clone(), labels=IDS)
        assert named(report) == ["layers.0.mlp"] * torch.is_grad_enabled() + ["layers.1.norm"], str(report)


def test_checkpointing_and_a_closure_over_a_parameter():
    model, reference = models(layers__1=lambda self, *args: checkpoint(Layer.forward, self, *args, use_reentrant=False))
    weight = model.layers[1].norm.weight
    model.layers[1].norm.forward = lambda x: F.rms_norm(x, (WIDTH,), weight, 1e-6) * (1 + 1e-7)
    report = accel.compare(model, reference, IDS)
    assert report.ok, str(report)


def test_compiled_code_is_judged_as_it_is_compiled():
    def careless(graph, _):
        return lambda *args: [x * 1.01 for x in graph(*args)]

    model, reference = (each.layers[0] for each in models())
    x = torch.randn(2, 9, WIDTH)
    assert accel.compare(torch.compile(model.mlp, backend="aot_eager"), reference.mlp, x).ok
    model.mlp = torch.compile(model.mlp, backend=careless)
    report = accel.compare(model, reference, x, None)
    assert named(report) == ["mlp"] and "wrong when compiled" in str(report), str(report)


def test_one_wrong_row_of_a_large_result_is_found():
    model, reference, x = nn.Tanh(), nn.Tanh(), torch.randn(3, 500, 100)
    model.forward = lambda x: x.tanh().index_put(
        (torch.tensor(1), torch.tensor(333), torch.tensor(7)), torch.tensor(2.0)
    )
    assert "out[1, 333, 7] is 2" in str(accel.compare(model, reference, x))


def test_a_saved_case_replays():
    Path("nets.py").write_text(
        f"import runpy\nmade = runpy.run_path({__file__!r})\n"
        "wrong = lambda self, x, **options: made['Attention'].forward(self, x, turn=2, **options)\n"
        "model, reference = made['models'](layers__1__attention=wrong, layers__0__mlp=made['wrong_mlp'])\n"
    )
    made, settings = runpy.run_path("nets.py"), parse_settings(isolate=False)
    failures = accel.compare(made["model"], made["reference"], IDS, labels=IDS).failures
    assert len(failures) == 2
    for failure in failures:
        ours, theirs = (f"nets.py:{name}.{failure.module}" for name in ("model", "reference"))
        outcomes = [replay(failure.path, each, None, [], settings, print, theirs)[2] for each in (ours, theirs)]
        assert [each.status for each in outcomes] == ["fail", "pass"], outcomes


@pytest.mark.parametrize(
    ("model", "argument", "message"),
    [
        (F.relu, torch.ones(4), "must be a torch.nn.Module"),
        (nn.Linear(4, 4, bias=False), torch.ones(4), "only the reference has bias"),
        (nn.Linear(4, 5), torch.ones(4), r"shape \(5, 4\) in the model"),
        (nn.Linear(4, 4).bfloat16(), torch.ones(4), "the model's dtype"),
        (nn.Linear(4, 4, device="meta"), torch.ones(4), "must be a dense tensor"),
        (nn.Linear(4, 4), torch.ones(5), "raised RuntimeError on these inputs"),
    ],
)
def test_bad_input_gets_one_message(model, argument, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        accel.compare(model, nn.Linear(4, 4), argument)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_mask_of_the_lowest_number_hides_no_row_from_the_verdict(dtype):
    def eager(self, x, cache, is_causal, leak=0):
        q, k, v = self.qkv(x).chunk(3, -1)
        cache.keys.append(k)
        mask = torch.full((12, 12), torch.finfo(dtype).min, dtype=dtype).triu(1 + leak)
        return self.out((q.roll(1, -1) @ k.mT * WIDTH**-0.5 + mask).softmax(-1) @ v), None

    reference, model = models(dtype, layers__0__attention=eager)
    report = accel.compare(model, reference, IDS)
    assert report.ok and "no evidence" not in str(report), str(report)
    model.layers[0].attention.forward = types.MethodType(functools.partial(eager, leak=1), model.layers[0].attention)
    assert named(accel.compare(model, reference, IDS)) == ["layers.0.attention"]


def test_a_reentrant_checkpoint_is_refused():
    model, reference = models(layers__1=lambda self, *args: checkpoint(Layer.forward, self, *args, use_reentrant=True))
    with pytest.raises(refimpl.InvalidInput, match="use_reentrant=False"):
        accel.compare(model, reference, IDS)


def test_the_usual_mistakes_in_setting_two_models_up():
    model, reference = models()
    with pytest.raises(refimpl.InvalidInput, match=r"not copy\.copy"):
        accel.compare(copy.copy(reference), reference, IDS)
    with pytest.raises(refimpl.InvalidInput, match=r"unpack a batch with \* or \*\*"):
        accel.compare(model, reference, {"ids": IDS})
    text = str(accel.compare(model.eval(), reference, IDS))
    assert "Only the reference is in training mode" in text and "may have run no other kernel" in text


def test_a_script_is_imported_only_as_far_as_its_comparison():
    Path("training.py").write_text(
        "import accel, torch\nmodel, reference = (torch.nn.Sequential(torch.nn.Tanh()) for _ in range(2))\n"
        "assert not accel.compare(model, reference, torch.ones(4))\n"
    )
    assert isinstance(find_named("training.py:model.0"), nn.Tanh)
    with pytest.raises(refimpl.InvalidInput, match=r"unknown submodule 'layers\[0\]' in training.py:model.*layers\.0"):
        find_named("training.py:model.layers[0]")
