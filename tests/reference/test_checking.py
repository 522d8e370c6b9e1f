"""`accel.check`: sampled rounding passes honest kernels that were written another way, and fails wrong ones."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference.layers import wide, with_gradients
from torch import nn

import accel
import refimpl
from accel.reference import checking

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def mlp(x, gate, up, down, activation=F.silu):
    return (activation(x @ gate.T) * (x @ up.T)) @ down.T


@DTYPES
def test_a_wide_mlp_keeps_its_resolution(dtype):
    shapes = (4, 512), (704, 512), (704, 512), (512, 704)
    args = [(torch.randn(shape) / (1 if i == 0 else math.sqrt(shape[1]))).to(dtype) for i, shape in enumerate(shapes)]
    for honest in (mlp, wide(mlp)):
        verdict = accel.check(honest(*args), mlp, *args)
        assert verdict.ok and verdict.method == "sampled", verdict
        assert verdict.resolution < {torch.float32: 2e-5, torch.bfloat16: 0.02, torch.float16: 0.003}[dtype]
    assert accel.check(mlp(*args, F.gelu), mlp, *args).status == "fail"
    assert accel.check(wide(mlp)(*args) * 1.03, mlp, *args).status == "fail"


def test_a_references_own_casts_say_how_finely_a_kernel_computes():
    def norm(x, w):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w

    x, w = torch.randn(64, 256).bfloat16(), torch.randn(256).bfloat16()
    assert accel.check(norm(x, w), norm, x, w).ok and accel.check(wide(norm)(x, w), norm, x, w).ok
    verdict = accel.check(norm(x, w), wide(norm), x, w)
    assert verdict.status == "fail" and "narrow_intermediates" in str(verdict), verdict
    assert accel.check(norm(x, w), wide(norm), x, w, allow=["narrow_intermediates"]).ok


def test_the_reference_sees_the_dtype_that_it_was_given():
    x = (torch.randn(32, 64) / 30).bfloat16()

    def reference(x):
        return x / (x.abs() + torch.finfo(x.dtype).eps)

    assert accel.check(reference(x), reference, x).ok
    assert accel.check(wide(reference)(x), reference, x).status == "fail"


def test_tf32_needs_its_allowance():
    a, b = torch.randn(48, 300), torch.randn(300, 40)
    cut = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in (a, b)]
    assert "allow=['tf32']" in str(verdict := accel.check(cut[0] @ cut[1], torch.mm, a, b)) and not verdict
    assert accel.check(cut[0] @ cut[1], torch.mm, a, b, allow=["tf32"]).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_gradients_through_relu_and_maxima_may_take_either_side(seed, dtype):
    def network(x, first, second):
        return F.max_pool1d((x @ first).relu().clamp(max=2.0), 3).tanh() @ second

    torch.manual_seed(seed)
    args = [x.to(dtype) for x in (torch.randn(24, 8), torch.randn(24, 40), torch.randn(40, 96) / 4, torch.randn(32, 8))]
    reference = with_gradients(network)
    exact = [x.to(dtype) for x in reference(*(x.double() for x in args))]
    assert accel.check(exact, reference, *args).ok
    assert accel.check(with_gradients(wide(network))(*args), reference, *args).ok
    assert accel.check([exact[0], exact[1] * 0.5], reference, *args).status == "fail"


def test_a_unit_on_its_threshold_may_flip_but_no_other():
    def total(x, w):
        return (x @ w).relu()

    x, w = torch.tensor([[0.1, 0.2, -0.3], [1.0, 1.0, 1.0]]), torch.ones(3, 1)
    reference, upstream, out = with_gradients(total), torch.ones(2, 1), total(x, w)
    for first, second, status in ((0, 1, "pass"), (1, 1, "pass"), (1, 0, "fail")):
        gradient = torch.tensor([[first] * 3, [second] * 3], dtype=torch.float32)
        assert accel.check((out, gradient), reference, upstream, x, w).status == status


@DTYPES
def test_fused_attention_passes_the_plain_formula_with_masked_rows_and_sharp_scores(dtype):
    q, k, v, upstream = (torch.randn(4, 2, 3, 40, 16) * torch.tensor([6.0, 1, 1, 1]).view(4, 1, 1, 1, 1)).to(dtype)
    mask = torch.zeros(40, 40, dtype=dtype).masked_fill(torch.rand(40, 40) < 0.5, -math.inf).fill_diagonal_(0)

    def plain(q, k, v):
        return ((q.float() @ k.float().mT / 4 + mask).softmax(-1) @ v.float()).to(dtype)

    fused = with_gradients(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask))
    assert (verdict := accel.check(fused(upstream, q, k, v), with_gradients(plain), upstream, q, k, v)).ok, verdict
    assert accel.check(plain(q * 1.05, k, v), plain, q, k, v).status == "fail"


def test_an_output_just_past_a_kink_is_looked_at_closely():
    def reference(x, w):
        return (x @ w + x).relu()

    x, w = torch.randn(4096, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    assert accel.check(wide(reference)(x, w), reference, x, w).ok
    for scale in (1.2, 1.4, 1.7):  # the product is rounded once, to another grid
        product = (x.float() @ w.float() * scale).bfloat16().float() / scale
        assert accel.check((product + x).bfloat16().relu(), reference, x, w).ok
    assert accel.check(reference(x, w).clamp(min=0.01), reference, x, w).status == "fail"


def test_a_convolution_by_a_transform_need_not_keep_its_zeros():
    x, w = torch.randn(2, 1, 64), torch.randn(1, 1, 5)
    x[..., :20] = 0
    spectrum = torch.fft.rfft(x) * torch.fft.rfft(w, 64).conj()
    assert accel.check(torch.fft.irfft(spectrum)[..., :60], F.conv1d, x, w).ok


@pytest.mark.parametrize("seed", range(3))
def test_a_norm_may_round_its_mean(seed):
    def folded(x):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return x * (scale := (variance + 1e-5).rsqrt()) - mean * scale

    torch.manual_seed(seed)
    x = 30 + torch.randn(512, 2)
    assert accel.check(folded(x), lambda x: F.layer_norm(x, (2,)), x).ok
    assert accel.check(folded(x) * 1.01, lambda x: F.layer_norm(x, (2,)), x).status == "fail"


def test_ties_in_a_sort_may_come_in_any_order_unless_it_is_stable():
    x = torch.tensor([[0.0, 0.0, 1.0, 1.0, 2.0]])
    swapped = torch.tensor([[1, 0, 3, 2, 4]])
    assert accel.check(swapped, torch.argsort, x).ok and not accel.check(swapped.roll(1), torch.argsort, x).ok
    assert accel.check(swapped, torch.argsort, x, stable=True).status == "fail"


def test_equal_numbers_are_rounded_alike():
    """So the errors of a constant tensor do not average out."""
    x = torch.full((4096,), 1.0, dtype=torch.bfloat16)

    def reference(x):
        return (x / 3 * 3.01).float().mean() - 1

    assert accel.check((x * (3.01 / 3)).float().mean() - 1, reference, x).status != "fail"


def test_views_updates_in_place_and_complex_numbers_are_replayed():
    def reference(x):
        y = x.clone()
        y[:, ::2].mul_(3).t()[0].zero_()
        return torch.view_as_real(torch.fft.rfft(y).conj() * 1j).sum(0)

    x = torch.randn(6, 32)
    assert accel.check(reference(x.double()).float(), reference, x).ok
    assert accel.check(reference(x).flip(-1), reference, x).status == "fail"


def test_nothing_of_the_callers_changes():
    module, x = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True)), torch.randn(16, 8)
    result, given = module(x), x.clone()
    state, random = {name: each.clone() for name, each in module.state_dict().items()}, torch.get_rng_state()
    assert accel.check(result, module, x).ok and accel.check(x.relu(), torch.relu_, x).ok
    torch.testing.assert_close((module.state_dict(), x, torch.get_rng_state()), (state, given, random), rtol=0, atol=0)
    with torch.inference_mode():
        assert accel.check(module(x), module, x.clone()).ok


def test_a_large_call_is_judged_on_rows_only_if_they_stand_alone(monkeypatch):
    monkeypatch.setitem(checking._AT_ONCE, "cpu", 512)
    x = torch.randn(64, 64)
    assert "judged on 8 of the batch's 64 rows" in str(verdict := accel.check(x.softmax(1), torch.softmax, x, 1))
    assert verdict.ok and not accel.check(x.softmax(1).index_fill(0, torch.tensor(63), 0), torch.softmax, x, 1).ok
    assert (verdict := accel.check(x.softmax(0), torch.softmax, x, 0)).ok and "judged on" not in str(verdict)


def test_shapes_dtypes_and_missing_parts():
    x = torch.randn(5, 7)
    assert "has shape" in str(accel.check(x.exp()[:4], torch.exp, x))
    assert "the reference's has float32" in str(accel.check(x.double().exp(), torch.exp, x))
    assert "returned 2 tensors" in str(accel.check((x.exp(), x.exp()), torch.exp, x))
    assert "lacks them: indices" in str(verdict := accel.check({"values": x.amax(1)}, torch.max, x, 1)) and verdict.ok


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: accel.check(x, "gelu", x), "use refimpl.check"),
        (lambda x: accel.check(x.numpy(), F.gelu, x), "no torch.Tensor in it"),
        (lambda x: accel.check(x.relu_(), torch.relu, x), "shares memory with an input"),
        (lambda x: accel.check(x + 1, F.dropout, x), "it is random"),
        (lambda x: accel.check(x + 1, torch.mm, x, x), "the reference mm raised RuntimeError"),
        (lambda x: accel.check(x + 1, torch.exp, x, allow=["more"]), "unknown allowance"),
    ],
)
def test_bad_input_gets_one_message(call, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        call(torch.randn(3, 4))
