"""Multi-head attention and its QKV transform against mpmath, finite differences, torch and their own laws."""

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops.proofs import (
    DIFFERENTIABLE,
    assert_close,
    assert_matches_differences,
    assert_relative,
    largest,
    mapped,
    normal,
    precise_attention,
    precise_gradients,
    precisely,
)

import accel
import refimpl
from refimpl import (
    multi_head_attention,
    multi_head_attention_backward,
    transform_bias_rescale_qkv,
    transform_bias_rescale_qkv_backward,
)
from refimpl.core.arrays import as_numpy
from refimpl.core.case import Case
from refimpl.verdict.answer_key import AnswerKey

OPS = ["transform_bias_rescale_qkv", "multi_head_attention"]
G, *TOKENS = normal(*[(3, 5, 4)] * 4)
LAYERS = normal((12, 4), (12,), (4, 4), (4,), seed=1)
QKV, BIAS = normal((3, 5, 12), (12,), seed=2)
LENGTHS = np.array([5, 2, 0])
REAL = np.arange(5) < LENGTHS[:, None]
BLOCKED = (normal((3, 2, 5, 5))[0] > 0) & (np.arange(5) != 1)
MASKS = {0: BLOCKED[0, 0], 1: BLOCKED[:, 0, 0], 2: BLOCKED}


def attend(tokens=TOKENS, **options):
    return multi_head_attention(*tokens, 4, 2, *LAYERS, **options)


def test_the_transform_matches_mpmath():
    def formula(qkv, bias):
        q, k, v = (qkv + bias).reshape(1, 2, 3, 2, 2).transpose(2, 0, 3, 1, 4)
        return q / mpmath.sqrt(2), k, v

    qkv, upstream = QKV[:1, :2].copy(), normal(*[(1, 2, 2, 2)] * 3)
    qkv[0, 0] = -BIAS * (1 + 1e-12)  # scaling before the addition would lose these sums
    assert_relative(transform_bias_rescale_qkv(qkv, BIAS, 2), precisely(formula, qkv, BIAS))
    expected = precise_gradients(formula, upstream, qkv, BIAS)
    assert_relative(transform_bias_rescale_qkv_backward(upstream, qkv, BIAS, 2), expected)


def test_multi_head_attention_matches_mpmath():
    blocked = np.array([[False, True, False], [False, False, False], [True, False, False]])

    def formula(query, key, value, in_weight, in_bias, out_weight, out_bias):
        q, k, v = (x[0] @ in_weight[i : i + 4].T + in_bias[i : i + 4] for i, x in zip((0, 4, 8), (query, key, value)))
        heads = [precise_attention(q[:, h], k[:, h], v[:, h], np.where(blocked, -np.inf, 0)) for h in np.s_[:2, 2:]]
        out = np.hstack([head[0] for head in heads]) @ out_weight.T + out_bias
        return out[None], (heads[0][2] + heads[1][2])[None] / 2

    g, *tokens = (x[:1, :3] for x in (G, *TOKENS))
    assert_relative(attend(tokens, mask=blocked, mask_type=0), precisely(formula, *tokens, *LAYERS), 1e-12)
    expected = precise_gradients(lambda *x: formula(*x)[0], g, *tokens, *LAYERS)
    assert_close(multi_head_attention_backward(g, *tokens, 4, 2, *LAYERS, blocked, mask_type=0), expected, 1e-13)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_the_transforms_gradients_match_finite_differences(lengths):
    assert_matches_differences("transform_bias_rescale_qkv", qkv=QKV, qkv_bias=BIAS, num_heads=2, lengths=lengths)


@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS}, *({"mask": MASKS[i], "mask_type": i} for i in MASKS)])
def test_gradients_match_finite_differences(options):
    operands = dict(zip(DIFFERENTIABLE["multi_head_attention"], TOKENS + LAYERS))
    assert_matches_differences("multi_head_attention", embed_dim=4, num_head=2, **operands, **options)


@pytest.mark.parametrize(
    ("op", "native"), list(zip(OPS, ["_transform_bias_rescale_qkv", "_native_multi_head_attention"]))
)
@pytest.mark.filterwarnings("ignore:Converting mask")
@given(data=st.data())
def test_generated_cases_match_torchs_native_operators(op, native, data):
    axes = {"B": range(1, 4), "T": range(1, 20), "H": range(1, 5), "E": range(1, 17)}  # an empty batch crashes them
    case = data.draw(refimpl.strategies.cases(op, dtypes=["float64"], axes=axes, layouts=["contiguous"]))
    args, kwargs = accel.tensors(case, "cpu")
    result = getattr(refimpl, op)(*case.args, **case.kwargs)
    assert_close(result, getattr(torch, native)(*args, **kwargs), 1e-9, largest(result))


def test_nested_attention_is_each_sequence_alone():
    poisoned = [np.where(REAL[..., None], x, np.nan) for x in (G, *TOKENS)]
    out, weights = attend(poisoned[1:], lengths=LENGTHS, average_attn_weights=False)
    gradients = multi_head_attention_backward(*poisoned, 4, 2, *LAYERS, lengths=LENGTHS)
    shared = []
    for b, n in enumerate(LENGTHS[:2]):
        g, *tokens = (x[[b], :n] for x in (G, *TOKENS))
        assert_close((out[[b], :n], weights[[b], :, :n, :n]), attend(tokens, average_attn_weights=False))
        alone = multi_head_attention_backward(g, *tokens, 4, 2, *LAYERS)
        assert_close([x[[b], :n] for x in gradients[:3]], alone[:3])
        shared.append(alone[3:])
    assert_close(gradients[3:], [a + b for a, b in zip(*shared)])
    assert not weights.sum(1)[~(REAL[:, None] & REAL[..., None])].any()


def test_the_nested_transform_is_each_sequence_alone():
    heads = transform_bias_rescale_qkv(QKV, BIAS, 2, lengths=LENGTHS)
    for b, n in enumerate(LENGTHS):
        assert_close([x[[b], :, :n] for x in heads], transform_bias_rescale_qkv(QKV[[b], :n], BIAS, 2), 0)


def test_self_attention_is_the_transform_then_attention_then_a_projection():
    x, (in_weight, in_bias, out_weight, out_bias) = TOKENS[0], LAYERS
    heads = refimpl.sdpa(*transform_bias_rescale_qkv(x @ in_weight.T, in_bias, 2), ~BLOCKED, scale=1.0)
    expected = heads.swapaxes(1, 2).reshape(x.shape) @ out_weight.T + out_bias
    assert_close(attend([x, x, x], mask=BLOCKED, mask_type=2)[0], expected)


@pytest.mark.parametrize(("mask_type", "full"), [(0, MASKS[0]), (1, MASKS[1][:, None, None])])
def test_each_mask_type_is_a_full_mask_broadcast(mask_type, full):
    expected = attend(mask=np.broadcast_to(full, BLOCKED.shape), mask_type=2)
    assert_close(attend(mask=MASKS[mask_type], mask_type=mask_type), expected)


def test_a_float_mask_blocks_and_is_not_added():
    assert_close(attend(mask=0.5 * BLOCKED, mask_type=2), attend(mask=BLOCKED, mask_type=2))


def test_weights_are_probabilities_averaged_or_absent():
    weights = attend(mask=BLOCKED, mask_type=2, average_attn_weights=False)[1]
    assert_close(weights.sum(-1), np.ones((3, 2, 5)))
    assert np.array_equal(weights == 0, BLOCKED)
    assert_close(attend(mask=BLOCKED, mask_type=2)[1], weights.mean(1))
    assert attend(need_weights=False)[1] is None


def test_a_fully_blocked_row_gives_the_output_bias():
    options = {"mask": np.arange(25).reshape(5, 5) < 5, "mask_type": 0}
    assert_close(attend(**options)[0][:, 0], np.tile(LAYERS[3], (3, 1)))


@pytest.mark.parametrize(("B", "T"), [(0, 5), (3, 0)])
def test_an_empty_batch_or_sequence_gives_empty_results(B, T):
    assert [x.shape for x in transform_bias_rescale_qkv(QKV[:B, :T], BIAS, 2)] == [(B, 2, T, 2)] * 3
    tokens = [x[:B, :T] for x in TOKENS]
    out, weights = attend(tokens)
    assert out.shape == (B, T, 4) and weights is None
    gradients = multi_head_attention_backward(out, *tokens, 4, 2, *LAYERS)
    assert_close(gradients, mapped(np.zeros_like, tokens + LAYERS), 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: transform_bias_rescale_qkv(QKV, BIAS, 3),
        lambda: transform_bias_rescale_qkv(QKV[..., :8], BIAS[:8], 2),
        lambda: attend([TOKENS[0][:, :3], *TOKENS[1:]]),
        lambda: attend(mask=BLOCKED),
        lambda: attend(mask=BLOCKED[:1], mask_type=2),
        lambda: attend(mask=BLOCKED, mask_type=2, lengths=LENGTHS),
        lambda: attend(lengths=LENGTHS + 1),
    ],
)
def test_invalid_calls_are_refused(call):
    with pytest.raises(refimpl.InvalidInput):
        call()


def bert_layer(dtype):
    """Tokens, the sizes and dense weights, at BERT-base's width."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 48, 768)] * 3 + [(2304, 768), (2304,), (768, 768), (768,)]
    scales = [1, 1, 1, 768**-0.5, 0.5, 768**-0.5, 0.5]
    xs = [(torch.randn(shape, generator=generator) * scale).to(dtype) for shape, scale in zip(shapes, scales)]
    return [*xs[:3], 768, 12, *xs[3:]]


@pytest.mark.parametrize(
    ("dtype", "coarsest"),
    [pytest.param(torch.bfloat16, 0.015, marks=pytest.mark.slow), (torch.float16, 2e-3), (torch.float32, 1e-4)],
)
@pytest.mark.slow
def test_the_verdict_at_berts_width(dtype, coarsest):
    arguments = bert_layer(dtype)
    out, weights = torch._native_multi_head_attention(*arguments)
    verdict = refimpl.check((out, weights), "multi_head_attention", *arguments)
    assert (verdict.status, verdict.method) == ("pass", "sampled") and verdict.resolution < coarsest
    assert refimpl.check(out * (1 + coarsest), "multi_head_attention", *arguments).status == "fail"
    last_key = torch.arange(48)[None] == 47
    dropped = multi_head_attention(*arguments, last_key, mask_type=1)[0]
    assert refimpl.check(torch.from_numpy(dropped).to(dtype), "multi_head_attention", *arguments).status == "fail"


@pytest.mark.parametrize("need_weights", [True, False])  # without them, torch takes its fused attention
@pytest.mark.slow
def test_the_gradients_verdict_at_berts_width(need_weights):
    arguments = bert_layer(torch.bfloat16)
    xs, g = [x.requires_grad_() for x in (*arguments[:3], *arguments[5:])], arguments[0].detach().flip(1)
    tokens, layers = [x.transpose(0, 1) for x in xs[:3]], (*xs[3:5], None, None, False, 0.0, *xs[5:])
    out, _ = torch.nn.functional.multi_head_attention_forward(*tokens, 768, 12, *layers, need_weights=need_weights)
    gradients = torch.autograd.grad(out.transpose(0, 1), xs, g)
    verdict = refimpl.check(gradients, "multi_head_attention_backward", g, *arguments)
    assert [each.status for each in verdict.outputs] == ["pass"] * 7 and verdict.resolution < 0.03
    verdict = refimpl.check(tuple(1.04 * each for each in gradients), "multi_head_attention_backward", g, *arguments)
    assert [each.status for each in verdict.outputs] == ["fail"] * 7


def test_a_backward_may_compute_high_scores_anew():
    """Their errors then differ from those in the saved lse, so a probability of 1 does not come out as 1."""
    g, q, k, v = torch.from_numpy(np.stack(normal(*[(3, 33, 64)] * 4))).float()
    layers = [x.float() / 8 for x in map(torch.from_numpy, normal((192, 64), (192,), (64, 64), (64,), seed=1))]
    xs = [x.requires_grad_() for x in (12 * q, 12 * k, v, *layers)]
    tokens, rest = [x.transpose(0, 1) for x in xs[:3]], (*xs[3:5], None, None, False, 0.0, *xs[5:])
    out, _ = torch.nn.functional.multi_head_attention_forward(*tokens, 64, 1, *rest, need_weights=False)
    gradients = torch.autograd.grad(out.transpose(0, 1), xs, g)
    verdict = refimpl.check(gradients, "multi_head_attention_backward", g, *xs[:3], 64, 1, *xs[3:])
    assert (verdict.status, verdict.method) == ("pass", "sampled") and verdict.usage < 0.4


def test_the_gradient_of_self_attentions_one_input_keeps_its_resolution():
    x, _, _, *rest = bert_layer(torch.bfloat16)
    values = dict(zip(("qkv_weight", "qkv_bias", "proj_weight", "proj_bias"), rest[2:]))
    tokens = ("query", "key", "value")
    arrays = {name: as_numpy(each) for name, each in (dict.fromkeys(tokens, x) | values).items()}
    arrays |= {"grad_output": as_numpy(x.flip(1)), "embed_dim": 768, "num_head": 12, "need_weights": False}
    key = AnswerKey(Case("multi_head_attention", arrays, requires_grad=tokens, same=tokens))
    out = accel.multi_head_attention(x.requires_grad_(), x, x, *rest, need_weights=False)[0]
    (gradient,) = torch.autograd.grad(out, x, x.detach().flip(1))
    verdict = key.judge({"out": as_numpy(out), "dQ": as_numpy(gradient)}, frozenset())
    assert verdict.ok and verdict.resolution < 0.04, verdict


@pytest.mark.parametrize(("factor", "status"), [(1.0, "pass"), (1.02, "fail")])
def test_the_weights_may_be_computed_anew_from_the_log_sum_exp(factor, status):
    torch.manual_seed(0)
    x, weight, bias = 12 * torch.randn(3, 3, 19, 32), torch.randn(96, 32) / 32**0.5, torch.randn(96)
    layers = zip(x, weight.chunk(3), bias.chunk(3))
    q, k, _ = (torch.nn.functional.linear(*each).unflatten(-1, (2, 16)).transpose(1, 2) for each in layers)
    lse = (q @ k.mT / 4).logsumexp(-1, keepdim=True)
    weights = (q.flip(-1) @ k.flip(-1).mT / 4 - lse).exp() * factor  # its terms are added in another order
    arguments = *x, 32, 2, weight, bias, torch.eye(32), torch.zeros(32), None, True, False
    assert refimpl.check((None, weights), "multi_head_attention", *arguments).status == status
