"""The softmaxes as functions on tensors: `dtype`, autocast, the compiler and nested tensors."""

import pytest
import torch

import accel
import refimpl

pytestmark = [
    pytest.mark.parametrize("op", ["softmax", "log_softmax"]),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


def randn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def test_dtype_casts_first_also_when_compiled(op):
    function, x = getattr(accel, op), randn((3, 5))[0].bfloat16()

    def both(x):
        return function(x, 0, dtype=torch.float32), function(x, dtype=torch.float16)

    wanted = getattr(torch, op)(x.float(), 0), getattr(torch, op)(x.half().float(), -1).half()
    torch.compiler.reset()
    for each in (both, torch.compile(both, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(each(x), wanted)
    with pytest.raises(refimpl.InvalidInput, match=r"dtype=torch\.int32 must be"):
        function(x, dtype=torch.int32)


@pytest.mark.parametrize(("given", "dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_the_oracle_takes_dtype_too(op, given, dtype):
    x, g = (each.detach() for each in randn((9, 50), (9, 50)))
    x, g = (8 * x).to(given).requires_grad_(), g.to(dtype)
    y = getattr(accel, op)(x, dtype=dtype)
    assert refimpl.check(y, op, x, dtype=dtype).ok
    assert refimpl.check(torch.autograd.grad(y, x, g)[0], f"{op}_backward", g, x, dtype=dtype).ok
    assert (getattr(refimpl, op)(x, dtype=dtype) == getattr(refimpl, op)(x.to(dtype), dtype=None)).all()
    with pytest.raises(refimpl.InvalidInput, match="dtype=int32; it must be"):
        refimpl.check(y, op, x, dtype=torch.int32)


def test_autocast_on_a_cpu_changes_nothing(op):
    (x,) = randn((3, 5))
    with torch.autocast("cpu"):
        assert [getattr(accel, op)(each).dtype for each in (x, x.half())] == [torch.float32, torch.float16]


@pytest.mark.parametrize("dim", [1, 2, -1])
@pytest.mark.parametrize("form", ["jagged", "jagged heads", "strided", "strided scores"])
def test_a_nested_call_is_one_call_for_each_sequence(op, form, dim):
    parts = randn(*((2, n, n) if form == "strided scores" else (n, 2, 3) for n in (4, 1, 0, 5)))
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged if "jagged" in form else torch.strided)
    x, views = (x.transpose(1, 2), [each.transpose(0, 1) for each in parts]) if "heads" in form else (x, parts)
    y = getattr(accel, op)(x, dim)
    seen, wanted = y.unbind(), [getattr(torch, op)(each, dim - (dim > 0)) for each in views]
    torch.testing.assert_close(list(seen), wanted)
    gradients = (torch.autograd.grad(sum(each.square().sum() for each in ys), parts) for ys in (seen, wanted))
    torch.testing.assert_close(*gradients)
    assert (x + y).layout == x.layout


def test_rows_may_not_lie_along_a_nested_batch(op):
    x = torch.nested.as_nested_tensor(randn((2, 3), (4, 3)), layout=torch.jagged)
    for dim in (0, -3, 3):
        with pytest.raises(refimpl.InvalidInput, match="but its batch"):
            getattr(accel, op)(x, dim)
