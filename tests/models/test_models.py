import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import accel
import refimpl
from accel.validation.replay import replay
from accel.validation.settings import parse_settings


def training_step(dropout=0.0, wrap=lambda layer, x: layer(x)):
    """Makes one call each of attention, GELU, Mish, the loss and Adam."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout, "gelu", batch_first=True)
    out = F.mish(wrap(layer, torch.randn(3, 9, 16)) * 1, inplace=True)
    F.binary_cross_entropy_with_logits(out, torch.rand(out.shape)).backward()
    gradients = [each.grad.clone() for each in layer.parameters()]
    torch.optim.Adam(layer.parameters(), fused=True).step()
    return out, gradients, torch.rand(3)


class Faulty(TorchFunctionMode):
    """Stands for a device whose function is wrong."""

    def __init__(self, function, wrong):
        super().__init__()
        self.function, self.wrong = function, wrong

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        return (self.wrong if function is self.function else function)(*args, **kwargs or {})


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_an_audit_judges_a_training_step_and_changes_nothing(dropout):
    with accel.audit() as report:
        audited = training_step(dropout)
    torch.testing.assert_close(audited, training_step(dropout), rtol=0, atol=0)
    assert (report.ok, report.calls, report.judged) == (True, 5, 8), str(report)
    assert "PASS: 5 supported calls seen. Verdicts: 5 forward, 3 backward, 0 inconclusive." in str(report)


def test_a_wrong_gradient_is_one_failure_whose_case_replays():
    def wrong(x, approximate):
        return F.gelu(x).detach() + 0.5 * (x - x.detach())

    x = torch.linspace(-3, 3, 24).view(4, 6).t().requires_grad_()
    with Faulty(F.gelu, wrong), accel.audit() as report:
        (F.gelu(x) + F.gelu(2 * x) + x).sum().backward()
    (failure,) = report.failures
    assert (report.ok, failure.op, failure.count, report.judged) == (False, "gelu", 2, 4)
    assert "strides (1, 6)" in str(report)
    outcome = replay(failure.path, None, None, [], parse_settings(isolate=False), print)[2]
    assert (outcome.status, outcome.case.requires_grad) == ("pass", ("input",))


def test_a_gradient_that_is_cut_off_fails_even_beside_a_residual_connection():
    x = torch.ones(3, requires_grad=True)
    with Faulty(F.mish, lambda x, inplace: F.mish(x).detach()), accel.audit() as report:
        (F.mish(x) + x).sum().backward()
    assert "no gradient can reach `input`" in report.failures[0].summary


def test_a_patch_inside_an_audit_is_refused():
    with pytest.raises(refimpl.InvalidInput, match=r"with accel.patch\(\), accel.audit"), accel.audit(), accel.patch():
        pass


def test_a_large_call_is_judged_on_a_slice():
    def without_last_key(q, k, v, **options):
        return F.scaled_dot_product_attention(q, k[..., :-1, :], v[..., :-1, :])

    q = torch.randn(8, 8, 200, 16, generator=torch.Generator().manual_seed(0))
    with Faulty(F.scaled_dot_product_attention, without_last_key), accel.audit() as report:
        F.scaled_dot_product_attention(q, q, q)
    assert "query of shape (1, 8, 200, 16)" in report.failures[0].summary


def test_autocast_is_applied_before_judging():
    q = torch.randn(2, 2, 20, 16, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"), accel.audit() as report:
        assert F.scaled_dot_product_attention(q, q, q).dtype == torch.bfloat16
    assert report.ok, str(report)


def test_an_audit_that_judged_nothing_is_no_pass_and_says_why():
    with accel.audit() as report:
        F.gelu(torch.ones(3, device="meta"))
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            F.binary_cross_entropy(torch.full((2,), 3.0), torch.ones(2))
    assert (report.ok, report.calls, report.judged) == (False, 2, 0)
    assert "1 not checked: input holds 3" in str(report)


def test_a_patched_step_runs_our_kernels_and_passes_an_audit():
    with accel.patch() as routing, accel.audit() as report:
        patched = training_step()
    torch.testing.assert_close(patched, training_step())
    assert (routing.calls, routing.routed, report.ok) == (5, 5, True), f"{routing}\n{report}"


def test_a_checkpointed_forward_is_patched_both_times():
    with accel.patch() as routing:
        training_step(wrap=lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    assert routing.routed == 7


def test_a_named_backend_gets_what_it_takes_and_torch_the_rest():
    accel.register("gelu", backend="zeros", dtypes=["float32"])(lambda input: input * 0)
    with accel.patch(backend="zeros") as routing:
        results = [F.gelu(torch.ones(2, dtype=dtype)) for dtype in (torch.float32, torch.float64)]
    assert [bool(each.any()) for each in results] == [False, True]
    assert "1 left to torch: dtype is float64; it takes float32" in str(routing)
    assert F.gelu(torch.ones(2)).all()


def scores_and_probabilities():
    """Makes five supported calls, each spelt another way."""
    torch.manual_seed(0)
    x, bias = torch.randn(2, 5, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    scores = torch.baddbmm(torch.full((5, 5), -torch.inf).triu(1), x, x.mT, alpha=0.5)
    p = F.softmax(scores.bfloat16(), dim=-1, dtype=torch.float32)
    out = torch.log_softmax(bias.addmm(p[0], x[1]), 0, torch.float64).softmax(1)
    return out, torch.autograd.grad(out.square().sum(), (x, bias))


def test_softmaxes_and_products_are_met_under_each_of_their_names():
    with accel.patch() as routing, accel.audit() as report:
        patched = scores_and_probabilities()
    torch.testing.assert_close(patched, scores_and_probabilities())
    assert (routing.routed, report.ok, report.calls, report.judged) == (5, True, 5, 10), f"{routing}\n{report}"


def test_a_large_softmax_is_never_cut_across_its_rows():
    x = torch.randn(2000, 600, generator=torch.Generator().manual_seed(0))
    with Faulty(torch.softmax, lambda x, dim: x.softmax(dim) * 1.01), accel.audit() as report:
        x.log_softmax(0), torch.softmax(x, 0)
    (failure,) = report.failures
    assert (failure.op, "input of shape (2000, 262)" in failure.summary) == ("softmax", True), failure.summary


def test_products_that_are_not_ours_are_left_to_torch():
    whole, out, column = torch.ones(2, 2, dtype=torch.int64), torch.empty(2, 2), torch.ones(12_000, 1)
    with accel.patch() as routing:
        torch.addmm(whole, whole, whole), torch.addmm(*[whole.float()] * 3, out=out)
    assert (routing.calls, routing.routed, out.tolist()) == (2, 0, [[3, 3], [3, 3]])
    with Faulty(torch.addmm, lambda *_: None), accel.audit() as report:
        torch.addmm(column, column, column.T)
    assert "1 not checked: it cannot be cut down" in str(report)


def test_an_audit_says_that_it_cannot_judge_a_custom_functions_formula():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: 3 * gradient)

    with accel.audit(ops="all") as report:
        Doubling.apply(torch.randn(4, 8, requires_grad=True)).sum().backward()
    assert "Of Doubling, only the calls inside were judged" in str(report)
