"""Every drop-in function beside torch's, through every use that a program may put it to.

With a GPU these test both backends there. Without one they test the default backends, and then themselves again with
Triton's interpreter.
"""

import functools
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from functions.calls import CALLS, CODES, DEVICE, IN_TORCH, PAIRS, int4
from support import python
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import accel
import refimpl
from refimpl.core.operators import FIRST_RELEASE, all_operators, find_operator

IS_INTERPRETED = "TRITON_INTERPRET" in os.environ
BACKENDS = ["triton", "torch"] if DEVICE == "cuda" else ["triton"] if IS_INTERPRETED else ["torch"]
DTYPES = [torch.float32, *[torch.float16] * (DEVICE == "cuda")]
NOT_IN_TRITON = {"addmm", "baddbmm", "fft", "rfft", "stft", "sparsify_2_4"}
NOT_IN_TRITON |= {each.name for each in all_operators()} - FIRST_RELEASE
OF_CODES = {"quantize", "dequantize", "scaled_mm"}  # these have no derivatives


def flat(results):
    parts = (torch.view_as_real(x) if x.is_complex() else x for x in tree_leaves(results))
    return torch.cat([x.reshape(-1) for x in parts])


def like(x, *leading):
    """Numbers that every dtype holds."""
    count = torch.Size(leading).numel() * x.numel()
    return (torch.arange(count, device=DEVICE) * 7 % 11 / 8 - 0.5).view((*leading, *x.shape)).to(x.dtype)


def leaves(xs):
    return [x.detach().requires_grad_() for x in xs]


def negated(x):
    """The same values, from memory that holds their negatives."""
    return torch._neg_view(-x)


def scalar(f):
    return lambda *xs: (y := f(*xs)).mul(like(y)).sum()


def gradients(f, xs):
    return torch.autograd.grad(scalar(f)(*(xs := leaves(xs))), xs)


def second_derivatives(f, xs):
    """A gradient penalty, beside an ordinary loss that would hide a derivative of zero."""
    first = torch.autograd.grad(loss := scalar(f)(*(xs := leaves(xs))), xs, create_graph=True)
    return torch.autograd.grad(loss + scalar(lambda: flat(first))(), xs)


def derivative_by_the_upstream_gradient(f, xs):
    y = f(*(xs := leaves(xs)))
    first = torch.autograd.grad(y, xs, upstream := like(y).requires_grad_(), create_graph=True)
    return torch.autograd.grad(scalar(lambda: flat(first))(), upstream)


def forward_mode(f, xs):
    f(*xs), f(*xs)  # dispatch has now remembered its choice
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*(forward_ad.make_dual(x, like(x)) for x in xs))))


def func_jvp(f, xs):
    return torch.func.jvp(f, tuple(xs), tuple(map(like, xs)))


def func_vmap(f, xs):
    return torch.func.vmap(lambda x: f(x, *xs[1:]))(torch.stack([xs[0], xs[0] / 2]))


def func_per_sample_gradients(f, xs):
    return torch.func.vmap(torch.func.grad(lambda x: scalar(f)(x, *xs[1:])))(torch.stack([xs[0], xs[0] / 2]))


def func_hessian_product(f, xs):
    return torch.func.jvp(torch.func.grad(scalar(f)), tuple(xs), tuple(map(like, xs)))


def constant_within_a_transform(f, xs):
    f(*xs), f(*xs)
    return torch.func.grad(lambda scale: (f(*xs) * scale).sum())(like(f(*xs)))


def batched_gradients(f, xs):
    y = f(*(xs := leaves(xs)))
    return torch.autograd.grad(y, xs, like(y, 2), is_grads_batched=True)


def vmap_over_a_backward(f, xs):
    y = f(*(xs := leaves(xs)))
    return torch.func.vmap(lambda g: torch.autograd.grad(y, xs, g))(like(y, 2))


def negated_inputs(f, xs):
    f(*xs), f(*xs)
    return f(*map(negated, xs)), gradients(lambda *xs: f(*map(negated, xs)), xs)


def checkpointed(f, xs):
    return gradients(functools.partial(checkpoint, f, use_reentrant=False, early_stop=False), xs)


def wrapped_first_input(f, xs):
    return f(TwoTensor(xs[0].clone(), xs[0] / 2), *xs[1:]).b


def wrapped_last_input(f, xs):
    return f(*xs[:-1], TwoTensor(xs[-1].clone(), xs[-1] / 2)).b


USES = [
    lambda f, xs: f(*xs),
    gradients,
    second_derivatives,
    derivative_by_the_upstream_gradient,
    forward_mode,
    func_jvp,
    func_vmap,
    func_per_sample_gradients,
    func_hessian_product,
    constant_within_a_transform,
    batched_gradients,
    vmap_over_a_backward,
    negated_inputs,
    checkpointed,
    wrapped_first_input,
    wrapped_last_input,
]


def inputs(name, dtype):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 2).half().to(DEVICE, dtype) for shape in CALLS[name][2]]


def assert_close(ours, theirs, dtype):
    """Against float64. A lost derivative or sign is an error of the result's own size."""
    ours, theirs = flat(ours).double(), flat(theirs)
    share = 1e-4 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(ours, theirs, rtol=0, atol=share * max(theirs.abs().max().item(), 1e-3))


def functions(name, backend, dtype):
    op, theirs, _, call = CALLS[name]
    if backend == "triton" and op in NOT_IN_TRITON:
        pytest.skip("the backend has no such kernel")
    if op in ("fft", "rfft", "stft") and dtype != torch.float32:
        pytest.skip("the operator has no such dtype")
    return functools.partial(call, functools.partial(getattr(accel, op), backend=backend)), functools.partial(
        call, theirs
    )


@pytest.fixture(autouse=True)
def attention_that_has_every_derivative():
    with sdpa_kernel(SDPBackend.MATH):
        yield


def test_every_operator_is_here():
    called = {find_operator(op).name for op, *_ in CALLS.values()}
    assert called | OF_CODES == {op.name for op in all_operators() if not op.spec.in_place}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_every_use_gives_torchs_values(name, dtype, backend):
    ours, theirs = functions(name, backend, dtype)
    failures = []
    for use in USES[:1] if (name, backend) == ("int4", "triton") else USES:  # that kernel has no backward
        expected = use(lambda *xs: flat(theirs(*xs)), inputs(name, torch.float64))
        try:
            assert_close(use(lambda *xs: flat(ours(*xs)), inputs(name, dtype)), expected, dtype)
        except Exception as error:
            failures.append(f"{use.__name__}: {error!r}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"int4"}))
def test_a_gradient_whose_memory_does_not_hold_its_values(name, backend):
    def pulled_back(function, dtype, change):
        outputs = tree_leaves(function(*(xs := leaves(inputs(name, dtype)))))
        return torch.autograd.grad(outputs, xs, [change(like(y)) for y in outputs])

    def zeros(x):
        return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)

    ours, theirs = functions(name, backend, torch.float32)
    assert_close(
        pulled_back(ours, torch.float32, negated), pulled_back(theirs, torch.float64, torch.clone), torch.float32
    )
    assert not flat(pulled_back(ours, torch.float32, zeros)).any()


def test_an_outside_kernel_is_given_the_values_of_a_conjugated_tensor():
    @accel.register("fft", backend="raw_memory")
    def raw(x):
        return torch.fft.fft(x.new_empty(0).set_(x.untyped_storage(), 0, x.shape))

    x = torch.complex(*inputs("fft", torch.float32))
    for each in (x, x, x, x.conj()):
        torch.testing.assert_close(accel.fft(each, backend="raw_memory"), torch.fft.fft(each))


@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_int4_weights_take_negated_tensors(backend):
    (x,) = inputs("int4", torch.float32)
    layer = accel.pack_int4(CODES, 32, negated(PAIRS.float()), backend=backend)
    assert_close(layer(negated(x)), int4(x.double(), CODES, 32, PAIRS.double()), torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", IN_TORCH)
def test_a_patch_sees_the_models_call_and_none_of_its_kernels(name, dtype, backend):
    _, theirs = functions(name, backend, dtype)
    for use, calls in ((gradients, 1), (second_derivatives, 1), (checkpointed, 2)):
        expected = use(lambda *xs: flat(theirs(*xs)), inputs(name, torch.float64))
        with accel.patch(ops=[CALLS[name][0]], backend=backend) as routing:
            found = use(lambda *xs: flat(theirs(*xs)), inputs(name, dtype))
        assert_close(found, expected, dtype)
        assert (routing.calls, routing.routed) == (calls, calls), use.__name__


@pytest.mark.parametrize("block", [accel.patch, accel.audit])
def test_a_direct_call_of_a_kernel_is_not_seen_again(block):
    @accel.register("mish", backend="doubled_mish")
    def doubled(x):
        return 2 * F.mish(x)

    x = torch.ones(3, device=DEVICE)
    with block() as report:
        results = accel.mish(x, backend="doubled_mish"), accel.gelu(x, backend="torch")
    assert report.calls == 0
    torch.testing.assert_close(results, (2 * F.mish(x), F.gelu(x)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_torchs_causal_bias_is_a_causal_mask(make, backend):
    q, k, v = inputs("causal", torch.float32)
    q, mask = q[:, :, :3], make(3, 5)
    out = accel.sdpa(q, k, v, mask, backend=backend)
    assert type(out) is torch.Tensor and refimpl.check(out, "sdpa", q, k, v, mask).ok
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, mask._materialize(q.device)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32])
def test_attentions_heads_can_be_joined_by_a_view_as_torchs_can(mask, tokens, backend):
    x = torch.ones(2, tokens, 3, 16, device=DEVICE).transpose(1, 2)
    mask = mask and torch.ones(tokens, tokens, dtype=mask, device=DEVICE)
    assert accel.sdpa(x, x, x, mask, backend=backend).transpose(1, 2).is_contiguous()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_trace_serves_other_sizes(backend):
    def ours(x):
        return accel.gelu(accel.sdpa(x, x, x, is_causal=True, backend=backend), backend=backend)

    (x,) = inputs("one tensor", torch.float32)
    traced = torch.jit.trace(ours, x[:, :, :3, :4])
    torch.testing.assert_close(traced(x), F.gelu(F.scaled_dot_product_attention(x, x, x, is_causal=True)))


@pytest.mark.parametrize("block", [accel.patch, accel.audit])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.autograd.functional.jacobian(F.mish, x, vectorize=True),
        lambda x: torch.func.jacfwd(F.mish)(x),
        lambda x: torch.func.jacrev(F.mish)(x),
        lambda x: torch.softmax(x=x, dim=1),
        lambda x: torch.fx.symbolic_trace(lambda x: F.gelu(x).softmax(-1))(x),
    ],
)
def test_what_works_in_torch_works_inside_a_block(use, block):
    (x,) = inputs("mish", torch.float32)
    with block():
        inside = use(x)
    torch.testing.assert_close(inside, use(x))


def test_all_this_holds_in_the_interpreter():
    if DEVICE == "cuda" or IS_INTERPRETED or sys.platform != "linux":
        pytest.skip("Triton has been tested already, or is not published for this system")
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
