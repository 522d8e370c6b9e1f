"""Sums that are added in a few long chains, as a CPU's vector lanes add them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference.layers import with_gradients

import accel

WIDTH = 4096
NORMS = {
    "layer": lambda x: F.layer_norm(x, (WIDTH,)),
    "batch": lambda x: F.batch_norm(x[None], None, None, training=True)[0],
    "group": lambda x: F.group_norm(x[None], len(x))[0],
    "written out": lambda x: (x - x.mean(1, True)) * (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt(),
}
WITH_BIAS = {
    "sum": lambda x, bias: x + bias[:, None],
    "convolution": lambda x, bias: F.conv1d(x, torch.ones(len(x), 1, 1), bias, groups=len(x)),
    "batch": lambda x, bias: F.batch_norm(x[None], None, None, torch.ones(len(x)), bias, training=True)[0],
    "group": lambda x, bias: F.group_norm(x[None], 2, torch.ones(len(x)), bias)[0],
    "layer": lambda x, bias: F.layer_norm(x.T, (len(x),), torch.ones(len(x)), bias).T,
}


def chained(x, lanes):
    """Each row's sum. torch's own cumsum would add in float64."""
    chains = np.add.accumulate(x.numpy().reshape(len(x), -1, lanes), 1)[:, -1]
    return torch.from_numpy(chains.sum(1, keepdims=True))


def pooled(x):
    return x.reshape(len(x), 4, -1).mean(2)


def unpooled(upstream):
    return upstream.repeat_interleave(WIDTH // 4, 1) / (WIDTH // 4)


def pooled_norm(upstream, x, shift, lanes, count=WIDTH):
    """The result, and the gradients of `x` and of `shift`."""
    centred = x + shift - chained(x + shift, lanes) / WIDTH
    reciprocal = (chained(centred * centred, lanes) / WIDTH + 1e-5).rsqrt()
    y, g = centred * reciprocal, unpooled(upstream)
    gradient = (g - chained(g, lanes) / count - y * chained(g * y, lanes) / WIDTH) * reciprocal
    return pooled(y), gradient, gradient.sum(1, keepdim=True)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("offset", [0.0, 30.0])
@pytest.mark.parametrize("lanes", [1, 4])
def test_a_norms_groups_may_share_the_errors_of_their_means(norm, offset, lanes):
    plain = with_gradients(lambda x, shift: pooled(NORMS[norm](x + shift)))
    operands = torch.randn(8, 4), torch.randn(8, WIDTH) + offset, torch.randn(8, 1) / 10
    assert (verdict := accel.check(pooled_norm(*operands, lanes), plain, *operands)).ok, verdict
    assert accel.check(pooled_norm(*operands, lanes, count=WIDTH - 8), plain, *operands).status == "fail"


@pytest.mark.parametrize("layer", WITH_BIAS)
@pytest.mark.parametrize("activation", [torch.clone, torch.relu])
def test_the_errors_of_equal_terms_may_add_up_in_step(layer, activation):
    def plain(upstream, x, bias):
        return with_gradients(lambda bias: pooled(activation(WITH_BIAS[layer](x, bias))))(upstream, bias)[1]

    upstream, x, bias = torch.randn(32, 4), torch.randn(32, WIDTH).sign(), torch.rand(32) / 10
    terms = unpooled(upstream) * (activation(WITH_BIAS[layer](x, bias)) != 0)
    assert (verdict := accel.check(chained(terms, 1)[:, 0], plain, upstream, x, bias)).ok, verdict
    assert accel.check(terms[:, :-8].sum(1), plain, upstream, x, bias).status == "fail"


def test_unequal_terms_get_no_such_room():
    def total(x):
        return x.sum(1)

    equal, unequal = torch.rand(8, 1).repeat(1, WIDTH), torch.rand(8, WIDTH)
    assert accel.check(total(equal) * (1 + 5e-5), total, equal).ok
    assert accel.check(total(unequal) * (1 + 5e-5), total, unequal).status == "fail"


def crowded_tops(kind):
    """Long rows in which rounding the results hides which logit is the greatest."""
    if kind == "close":
        return -torch.rand(32, 8192) * 1e-3
    x = torch.randn(32, 8192).clamp(max=1)
    x[:, :12] = 2
    return x


def by_autograd(x, top, is_log):
    shifted = x - top(x)
    total = shifted.exp().sum(1, keepdim=True)
    return shifted - total.log() if is_log else shifted.exp() / total


@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("top", [lambda x: x.amax(1, True), lambda x: x.max(1, True).values])
@pytest.mark.parametrize("kind", ["close", "tied"])
def test_a_softmax_may_send_its_rounding_errors_to_the_true_maximum(kind, top, is_log):
    x, g = crowded_tops(kind), torch.randn(32, 8192)
    plain = with_gradients(lambda x: x.log_softmax(1) if is_log else x.softmax(1))
    y, dx = with_gradients(lambda x: by_autograd(x, top, is_log))(g, x)
    assert (verdict := accel.check((y, dx), plain, g, x)).ok, verdict
    dx[0, x[0].argmin()] += 1e-3 * dx[0].std()
    assert not accel.check((y, dx), plain, g, x).ok
