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
from support import python
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import accel
import refimpl
from accel.backends.precision import wide
from refimpl.core.operators import FIRST_RELEASE, all_operators, find_operator

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_INTERPRETED = "TRITON_INTERPRET" in os.environ
BACKENDS = ["triton", "torch"] if DEVICE == "cuda" else ["triton"] if IS_INTERPRETED else ["torch"]
DTYPES = [torch.float32, *[torch.float16] * (DEVICE == "cuda")]
NOT_IN_TRITON = {"addmm", "baddbmm", "fft", "rfft", "stft", "sparsify_2_4"}
NOT_IN_TRITON |= {each.name for each in all_operators()} - FIRST_RELEASE
OF_CODES = {"quantize", "dequantize", "scaled_mm"}  # these have no derivatives


def whole(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def attention(q, k, v, mask=None, *, softcap=None, window_size=(99, 99), causal_align="top_left", **options):
    """With the options that torch lacks."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    s = q @ k.mT / q.shape[-1] ** 0.5
    s = s if softcap is None else softcap * (s / softcap).tanh()
    shift = (k.shape[-2] - q.shape[-2]) * (causal_align == "bottom_right")
    seen = torch.ones(s.shape[-2:], dtype=torch.bool, device=DEVICE).triu(shift - window_size[0])
    return s.masked_fill(~seen.tril(shift + window_size[1]), -torch.inf).softmax(-1) @ v


def varlen(q, k, v, starts_q, starts_k, *longest, **options):
    spans = zip(q.split([3, 4]), k.split([5, 4]), v.split([5, 4]))
    heads = ([x.transpose(0, 1) for x in span] for span in spans)
    return torch.cat([attention(*each, causal_align="bottom_right", **options).transpose(0, 1) for each in heads])


def transform(qkv, bias, heads):
    q, k, v = (qkv + bias).reshape(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    return q / q.shape[-1] ** 0.5, k, v


def layer(q, k, v, width, heads, w, b, out_w, out_b):
    tokens = (x.transpose(0, 1) for x in (q, k, v))
    out, weights = F.multi_head_attention_forward(*tokens, width, heads, w, b, None, None, False, 0.0, out_w, out_b)
    return out.transpose(0, 1), weights


def int4(x, codes, group_size, pairs):
    scales, zeros = pairs.repeat_interleave(group_size, 0).unbind(2)
    return x @ ((codes.T.to(x.dtype) - 8) * scales + zeros)


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def merge(out_a, lse_a, out_b, lse_b):
    return torch.lerp(out_b, out_a, (lse_a - lse_b).sigmoid()[..., None]), torch.logaddexp(lse_a, lse_b)


def pruned(x):
    return x * PATTERN.to(x.device)


PATTERN = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1]])
CODES = torch.arange(16 * 64, device=DEVICE).remainder(13).view(16, 64).to(torch.uint8)
PAIRS = torch.linspace(-0.25, 0.25, 64, device=DEVICE).half().view(2, 16, 2)
HEADS, PACKED = [(1, 2, 5, 16)] * 3, [(7, 2, 16), (9, 2, 16), (9, 2, 16)]
PARAMETERS = [(48, 16), (48,), (16, 16), (16,)]

# The operator, torch's function or formula, the shapes of the differentiable inputs, and a call of either on those.
CALLS = {
    "gelu": ("gelu", F.gelu, [(3, 5)], lambda f, x: f(x)),
    "tanh gelu": ("gelu", F.gelu, [(3, 5)], lambda f, x: f(x, approximate="tanh")),
    "mish": ("mish", F.mish, [(3, 5)], lambda f, x: f(x)),
    "leaky_relu": ("leaky_relu", F.leaky_relu, [(3, 5)], lambda f, x: f(x, -0.5)),
    "leaky_relu in bits": ("leaky_relu", F.leaky_relu, [(72, 64)], lambda f, x: f(x, 0.25)),
    "softmax": ("softmax", F.softmax, [(3, 5)], lambda f, x: f(x, 0)),
    "log_softmax": ("log_softmax", F.log_softmax, [(3, 5)], lambda f, x: f(x, -1)),
    "bce": (
        "binary_cross_entropy", F.binary_cross_entropy, [(3, 5)] * 2,
        lambda f, x, y: f(x.sigmoid(), y.sigmoid(), reduction="none"),
    ),
    "bce with logits": (
        "binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, [(3, 5)] * 2,
        lambda f, x, y: f(x, y, pos_weight=torch.full((5,), 2.0, dtype=x.dtype, device=DEVICE)),
    ),
    "addmm": ("addmm", torch.addmm, [(4,), (3, 8), (8, 4)], lambda f, *xs: f(*xs, alpha=0.5)),
    "baddbmm": ("baddbmm", torch.baddbmm, [(3, 4), (2, 3, 8), (2, 8, 4)], lambda f, *xs: f(*xs, beta=2.0)),
    "causal": ("sdpa", F.scaled_dot_product_attention, HEADS, lambda f, *xs: f(*xs, is_causal=True)),
    "one tensor": ("sdpa", F.scaled_dot_product_attention, HEADS[:1], lambda f, x: f(x, x, x)),
    "bias": ("sdpa", F.scaled_dot_product_attention, [*HEADS, (5, 5)], lambda f, *xs: f(*xs)),
    "extensions": (
        "sdpa", attention, [(1, 4, 3, 16), *HEADS[1:]],
        lambda f, *xs: f(*xs, enable_gqa=True, softcap=2.0, window_size=(2, 1), causal_align="bottom_right"),
    ),
    "varlen": (
        "varlen_attention", varlen, PACKED, lambda f, *xs: f(*xs, *STARTS, 4, 5, window_size=(2, 0)),
    ),
    "transform": ("transform_bias_rescale_qkv", transform, [(2, 3, 48), (48,)], lambda f, *xs: f(*xs, 2)),
    "layer": ("multi_head_attention", layer, [(2, 3, 16), *PARAMETERS], lambda f, x, *ws: f(x, x, x, 16, 2, *ws)),
    "int4": ("int4_matmul", int4, [(3, 64)], lambda f, x: f(x, CODES, 32, PAIRS.to(x.dtype))),
    "fft": ("fft", torch.fft.fft, [(2, 6)] * 2, lambda f, x, y: f(torch.complex(x, y))),
    "rfft": ("rfft", torch.fft.rfft, [(2, 6)], lambda f, x: f(x, norm="ortho")),
    "stft": ("stft", torch.stft, [(2, 20), (8,)], lambda f, x, w: f(x, 8, window=w, return_complex=True)),
    "silu": ("silu", F.silu, [(3, 5)], lambda f, x: f(x)),
    "swiglu": ("swiglu", lambda a, b: F.silu(a) * b, [(3, 5)] * 2, lambda f, *xs: f(*xs)),
    "geglu": ("geglu", lambda a, b: F.gelu(a) * b, [(3, 5)] * 2, lambda f, *xs: f(*xs)),
    "rms_norm": ("rms_norm", F.rms_norm, [(3, 5), (5,)], lambda f, x, w: f(x, [5], w, 1e-3)),
    "add_rms_norm": (
        "add_rms_norm", lambda x, r, w, eps: (F.rms_norm(x + r, [5], w, eps), x + r), [(3, 5), (3, 5), (5,)],
        lambda f, *xs: f(*xs, 1e-3),
    ),
    "layer_norm": ("layer_norm", F.layer_norm, [(3, 5), (5,), (5,)], lambda f, x, *ws: f(x, x.shape[1:], *ws)),
    "rope": ("rope", rope, [(1, 2, 2, 8)], lambda f, x: f(x, *(part(PATTERN[:2].to(x)) for part in TABLES))),
    "linear": ("linear", F.linear, [(2, 3, 8), (4, 8), (4,)], lambda f, *xs: f(*xs)),
    "matmul": ("matmul", torch.matmul, [(2, 3, 8), (2, 8, 4)], lambda f, *xs: f(*xs)),
    "grouped_mm": ("grouped_mm", lambda a, b: a @ b, [(2, 3, 8), (2, 8, 4)], lambda f, *xs: f(*xs)),
    "embedding": ("embedding", F.embedding, [(4, 3)], lambda f, w: f(LABELS, w, 0)),
    "cross_entropy": ("cross_entropy", F.cross_entropy, [(3, 5)], lambda f, x: f(x, LABELS, label_smoothing=0.1)),
    "linear_cross_entropy": (
        "linear_cross_entropy", lambda x, w, t: F.cross_entropy(x @ w.T, t), [(3, 8), (5, 8)],
        lambda f, *xs: f(*xs, LABELS),
    ),
    "merge": ("merge_attention_states", merge, [(3, 4), (3,)] * 2, lambda f, a, x, b, y: f(a, wide(x), b, wide(y))),
    "topk": ("topk", torch.topk, [(3, 5)], lambda f, x: f(x, 2)[0]),
    "sort": ("sort", torch.sort, [(3, 5)], lambda f, x: f(x, dim=0)[0]),
    "moe_route": ("moe_route", lambda x, k: (x.topk(k)[0].softmax(-1),), [(3, 5)], lambda f, x: f(x, 2)[0]),
    "2:4": (
        "sparsify_2_4", lambda x: (pruned(x),), [(4, 4)], lambda f, x: f(x + 9 * PATTERN.to(x))[0],
    ),
}  # fmt: skip
LABELS, TABLES = whole(2, 0, 2).long(), (torch.cos, torch.sin)
STARTS = whole(0, 3, 7), whole(0, 5, 9)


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
@pytest.mark.parametrize("name", [name for name, (_, theirs, *_) in CALLS.items() if theirs.__module__ != __name__])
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
