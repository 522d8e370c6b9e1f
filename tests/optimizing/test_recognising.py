"""What `accel.optimize` takes for one of our layers. On a CPU the layers then run as before."""

import copy
import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from optimizing.models import FAMILIES, Mix, Unseen, family
from torch import nn

import accel
import refimpl

WIDTH = 64


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.gain = formula, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.formula(x, self.gain)


def squares(x):
    return x.square().mean(-1, keepdim=True)


@pytest.mark.parametrize(
    ("formula", "what"),
    [
        (lambda x, w: x / (squares(x) + 3e-5).sqrt() * w, "rms_norm with eps=3e-05"),
        (lambda x, w: (F.rms_norm(x.float(), (WIDTH,), eps=1e-6) * (1 + w.float())).to(x.dtype), "of 1 + weight"),
        (lambda x, w: F.layer_norm(x, (WIDTH,), w), "layer_norm with eps=1e-05"),
    ],
)
def test_a_norm_is_known_by_what_it_computes(formula, what):
    assert what in accel.optimize(Norm(formula)).replaced[""]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: x / (squares(x).sqrt() + 1e-6) * w,
        lambda x, w: x * (squares(x) * WIDTH / (WIDTH - 1) + 1e-6).rsqrt() * w,
        lambda x, w: x * (squares(x).detach() + 1e-6).rsqrt() * w,
        lambda x, w: x * (squares(x) + 1e-6).rsqrt() * w.detach(),
        lambda x, w: (x * (squares(x) + 1e-6).rsqrt() * w).clamp(max=1e4),
        lambda x, w: x * (squares(x) + 1e-6).rsqrt() * w * 1.0001,
        lambda x, w: x * (squares(x) + torch.finfo(x.dtype).eps).rsqrt() * w,
        lambda x, w: x * (x.square().mean(-2, keepdim=True) + 1e-6).rsqrt() * w,
        lambda x, w: F.dropout(x * (squares(x) + 1e-6).rsqrt() * w, 0.1),
        lambda x, w: x * w,
    ],
)
def test_what_only_looks_like_a_norm_is_left_with_a_reason(formula):
    changes = accel.optimize(layer := Norm(formula))
    assert not changes.replaced and changes.left[""] in str(changes) and "forward" not in vars(layer)


class Gated(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.down, self.b, self.a = nn.Linear(96, WIDTH), nn.Linear(WIDTH, 96), nn.Linear(WIDTH, 96)

    def forward(self, x):
        return self.formula(self, x)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("formula", "what"),
    [
        (lambda m, x: m.down(m.b(x) * F.silu(m.a(x))), "swiglu"),
        (lambda m, x: m.down(F.gelu(m.b(x)) * m.a(x)), "geglu"),
        (lambda m, x: m.down(tanh_gelu(m.a(x)) * m.b(x)), "geglu with tanh"),
        (lambda m, x: m.down(F.mish(m.a(x)) * m.b(x)), None),
        (lambda m, x: m.down(F.silu(m.a(x)) * (m.b(x) + 1)), None),
        (lambda m, x: m.down(F.silu(m.a(x).clamp(max=500)) * m.b(x)), None),
        (lambda m, x: m.down(F.silu(m.a(x)) * m.b(2 * x)), None),
        (lambda m, x: m.down(F.silu(m.a(x)) * m.b(x)) + x, None),
        (lambda m, x: m.down(F.silu(m.a(x)) * m.b(x)).mul_(2), None),
        (lambda m, x: m.down(F.dropout(F.silu(m.a(x)) * m.b(x), 0.1, m.training)), None),
    ],
)
def test_a_gated_layer_is_known_by_what_it_computes(formula, what):
    changes = accel.optimize(Gated(formula))
    assert changes.replaced.get("") == what and bool(changes.left) == (what is None)


class Halves(nn.Module):
    def forward(self, x):
        return F.silu(x[..., :48]) * x[..., 48:]


def test_a_sequence_may_be_a_gated_layer():
    assert accel.optimize(nn.Sequential(nn.Linear(8, 96), Halves(), nn.Linear(48, 8))).replaced == {"": "swiglu"}
    changes = accel.optimize(nn.Sequential(nn.Linear(8, 96), nn.GELU(), nn.Linear(96, 8)))
    assert changes.replaced == {"1": "gelu"} and "not a SwiGLU" in changes.left[""]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_needs_no_patch_of_its_own(name):
    model = family(name)
    kinds = " ".join(accel.optimize(model).replaced.values())
    wanted = ["layer_norm", "gelu"] if name == "gpt2" else ["rms_norm", "glu", "rope"]
    assert all(word in kinds for word in [*wanted, "linear_cross_entropy"]), kinds
    assert ("scaled_dot_product_attention" in kinds) == (name != "gemma2"), kinds


def test_a_model_on_the_meta_device_is_recognised():
    with torch.device("meta"):
        model = Unseen()
    assert accel.optimize(model).replaced == accel.optimize(Unseen()).replaced != {}


def test_on_a_cpu_nothing_else_changes_and_undo_restores(tmp_path):
    model, ids = family("llama"), torch.randint(100, (2, 9))
    keys, state, calls = list(model.state_dict()), torch.get_rng_state(), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    changes = accel.optimize(model)
    assert not calls and torch.equal(state, torch.get_rng_state()) and list(model.state_dict()) == keys
    assert "logits_to_keep" in inspect.signature(model.forward).parameters
    optimized = model(ids, labels=ids).loss, model.generate(ids, max_new_tokens=3)
    assert calls and set(accel.optimize(model).left) == set(changes.replaced)
    model.save_pretrained(tmp_path)
    changes.undo()
    assert all("forward" not in vars(each) for each in model.modules())
    for plain in (model, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(optimized, (plain(ids, labels=ids).loss, plain.generate(ids, max_new_tokens=3)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(duplicate):
    accel.optimize(model := Unseen())
    other, ids = duplicate(model), torch.randint(100, (2, 9))
    other(ids, ids)[0].backward()
    assert all(x.grad is None for x in model.parameters()) and all(x.grad is not None for x in other.parameters())


def test_anothers_forward_is_left_and_a_later_wrapper_survives_undo():
    first, second = nn.RMSNorm(8), nn.RMSNorm(8)
    first.forward = torch.neg
    changes = accel.optimize(nn.Sequential(first, second))
    assert list(changes.replaced) == ["1"] and "something else" in changes.left["0"]
    ours = second.forward
    second.forward = lambda x: 2 * ours(x)
    changes.undo()
    torch.testing.assert_close(second(x := torch.randn(8)), 2 * F.rms_norm(x, (8,)))


def test_what_is_no_module_is_refused():
    with pytest.raises(refimpl.InvalidInput, match="model is a dict"):
        accel.optimize({})


def test_the_report_says_when_no_kernel_would_run():
    changes = accel.optimize(Unseen())
    assert "The model is on cpu, where each layer runs its own code" in str(changes)
    changes.undo()
    assert str(changes).endswith("undone.")


def test_other_sizes_may_exceed_or_equal_the_vocabulary():
    model = Unseen()
    model.positions = nn.Embedding(1000, 32)
    assert "last" in accel.optimize(model).replaced
    changes = accel.optimize(family("llama", vocab_size=48))
    assert "lm_head" in changes.replaced and not changes.left


def test_attention_that_is_left_has_its_reason():
    class WrittenOut(Mix):
        def forward(self, x):
            q, k, v = self.into(x).chunk(3, -1)
            return self.out((q @ k.mT).softmax(-1) @ v)

    left = accel.optimize(nn.ModuleList([WrittenOut(), nn.MultiheadAttention(8, 2), family("gemma2")])).left
    assert "call scaled_dot_product_attention" in left["0"] and "MultiheadAttention" in left["1"]
    assert "attn_implementation='sdpa'" in left["2.model.layers.0.self_attn"]
