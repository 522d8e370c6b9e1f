"""`accel.audit(ops=...)`: every aten call, and registered kernels however they are called."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
import refimpl
from accel.core.private_torch import DispatchMode
from accel.reference.trees import map_leaves
from accel.validation.replay import replay
from accel.validation.settings import parse_settings

aten = torch.ops.aten


class Faulty(DispatchMode):
    """Stands for a device on which one operator's results are changed."""

    def __init__(self, packet, change=lambda y: y * 1.001):
        super().__init__()
        self.packet, self.change = packet, change

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return map_leaves(result, torch.Tensor, self.change) if operator.overloadpacket is self.packet else result


def training_step():
    torch.manual_seed(0)
    convolution = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(2)]
    model = nn.Sequential(*convolution, nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu"), nn.Dropout(0.1))
    loss = F.cross_entropy(model(torch.randn(4, 3, 10, 10)).flatten(1), torch.arange(4))
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True).step()
    return loss, list(model.parameters()), torch.rand(3)


def test_a_training_step_is_judged_but_for_its_random_numbers_and_stays_as_it_is():
    with accel.audit(ops="all") as report:
        audited = training_step()
    torch.testing.assert_close(audited, training_step(), rtol=0, atol=0)
    assert report.ok and report.judged > 70 and 0 < report.unjudged_share < 0.01, str(report)
    assert "not checked, since it is random: " in str(report)


@pytest.mark.parametrize(
    ("packet", "op"),
    [
        (aten.mm, "matmul"),
        (aten.addmm, "addmm"),
        (aten.convolution_backward, "convolution_backward"),
        (aten.native_layer_norm, "native_layer_norm"),
        (aten._scaled_dot_product_flash_attention_for_cpu_backward, "scaled_dot_product_attention"),
    ],
)
def test_a_wrong_operator_is_the_only_one_named(packet, op):
    with Faulty(packet), accel.audit(ops="all") as report:
        training_step()
    assert {each.op for each in report.failures} == {op}, str(report)


def test_the_case_of_an_aten_call_replays_against_float64():
    x = torch.randn(30, 20)
    with Faulty(aten.mm), accel.audit(ops=["aten::mm"]) as report:
        (x @ x.T).exp()
    assert report.calls == 1 and report.unjudged == 1
    settings, path = parse_settings(isolate=False), report.failures[0].path
    assert replay(path, None, None, [], settings, print)[2].status == "pass"
    with open("port.py", "w") as file:
        file.write("def mm(a, b):\n    return a @ b * 1.001\n")
    assert replay(path, "port.py:mm", None, [], settings, print)[2].status == "fail"


LARGE = {
    aten.mm: lambda x: x @ x.T,
    aten.bmm: lambda x: x.view(6, 100, 500) @ x.view(6, 500, 100),
    aten.mul: lambda x: x * x[0],
    aten.sum: lambda x: x.sum(0),
    aten.cat: lambda x: torch.cat([x, x[:, :5]], 1),
    aten.embedding: lambda x: F.embedding(torch.arange(9), x),
    aten.native_layer_norm: lambda x: F.layer_norm(x, (500,), x[0], x[1]),
    aten.native_batch_norm: lambda x: F.batch_norm(x, torch.zeros(500), torch.ones(500), training=True),
    aten._foreach_mul: lambda x: torch._foreach_mul([x, x[0], x[1:], x.T, x[2]], [1.5, 2.5, 3.5, 4.5, 5.5]),
    aten.convolution_backward: lambda x: F.conv1d(x.view(60, 50, 100), x[:9].view(30, 50, 3)).square().sum().backward(),
}


@pytest.mark.parametrize("packet", LARGE, ids=str)
def test_a_large_call_is_judged_on_a_part(packet):
    x = torch.randn(600, 500, generator=torch.Generator().manual_seed(0)).requires_grad_()
    for factor in (1.0, 1.001):
        with Faulty(packet, lambda y, factor=factor: y * factor), accel.audit(ops=[str(packet)]) as report:
            LARGE[packet](x)
        assert (report.judged, report.ok) == (1, factor == 1), str(report)


def test_repeated_calls_are_judged_ever_more_rarely_and_the_report_says_so():
    x = torch.randn(300)
    with accel.audit(ops="all") as report:
        [x.exp() for _ in range(70)]
    assert (report.calls, report.judged, report.unjudged) == (70, 18, 52) and "the first 16 are judged" in str(report)


def test_ties_and_comparisons_with_numbers_are_no_faults():
    x = torch.randint(9, (40, 300), generator=torch.Generator().manual_seed(0)).bfloat16() / 10
    with accel.audit(ops=["topk", "sort", "max", "gt", "eq"]) as report:
        x.topk(7, sorted=False), x.sort(), x.max(0), x > 0.1, x == 0.3
    assert (report.ok, report.judged) == (True, 5), str(report)


def test_interpolation_complex_signs_and_factorisations_are_no_faults():
    x = torch.randn(1, 2, 50, 50, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with accel.audit(ops="all") as report:
        F.interpolate(x, scale_factor=1.7, mode="bilinear").square().sum().backward()
        F.grid_sample(x, x.detach().tanh().permute(0, 2, 3, 1), align_corners=False)
        torch.complex(x, x.mT).sgn(), torch.linalg.eigh(x @ x.mT)
    assert report.ok and "not unique" in str(report), str(report)


def test_a_recurrent_layer_is_held_to_the_plain_loop():
    layer, x = nn.LSTM(8, 16), torch.randn(7, 5, 8)
    with accel.audit(ops="all") as report:
        layer(x)[0].square().sum().backward()
    assert report.ok and not report.unjudged, str(report)
    if torch.backends.mkldnn.is_available():
        with Faulty(aten.mkldnn_rnn_layer_backward), accel.audit(ops="all") as report:
            layer(x)[0].square().sum().backward()
        assert [each.op for each in report.failures] == ["lstm"], str(report)


def test_inference_mode_hides_no_call():
    layer, x = nn.Linear(20, 30), torch.randn(2, 9, 20)
    with Faulty(aten.addmm), accel.audit(ops="all") as report, torch.inference_mode():
        layer(x)
    assert [each.op for each in report.failures] == ["addmm"], str(report)


def scaled_tanh(x, gain=2.0):
    return gain * np.tanh(x)


def scaled_tanh_backward(dy, x, gain):
    return dy * gain * (1 - np.tanh(x) ** 2)


def slope(x, gain):
    """Its factor is a tenth too large."""
    return 1.1 * gain * (1 - x.tanh() ** 2)


class ScaledTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain=3.0):
        ctx.slope = slope(x, gain)
        return gain * x.tanh()

    @staticmethod
    def backward(ctx, dy):
        return dy.mul_(ctx.slope), None


class CompiledApply(ScaledTanh):
    """As every one is from torch 2.14."""

    apply = vars(torch._C._FunctionBase)["apply"]


class ContextApart(CompiledApply):
    @staticmethod
    def forward(x, gain):
        return gain * x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = slope(*inputs)


@torch.library.custom_op("audited::scaled_tanh", mutates_args=())
def custom(x: torch.Tensor, gain: float = 3.0) -> torch.Tensor:
    return gain * x.tanh()


custom.register_autograd(
    lambda ctx, dy: (dy * ctx.slope, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "slope", slope(*inputs)),
)


def closure(factor):
    def kernel(values, gain=3.0):
        return gain * values.tanh().detach() + (values - values.detach()) * slope(values.detach(), gain) * factor

    return kernel


BY_NAME, APPLY = closure(1.0), ScaledTanh.apply
WAYS = {
    "by name": (BY_NAME, lambda x: BY_NAME(values=x)),
    "an autograd function": (ScaledTanh.apply, lambda x: APPLY(x, 0.5)),
    "a compiled apply": (CompiledApply.apply, lambda x, apply=CompiledApply.apply: apply(x, 0.5)),
    "with its context set apart": (ContextApart.apply, lambda x: ContextApart.apply(x, 0.5)),
    "a custom operator": (custom, custom),
    "torch.ops": (custom, torch.ops.audited.scaled_tanh),
    "an overload": (torch.ops.audited.scaled_tanh, lambda x: torch.ops.audited.scaled_tanh.default(x, 0.5)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_kernel_of_a_defined_operator_is_judged_however_it_is_called(way):
    kernel, call = WAYS[way]
    refimpl.define({"operands": {"x": ["*M", "N"]}}, scaled_tanh, scaled_tanh_backward)
    accel.register("scaled_tanh", backend="mine")(kernel)
    x, code = torch.randn(9, 40, requires_grad=True), BY_NAME.__code__
    with accel.audit() as usual:
        call(x)
    with accel.audit(ops=["scaled_tanh"]) as report:
        call(x).square().sum().backward()
        assert list(inspect.signature(BY_NAME).parameters) == ["values", "gain"]
    torch.testing.assert_close(x.grad, torch.autograd.grad(call(x).square().sum(), x)[0], rtol=0, atol=0)
    (failure,) = report.failures
    assert (usual.calls, report.calls, report.judged, failure.op) == (0, 1, 2, "scaled_tanh"), str(report)
    assert "mine" in failure.summary and "grad" in failure.summary and BY_NAME.__code__ is code


def gated_pair(x, weight):
    return x * weight, x * x


def gated_pair_backward(dy, dz, x, weight):
    return dy * weight + 2 * dz * x, dy * x


@pytest.mark.parametrize("rows", [9, 5000])
def test_a_kernel_with_two_outputs_is_judged_whole_or_on_rows_of_its_batch(rows):
    refimpl.define({"operands": {"x": ["*M", "N"], "weight": ["N"]}}, gated_pair, gated_pair_backward)
    x, weight = torch.randn(rows, 1000, requires_grad=True), torch.randn(1000, requires_grad=True)
    for is_right in (True, False):

        @accel.register("gated_pair", backend="pair")
        def kernel(x, weight, *, is_right=is_right):
            return x * weight, x * (x if is_right else x.detach())

        with accel.audit(ops=["gated_pair"]) as report:
            sum(y.sum() for y in kernel(x, weight)).backward()
        assert (report.judged, report.ok) == (2, is_right), str(report)
    assert f"x of shape ({min(rows, 524)}, 1000)" in report.failures[0].summary


def test_a_backward_kernel_is_judged_where_autograd_calls_it():
    @accel.register("mish_backward", backend="halved")
    def backward(grad_output, input):
        return aten.mish_backward(grad_output, input) / 2

    class Mish(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or F.mish(x))
        backward = staticmethod(lambda ctx, dy: backward(dy, *ctx.saved_tensors))

    with accel.audit(ops="all") as report:
        Mish.apply(torch.randn(300, requires_grad=True)).sum().backward()
    assert [each.op for each in report.failures] == ["mish_backward"], str(report)


def test_our_functions_are_judged_once_each_with_the_chosen_kernel():
    accel.register("gelu", backend="sigmoid_gelu")(lambda input: input * torch.sigmoid(1.702 * input))
    x, gelu = torch.randn(500, requires_grad=True), accel.gelu
    with accel.audit(ops="all") as report:
        gelu(x).backward(x.detach()), gelu(x.detach(), backend="sigmoid_gelu")
    assert (report.seen["gelu"], [each.op for each in report.failures]) == (2, ["gelu"]), str(report)
    assert "sigmoid_gelu" in report.failures[0].summary and "sigmoid" not in report.seen


def test_an_operator_that_nothing_describes_is_listed():
    @torch.library.custom_op("audited::unknown", mutates_args=())
    def unknown(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with accel.audit(ops="all") as report:
        unknown(torch.ones(3))
    assert (report.ok, report.unjudged) == (False, 1) and "audited.unknown 1" in str(report)


def test_a_patch_takes_the_same_ops_and_works_around_an_audit_of_all():
    with accel.patch(ops=["gelu"]) as routing, accel.audit(ops="all") as report:
        training_step()
    assert (routing.calls, routing.routed, report.ok) == (1, 1, True), f"{routing}\n{report}"


@pytest.mark.parametrize(("block", "ops"), [(accel.audit, ["gleu"]), (accel.audit, []), (accel.patch, ["mm"])])
def test_unknown_ops_are_refused(block, ops):
    with pytest.raises(refimpl.InvalidInput, match="operator"), block(ops=ops):
        pass
