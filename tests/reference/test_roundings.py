"""Particular ways in which a right kernel may round, each beside a wrong kernel that must still fail."""

import functools

import pytest
import torch
import torch.nn.functional as F
from reference.layers import with_gradients

import accel
from accel.core.placement import to_numpy
from accel.reference.errors import Errors
from accel.scoring.library.attention import sdpa_online_softmax, sdpa_tiled_with_sinks
from refimpl.verdict.judge import judge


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
    assert (bound[0] > 1) == is_spared and bound.max() < (120 if is_spared else 1)


def test_errors_that_leave_no_right_digit_may_have_long_tails():
    """Each run's errors share a scale, as they do behind a norm whose few inputs may come close together."""
    torch.manual_seed(0)
    truth = 1 + torch.rand(500).double()
    runs = (truth + torch.randn(2032, 500) / torch.rand(2032, 1).sqrt()).bfloat16()
    errors = Errors(truth)
    for each in runs[:32]:
        errors.add_run(each.double())
    expected = errors.as_truth(truth.numpy(), [], torch.bfloat16, flushes=False)
    assert sum(judge("dx", to_numpy(each), expected).status == "fail" for each in runs[32:]) <= 2
    assert judge("dx", to_numpy(1000 * truth.bfloat16()), expected).status == "fail"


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


@pytest.mark.parametrize(
    ("gap", "value", "upstream"), [(17.4, 50.0, 1.0), (9.0, 2e-4, 2000.0)], ids=["probabilities", "output"]
)
def test_a_row_sum_from_a_float16_output_may_lack_what_underflowed(gap, value, upstream):
    """The heaviest key's value is zero. So the output, and with it the row's sum, is made of the faint ones alone."""

    def plain(q, k, v):
        return (q @ k.mT).float().softmax(-1).to(v.dtype) @ v

    def fused(q, k, v, scale=1.0):
        return sdpa_online_softmax(q, k, v, scale=scale)

    q, k, v = torch.zeros(1, 2, 8), torch.zeros(1, 2, 8), torch.zeros(1, 2, 8)
    q[..., 0], k[:, 0, 0], v[:, 1] = 1.0, gap, value
    args = [x.half() for x in (torch.full_like(q, upstream), q, k, v)]
    assert (verdict := accel.check(with_gradients(fused)(*args), with_gradients(plain), *args)).status != "fail", (
        verdict
    )
    wrong = with_gradients(functools.partial(fused, scale=0.5))(*args)
    assert accel.check(wrong, with_gradients(plain), *args).status == "fail"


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
