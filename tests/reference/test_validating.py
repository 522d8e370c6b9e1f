"""`accel.validate(reference=...)`: any torch function or module says what is right."""

import pytest
import torch
import torch.nn.functional as F
from reference.layers import BRIEF, example, fused, layer
from torch import nn

import accel
import refimpl
from accel.reference import batches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_right_kernel_passes_in_the_examples_dtype(dtype):
    report = accel.validate(fused if dtype != torch.float64 else layer, reference=layer, inputs=example(dtype), **BRIEF)
    assert report.ok and report.dtypes == [str(dtype)[6:]] and "sampled rounding" in str(report), report
    assert report.resolution < {torch.bfloat16: 0.03, torch.float16: 0.004}.get(dtype, 1e-5)


def test_a_lost_tail_is_shrunk_to_its_size():
    def kernel(x, w, b):
        k = x.shape[1] if x.shape[1] < 64 else x.shape[1] // 32 * 32
        return fused(x[:, :k], w[:, :k], b)

    (finding,) = accel.validate(kernel, reference=layer, inputs=example(), **BRIEF).findings
    assert finding.case.values["x"].shape == (1, 65) and "x_1" in " ".join(finding.causes), finding


def test_a_stride_that_is_ignored_is_named():
    def kernel(x, w, b):
        return fused(x, w, b.as_strided(b.shape, (1,)))

    report = accel.validate(kernel, reference=layer, inputs=example(), **BRIEF | {"budget": 100, "grad": False})
    assert any("`b`" in cause for finding in report.findings for cause in finding.causes), report


def test_strides_that_the_reference_refuses_are_no_finding():
    def reference(x):
        return x.view(-1).softmax(0)

    report = accel.validate(reference, reference=reference, inputs=torch.randn(4, 6), **BRIEF)
    assert report.ok and "cases that the reference does not take" in str(report), report


def test_empty_and_strided_cases_keep_the_reference_from_torchs_fused_attention():
    """Some of those kernels end the process on such calls, and the reference runs in the caller's."""
    fused_calls = []

    def reference(q):
        fused_calls.append(torch.backends.cuda.flash_sdp_enabled() and not (q.numel() and q.is_contiguous()))
        return F.scaled_dot_product_attention(q, q, q)

    def kernel(q):
        return reference(q.clone(memory_format=torch.contiguous_format)) if q.numel() else q * 1

    report = accel.validate(kernel, reference=reference, inputs=torch.randn(2, 3, 5, 8), **BRIEF)
    assert report.ok and 0 in set().union(*report.cells[0].tried.values()) and not any(fused_calls), report


class Block(nn.Module):
    def __init__(self, eps=1e-5, momentum=0.1):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6, eps, momentum)

    def forward(self, x):
        return F.max_pool2d(self.norm(self.conv(x)).relu_(), 2)


class NoGain(Block):
    def forward(self, x):
        y = self.conv(x)
        y = F.batch_norm(y, self.norm.running_mean, self.norm.running_var, None, self.norm.bias, True)
        return F.max_pool2d((y + 0 * self.norm.weight[:, None, None]).relu(), 2)


GIVEN = BRIEF | {"sizes": "given", "budget": None, "fail_fast": True}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kernel", "wrong"),
    [(Block, None), (NoGain, "out"), (lambda: Block(eps=1e-3), "out"), (lambda: Block(momentum=0.2), "norm_running")],
)
def test_a_modules_parameters_and_buffers_are_operands(kernel, wrong, dtype):
    reference, kernel = Block(), kernel()
    before = {name: x.clone() for name, x in reference.state_dict().items()}
    report = accel.validate(kernel, reference=reference, inputs=torch.rand(4, 3, 10, 10), dtypes=[dtype], **GIVEN)
    assert report.ok if wrong is None else report.findings[0].summary.startswith(wrong), report
    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)
    assert all(x.grad is None for x in (*kernel.parameters(), *reference.parameters()))


def test_a_parameters_gradient_is_judged():
    class Halved(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias / 2 + self.bias.detach() / 2)

    report = accel.validate(Halved(8, 16), reference=nn.Linear(8, 16), inputs=torch.randn(4, 8), **BRIEF)
    assert "bias.grad is 0.5 × the truth" in report.findings[0].causes, report


def test_recurrence_and_several_outputs():
    settings = GIVEN | {"inputs": torch.randn(3, 2, 4), "reference": nn.LSTM(4, 8, 2), "budget": 10}

    class StaleCell(nn.LSTM):
        def forward(self, x):
            return (found := super().forward(x))[0], (found[1][0], super().forward(x[:-1])[1][1])

    assert accel.validate(nn.LSTM(4, 8, 2), **settings).ok
    assert accel.validate(StaleCell(4, 8, 2), **settings).findings[0].summary.startswith("out3")


def test_whole_numbers_must_be_right_unless_rounding_decides_them():
    def reference(x, w):
        return (x @ w).argmax(-1)

    settings = GIVEN | {"inputs": (torch.randn(64, 16).bfloat16(), torch.randn(16, 40).bfloat16())}
    assert accel.validate(lambda x, w: reference(x.float(), w.float()), reference=reference, **settings).ok
    assert accel.validate(lambda x, w: reference(x, w[:, :-1]), reference=reference, **settings).findings


def test_an_update_in_place():
    def step(param, grad, lr):
        param.sub_(lr * grad)

    settings = GIVEN | {"reference": step, "inputs": (torch.randn(6, 40), torch.randn(6, 40), 0.1)}
    assert accel.validate(lambda param, grad, lr: param.add_(grad, alpha=-lr), **settings).ok
    assert (
        accel.validate(lambda param, grad, lr: param - lr * grad, **settings)
        .findings[0]
        .summary.startswith("param_after")
    )
    spoiling = accel.validate(lambda param, grad, lr: param.sub_(grad.data.mul_(lr)), **settings)
    assert spoiling.findings[0].symptom == "memory", spoiling


class Pooled(nn.Module):
    def __init__(self, spoil=lambda y: y):
        super().__init__()
        self.linear, self.norm, self.spoil = nn.Linear(150, 160), nn.BatchNorm1d(160), spoil

    def forward(self, x):
        y = self.spoil(self.norm(self.linear(x)).tanh())
        return y, y.mean(), y.square().sum(0)


def one_element(y):
    return y.index_put((torch.tensor(333), torch.tensor(159)), y.new_tensor(3.0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("spoil", "ok"),
    [(lambda y: y, True), (one_element, False), (lambda y: y.roll(64, 0), False), (lambda y: y * 1.03, False)],
)
def test_a_large_example_is_folded_and_still_judged_in_every_element(spoil, ok, dtype, monkeypatch):
    monkeypatch.setattr(batches, "WHOLE", 20_000)
    monkeypatch.setattr(batches, "_ROWS_AT_ONCE", 5_000)
    monkeypatch.setattr(batches, "POOLS", (4093,))
    report = accel.validate(Pooled(spoil), reference=Pooled(), inputs=torch.randn(512, 150), dtypes=[dtype], **GIVEN)
    assert report.ok == ok and "batches of more than 64 distinct rows" in str(report), report
    assert not ok or report.resolution < 0.1


def rows_of(x):
    return x.softmax(-1), x.argmax(-1)


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y.roll(1, 0),
        lambda y: torch.cat([y[:16], torch.zeros_like(y[16:])]),
        *(lambda y, row=row: torch.cat([y[:-1], y[row : row + 1]]) for row in range(3)),
    ],
)
def test_a_batch_of_two_distinct_rows_hides_neither_most_rows_being_wrong_nor_one(spoil, which, monkeypatch):
    def kernel(x):
        return tuple(spoil(y) if i == which else y for i, y in enumerate(rows_of(x)))

    monkeypatch.setattr(batches, "WHOLE", 2_000)
    monkeypatch.setattr(batches, "_ROWS_AT_ONCE", 100)
    report = accel.validate(kernel, reference=rows_of, inputs=torch.randn(64, 3, 20), grad=False, **GIVEN)
    assert report.status == "fail" and "batches of more than 2 distinct rows" in str(report), report


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy() * 2)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(4, 6)

    def forward(self, x):
        self.hidden = self.hidden.copy_(x).tanh()
        return self.hidden * 2


@pytest.mark.parametrize(
    ("kernel", "keywords", "message"),
    [
        (F.relu, {"reference": F.dropout}, "it is random: it calls bernoulli"),
        (F.relu, {"reference": Counting()}, "two calls on the same inputs gave different results"),
        (F.relu, {"reference": Remembering()}, "keeps state from call to call in hidden. Register it as a buffer"),
        (F.relu, {"reference": through_numpy}, "cannot run in float64: it takes numbers out of torch with numpy"),
        (F.relu, {"reference": lambda x: x / x.std().item()}, "cannot run in float64: it reads a computed number"),
        (F.relu, {"reference": lambda x: (x.view(torch.int32) >> 1).view(x.dtype)}, "reads the bits of a float"),
        (F.relu, {"reference": lambda x: x @ x}, "the reference <lambda> raised RuntimeError on these inputs"),
        (F.relu, {"reference": lambda: 0}, "the inputs do not fit the reference's parameters"),
        (lambda: 0, {"reference": F.relu}, "does not take the reference's arguments"),
        (
            nn.Sequential(nn.Linear(6, 2)),
            {"reference": nn.Linear(6, 2)},
            "only the reference has weight and bias, and only",
        ),
        (nn.Linear(6, 3), {"reference": nn.Linear(6, 2)}, r"weight has shape \(3, 6\) in the kernel's module"),
        (F.relu, {"reference": F.relu, "inputs": None}, "a reference needs example arguments"),
        (F.relu, {"reference": F.relu, "inputs": [3]}, "hold no floats"),
        (F.relu, {"reference": F.relu, "op": "gelu"}, "Give one of them"),
        (F.relu, {"reference": F.relu, "sizes": "all"}, "unknown value of sizes"),
        (F.relu, {"op": "gelu"}, "inputs and sizes describe the calls of a reference"),
    ],
)
def test_a_reference_that_cannot_serve_gets_one_message(kernel, keywords, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        accel.validate(kernel, **BRIEF | {"inputs": torch.randn(4, 6)} | keywords)


def test_a_module_and_inputs_made_in_inference_mode_are_judged_with_gradients():
    with torch.inference_mode():
        module, x = nn.Linear(3, 3), torch.randn(4, 3)
        settings = BRIEF | {"budget": 12}
        assert accel.validate(module, reference=module, inputs=x, **settings).ok
        report = accel.validate(lambda x: F.silu(x).detach(), reference=F.silu, inputs=x, **settings)
    assert not report.ok and "grad" in str(report), report


def test_the_callers_autocast_does_not_widen_the_bounds():
    def narrow(x, w, b):
        return layer(x.bfloat16(), w.bfloat16(), b.bfloat16()).float()

    settings = BRIEF | {"budget": 8, "inputs": example(), "reference": layer}
    with torch.autocast("cpu", torch.bfloat16):
        right, wrong = accel.validate(layer, **settings), accel.validate(narrow, **settings, fail_fast=True)
    assert right.ok and right.resolution < 1e-5 and not wrong.ok, (right, wrong)


def test_a_pass_says_when_no_gradient_was_judged():
    report = accel.validate(layer, reference=layer, inputs=example(), **BRIEF | {"budget": 1})
    assert report.ok and "gradients, since no case with them gave evidence" in " ".join(str(report).split()), report
