"""Long sums of equal terms, which drift in torch's fused CPU kernels, stay within their bounds in the torch backend."""

import pytest
import torch

import accel
import refimpl

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_right(op, *args, **options):
    """The upstream gradient has two values, since one would give a softmax no gradient."""
    out = getattr(accel, op)(*args, **options, backend="torch")
    upstream = torch.full(out.shape, 0.1, dtype=out.dtype)
    upstream.view(-1)[out.numel() // 2 :] = 0.7
    gradients = torch.autograd.grad(out, [x for x in args if getattr(x, "requires_grad", False)], upstream)
    forward = refimpl.check(out, op, *args, **options)
    backward = refimpl.check(
        gradients if len(gradients) > 1 else gradients[0], f"{op}_backward", upstream, *args, **options
    )
    assert forward.ok and backward.ok, (forward, backward)


def level_logits(shape, dim, dtype):
    """All but the first of each row are equal."""
    return torch.zeros(shape, dtype=dtype).index_fill(dim, torch.tensor(0), 2.3).requires_grad_()


@dtypes
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "dim"), [((1, 1_000_000), 1), ((130_000, 2), 0)])
def test_softmaxes(op, shape, dim, dtype):
    assert_right(op, level_logits(shape, dim, dtype), dim)


@dtypes
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_cross_entropy(reduction, is_weighted, dtype):
    logits, target = level_logits((1, 130_000, 3), 1, dtype), torch.tensor([[5, -100, 0]])
    weight = torch.linspace(0.5, 2, 130_000, dtype=dtype) if is_weighted else None
    assert_right("cross_entropy", logits, target, weight, reduction=reduction, label_smoothing=0.1)


def test_cross_entropy_with_the_classes_last_in_memory():
    logits = torch.zeros(2, 3, 1, 5000).movedim(-1, 1).requires_grad_()
    assert_right("cross_entropy", logits, torch.zeros(2, 3, 1, dtype=torch.long))


@dtypes
@pytest.mark.parametrize("shape", [(1, 1_000_000), (260_000, 3)])
def test_layer_norm(shape, dtype):
    x = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).requires_grad_()
    weight, bias = (torch.ones(shape[1], dtype=dtype, requires_grad=True) for _ in range(2))
    assert_right("layer_norm", x, shape[1:], weight, bias)


def test_an_embedding_whose_tokens_are_all_one():
    assert_right("embedding", torch.zeros(70_000, dtype=torch.long), torch.ones(3, 2, requires_grad=True))


def test_the_references_own_sum_over_rows_does_not_drift():
    upstream, x = torch.full((260_000, 3), 0.1, dtype=torch.float64), torch.ones(260_000, 1)
    bias = refimpl.linear_backward(upstream, x, torch.ones(3, 1), torch.ones(3))[2]
    assert bias == pytest.approx([26_000] * 3, rel=1e-14)
