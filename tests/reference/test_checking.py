"""`accel.check`: sampled rounding passes honest kernels that were written another way, and fails wrong ones."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
import refimpl
from accel.reference import checking
from accel.reference.errors import Errors
from accel.scoring.library.attention import sdpa_tiled_with_sinks

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wide(function):
    return lambda *args: function(*(x.float() for x in args)).to(args[0].dtype)


def with_gradients(function):
    def both(upstream, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return (out := function(*inputs)), *torch.autograd.grad(out, inputs, upstream)

    return both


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


def test_a_zero_point_may_be_multiplied_out_but_must_be_right():
    def plain(x, codes, scales):
        return x @ ((codes.float() - 8) * scales)

    x, codes = torch.full((8, 768), 1.37), torch.randint(16, (768, 64))
    scales = torch.randn(24, 64).repeat_interleave(32, 0)
    parts = [sum(terms.unbind(1)) for terms in (x[..., None] * (codes * scales), x[..., None] * (8 * scales))]
    assert accel.check(parts[0] - parts[1], plain, x, codes, scales).ok
    assert accel.check(parts[0] - 1.01 * parts[1], plain, x, codes, scales).status == "fail"


@pytest.mark.parametrize(("size", "target"), [(1e-4, 0.5), (0.02, 30.0)])
def test_a_cross_entropy_with_logits_may_take_both_logarithms(size, target):
    def defined(x, y):
        return y * F.softplus(-x) + (1 - y) * F.softplus(x)

    plain = with_gradients(lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"))
    operands = torch.randn(4096), size * torch.randn(4096), target * torch.rand(4096)
    results = with_gradients(defined)(*operands)
    assert accel.check(results, plain, *operands).ok
    assert accel.check((*results[:2], results[2] * 1.1), plain, *operands).status == "fail"


def test_a_filters_gradient_need_not_keep_its_zeros():
    def plain(x, upstream):
        return torch.nn.grad.conv1d_weight(x, (1, 1, 3), upstream)

    x, upstream = torch.zeros(1, 1, 16), torch.zeros(1, 1, 14)
    x[..., 8:], upstream[..., :4] = torch.randn(8), torch.randn(4)  # no term has both
    by_transform = torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(upstream, 16).conj())[..., :3]
    assert by_transform.any() and not plain(x, upstream).any()
    assert accel.check(by_transform, plain, x, upstream).status != "fail"
    assert accel.check(by_transform + 1e-3, plain, x, upstream).status == "fail"


@pytest.mark.parametrize(("mean", "status"), [(3.0, "fail"), (3e4, "inconclusive")])
def test_no_gradient_is_judged_through_a_norm_whose_input_is_lost_in_its_rounding(mean, status):
    def plain(upstream, x):
        return with_gradients(lambda x: F.layer_norm(x + mean, (64,)))(upstream, x)[1]

    operands = torch.randn(2, 8, 64).bfloat16()
    assert accel.check(plain(*operands) + 1e4, plain, *operands).status == status


@pytest.mark.parametrize(("deviation", "is_spared"), [(0.01, False), (1.0, True)])
def test_in_a_result_with_no_right_digit_an_element_that_no_run_moved_may_move_too(deviation, is_spared):
    truth = torch.cat([torch.zeros(1), 1 + torch.rand(500)]).double()
    errors = Errors(truth)
    for _ in range(8):
        errors.add_run(truth * (1 + deviation * torch.randn(501)))
    bound = errors.as_truth(truth.numpy(), [], torch.bfloat16, flushes=False).error
    assert (bound[0] > 1) == is_spared and bound.max() < 100 * deviation


def test_torchs_own_cancellation_at_negative_logits_is_not_held_against_a_float64_kernel():
    x, y = torch.full((4096,), -300.0, dtype=torch.float64), 1e-4 * torch.rand(4096, dtype=torch.float64)
    plain = functools.partial(F.binary_cross_entropy_with_logits, reduction="none")
    assert accel.check(-x * y, plain, x, y).ok
    assert not accel.check(-x * y * (1 + 1e-8), plain, x, y).ok


def test_codes_may_get_an_offset_in_16_bits():
    def plain(x, codes, scale, zero):
        return x @ ((codes.to(x.dtype) - 8) * scale + zero)

    x, zero, scale = torch.randn(256, 1).bfloat16(), 1e-3 * torch.randn(256).bfloat16(), 1 + torch.rand(256).bfloat16()
    codes = torch.full((1, 256), 8)
    offset = (x.float() * 3.3) @ (codes + 128.0) * scale / 3.3 - x.float() * 136 * scale + x.float() * zero
    assert accel.check(offset.bfloat16(), plain, x, codes, scale, zero).status != "fail"
    assert accel.check(offset.bfloat16() + x * scale, plain, x, codes, scale, zero).status == "fail"


def test_a_norm_may_take_its_mean_before_its_input_is_stored():
    def plain(x, bias):
        return F.batch_norm(x + bias, None, None, training=True).mean(-1)

    def fused(x, bias, lost=0.0):
        total = x.float() + bias
        variance, mean = torch.var_mean(total, (0, 2), correction=0, keepdim=True)
        return ((total.bfloat16() - mean) * (variance + 1e-5).rsqrt() + lost).mean(-1).bfloat16()

    x = ((17 + 4 * torch.rand(2, 4, 20000)) * torch.randn(2, 4, 20000).sign()).bfloat16()
    bias = torch.full((4, 1), 0.06).bfloat16()  # under half an ulp, so storing the sum loses it
    assert accel.check(fused(x, bias), plain, x, bias).status != "fail"
    assert accel.check(fused(x, bias, 0.03), plain, x, bias).status == "fail"


def test_an_unsorted_topk_may_come_in_any_order():
    def largest(x):
        values = x.topk(4, sorted=False).values
        return values, values.sum(-1)

    x = torch.randn(6, 17)
    values = x.topk(4).values.flip(-1)
    assert accel.check((values, values.sum(-1)), largest, x).status != "fail"
    assert accel.check((values, values.sum(-1) * 1.001), largest, x).status == "fail"


def test_a_narrow_intermediate_may_overflow_float16():
    def reference(x, w):
        return (x.float() * w.float() / 1000).half()

    x, w = torch.tensor([300.0, 2.0]).half(), torch.tensor([400.0, 3.0]).half()
    assert accel.check(x * w / 1000, reference, x, w).status == "fail"
    assert accel.check(x * w / 1000, reference, x, w, allow=["narrow_intermediates"]).ok


@pytest.mark.parametrize("seed", range(2, 6))
def test_a_norm_over_two_rows_may_find_them_equal(seed):
    def network(x, a, b, widen=lambda y: y):
        def norm(y):
            return F.batch_norm(widen(y), None, None, training=True)

        hidden = widen(x @ a).sigmoid().to(x.dtype) @ a.T
        return norm(norm(hidden).to(x.dtype) @ b).relu().mean(0).to(x.dtype)

    torch.manual_seed(seed)
    args = [x.bfloat16() for x in (torch.randn(2, 96) / 20, torch.randn(96, 288) / 10, torch.randn(96, 2000) / 10)]
    assert (verdict := accel.check(network(*args, torch.Tensor.float), network, *args)).status != "fail", verdict


def test_fused_attention_with_a_sink_may_take_its_row_sums_from_the_stored_output():
    def plain(q, k, v, sinks):
        scores = (q @ k.mT).float()
        p = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1).softmax(-1)
        return p[..., :-1].to(v.dtype) @ v

    def fused(q, k, v, sinks):
        return sdpa_tiled_with_sinks(q, k, v, scale=1.0, sinks=sinks)

    g, q, k, v = (torch.randn(40, length, 5).bfloat16() for length in (200, 200, 3, 3))
    args = g, q, k, v, torch.randn(40)
    assert (verdict := accel.check(with_gradients(fused)(*args), with_gradients(plain), *args)).ok, verdict


def test_one_softmax_may_stand_for_one_that_is_renormalised():
    def gradient(weigh):
        def of(logits, upstream):
            logits = logits.detach().requires_grad_()
            with torch.enable_grad():
                return torch.autograd.grad(weigh(logits), logits, upstream)[0]

        return of

    def renormalised(logits):
        chosen = logits.softmax(-1).topk(3).values
        return chosen / chosen.sum(-1, keepdim=True)

    logits, upstream = 6 * torch.randn(512, 4), torch.randn(512, 1).expand(-1, 3)
    assert (
        accel.check(
            gradient(lambda x: x.topk(3).values.softmax(-1))(logits, upstream), gradient(renormalised), logits, upstream
        ).status
        != "fail"
    )
    unnormalised = gradient(lambda x: x.softmax(-1).topk(3).values)(logits, upstream)
    assert accel.check(unnormalised, gradient(renormalised), logits, upstream).status == "fail"


def test_float16_probabilities_may_be_subnormal_in_a_product():
    def plain(scores, values):
        return (scores.float().softmax(-1) @ values.float()).half()

    scores, values = torch.tensor([[0.0, -16.0]]).half().repeat(64, 1), torch.tensor([[0.0], [100.0]]).half()
    scores[:, 1] += torch.linspace(-1, 1, 64)
    fused = (scores.float().softmax(-1).half().float() @ values.float()).half()
    assert accel.check(fused, plain, scores, values).status != "fail"
    assert accel.check(fused + 1e-3, plain, scores, values).status == "fail"
