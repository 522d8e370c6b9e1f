"""A right kernel is not failed for its sizes, its order of operations or its device."""

import functools
import itertools
import operator
import os
import signal

import pytest
import torch
import torch.nn.functional as F

import accel
import refimpl
from accel.core.devices import make_current
from accel.dispatch.autocast import _autocast_dtype
from accel.validation.selection import _within_device, gather
from refimpl.cases.build import build
from refimpl.cases.plan import plan
from refimpl.cases.space import Space
from refimpl.core.arrays import slots
from refimpl.core.operators import all_operators

NARROW = {"allow": ["narrow_intermediates"]}


@pytest.mark.parametrize(
    ("axis", "limits", "expected"),
    [
        ([64, 128], {}, {64, 128}),
        ([64, 128], {"E": range(1, 100)}, {64}),
        ([64, 128], {"E": [48]}, {48}),
        ({"sizes": [2, 4], "tiles": 8, "most": 8}, {}, None),
    ],
)
def test_a_specs_axes_are_the_only_sizes_even_while_shrinking(axis, limits, expected):
    refimpl.define({"operands": {"x": ["M", "E"]}, "axes": {"E": axis}}, lambda x: 2 * x, name="doubled")
    seen = set()

    def kernel(x):
        seen.add(x.shape[1])
        return 2 * x + (len(x) > 40)

    assert accel.validate(
        kernel, "doubled", dtypes=["float32"], axes=limits, seed=0, isolate=False, quick=True
    ).findings
    assert seen == expected if expected else max(seen) == 8


def test_a_fault_of_one_dtype_leaves_another_its_pass_and_its_warning():
    def kernel(x):
        """Its square overflows float16 at ordinary values, and float32 only at enormous ones."""
        return torch.where((x * x).isinf() & x.isfinite(), torch.nan, F.mish(x))

    report = accel.validate(
        kernel, "mish", dtypes=["float16", "float32"], grad=False, seed=0, isolate=False, quick=True
    )
    assert {dtype for each in report.findings for dtype in each.dtypes} == {"float16"}, report
    assert {cell.dtype: cell.word for cell in report.cells} == {"float16": "fail", "float32": "warn"}


def magnitudes(count, low, high, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (count, 20000), generator=generator) * 2 - 1
    return (signs * 10 ** (low + (high - low) * torch.rand(count, 20000, generator=generator))).to(dtype)


def in_every_order(combine, operands):
    return [functools.reduce(combine, each) for each in itertools.permutations(operands)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("combine", [operator.mul, operator.add])
def test_narrow_intermediates_covers_a_formula_in_any_order(combine, dtype):
    spec = {"operands": {name: ["N"] for name in "abcd"}}
    refimpl.define(spec, lambda a, b, c, d: combine(combine(combine(a, b), c), d), name="chain")
    a, b, c, d = xs = magnitudes(4, -4, 2.5, dtype)
    for result in (*in_every_order(combine, xs), combine(combine(a, c), combine(b, d))):
        assert refimpl.check(result, "chain", *xs, **NARROW).ok
    assert not refimpl.check(result * 1.05, "chain", *xs, **NARROW).ok


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_narrow_intermediates_covers_bces_gradient_in_any_order(reduction):
    generator = torch.Generator().manual_seed(0)
    x, y, w = (0.02 + 0.96 * torch.rand(3, 2000, generator=generator)).half()
    g = (1e-4 * torch.randn(2000, generator=generator)).half() if reduction == "none" else torch.tensor(0.25).half()
    count = 1 if reduction == "none" else len(x)
    steps = [lambda t: t * g, lambda t: t * w, lambda t: t / (x * (1 - x)), lambda t: t / count]
    results = [functools.reduce(lambda t, step: step(t), order, x - y) for order in itertools.permutations(steps)]
    results.append(torch.ops.aten.binary_cross_entropy_backward(g, x, y, w, int(reduction == "mean")))

    def is_right(dx):
        return refimpl.check((dx,), "binary_cross_entropy_backward", g, x, y, w, reduction=reduction, **NARROW).ok

    assert all(map(is_right, results)) and not is_right(results[0] * 1.05)


def flushed(x):
    return x.masked_fill(x.abs() < torch.finfo(x.dtype).smallest_normal, 0)


class FlushingProduct(torch.autograd.Function):
    """As a matrix unit of AMD's MI200: float16 operands without their subnormals, added up in float32."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return flushed(a.half()).float() @ flushed(b.half()).float()

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return FlushingProduct.apply(g, b.mT), FlushingProduct.apply(a.mT, g)


def flushing_calls():
    product, generator = FlushingProduct.apply, torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(3, 64, 64, generator=generator) * torch.tensor([1e-4, 30.0, 1e-5])[:, None, None]).half()
    codes, pairs = torch.randint(16, (64, 64), generator=generator), torch.tensor([0.5, 0.0]).expand(2, 64, 2).half()
    q, k, v = (torch.randn(3, 1, 1, 1100, 16, generator=generator) * 2).half()
    refimpl.define(
        {"operands": {"a": ["M", "K"], "b": ["K", "N"]}, "outputs": {"y": ["M", "N"]}}, lambda a, b: a @ b, name="times"
    )
    yield "addmm", (c, a, b), lambda c, a, b: c + product(a, b)
    yield "times", (a, b), product
    yield "int4_matmul", (3 * a, codes, 32, pairs), lambda x, *_: product(x, (codes.T - 8) * 0.5)
    yield "sdpa", (q, k, v * 1e-4), lambda q, k, v: product((product(q, k.mT) / 4).softmax(-1), v)


def test_flush_subnormals_covers_a_matrix_unit_that_flushes_and_no_more():
    for op, args, kernel in flushing_calls():
        result = flushed(kernel(*args).half())
        assert refimpl.check(result, op, *args).status == "fail", op
        assert refimpl.check(result, op, *args, allow=["flush_subnormals"]).ok, op
        assert not refimpl.check(-result, op, *args, allow=["flush_subnormals"]).ok, op


def test_a_result_that_flushing_could_take_most_of_is_no_evidence():
    _, (a, *others), kernel = next(each for each in flushing_calls() if each[0] == "int4_matmul")
    result = flushed(kernel(a / 4).half())
    assert refimpl.check(result, "int4_matmul", a / 4, *others, allow=["flush_subnormals"]).status == "inconclusive"


def test_flush_subnormals_covers_attentions_gradients():
    def kernel(q, k, v):
        if not (q.shape[:-2] == k.shape[:-2] == v.shape[:-2] and all(x.numel() for x in (q, k, v))):
            raise NotImplementedError
        scores = FlushingProduct.apply(q.float(), k.float().mT) / q.shape[-1] ** 0.5
        return FlushingProduct.apply(scores.softmax(-1), v.float()).half()

    run = {"dtypes": ["float16"], "suites": ["core"], "quick": True, "seed": 0, "isolate": False, "layouts": []}
    assert (report := accel.validate(kernel, "sdpa", allow=["flush_subnormals"], **run)).ok, report


@pytest.mark.parametrize("op", all_operators(), ids=lambda op: op.name)
def test_no_case_for_apples_gpus_holds_double_precision(op):
    (kernel,), _ = gather("torch", [op.name], {})
    kernel = _within_device(kernel, "mps:0")
    assert set(kernel.dtypes) == set(op.spec.dtypes) - {"float64", "complex128"}
    for dtype in {kernel.dtypes[0], kernel.dtypes[-1]}:
        space = Space(op, kernel.limits, dtype)
        recipes = [each.recipe for each in plan(space, ["core"], 0) if each.purpose in ("plain", "options")]
        seen = {x.dtype.name for case in (build(space, each) for each in recipes) for _, x in slots(case.values)}
        assert dtype in seen and not seen & {"float64", "complex128"}


def test_a_device_that_cannot_be_chosen_among_others_takes_an_index():
    assert not hasattr(torch.mps, "set_device")
    make_current(torch.device("mps:0"))


@pytest.mark.parametrize("device", ["CPU", "CUDA", "MPS", "XPU"])
def test_autocast_covers_the_operators_that_torchs_does(device):
    names = {"softmax": "softmax.int", "log_softmax": "log_softmax.int", "fft": "fft_fft", "rfft": "fft_rfft"}
    names |= {
        "cross_entropy": "nll_loss",
        "multi_head_attention": "_native_multi_head_attention",
        "varlen_attention": "scaled_dot_product_attention",
    }
    differing = []
    for op in all_operators():
        name = f"aten::{names.get(op.name, op.name)}"
        theirs = torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, f"Autocast{device}"
        )
        try:
            ours = _autocast_dtype(op, device.lower()) is not None
        except accel.UnsupportedCall:
            ours = True
        differing += [op.name] * (ours != theirs)
    assert not differing


@pytest.mark.parametrize(("how", "is_at_fault"), [(signal.SIGKILL, False), (signal.SIGSEGV, True)])
def test_a_huge_case_that_the_system_ends_for_lack_of_memory_is_untested(how, is_at_fault):
    def dies(x):
        if max(x.stride()) > 2**24:
            os.kill(os.getpid(), how)
        return F.mish(x)

    limits = {"axes": {"ndim": [2], "M": [5]}, "grad": False, "dtypes": ["float16"]}
    report = accel.validate(dies, "mish", device="cpu", seed=0, suites=["huge"], fail_fast=True, **limits)
    assert [each.symptom for each in report.findings] == ["crash"] * is_at_fault
    assert ("do not fit in the device's memory" in str(report)) != is_at_fault
    assert not report.ok  # nothing was judged
