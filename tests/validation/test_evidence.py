"""A pass needs evidence, and says what it lacks."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import accel_command

import accel
import refimpl

SMALL = {"dtypes": ["float32"], "suites": ["core"], "quick": True, "seed": 0, "isolate": False}


def first_block_only(backward):
    """A softmax that is wrong past 1,024 columns."""

    def forward(ctx, x, dim):
        if x.ndim == 0 or x.shape[dim] <= 1024:
            return x.softmax(dim)
        return (x - x.narrow(dim, 0, 1024).logsumexp(dim, keepdim=True)).exp()

    methods = {"forward": staticmethod(forward)} | ({"backward": staticmethod(backward)} if backward else {})
    function = type("FirstBlockOnly", (torch.autograd.Function,), methods)
    return lambda x, dim=-1: function.apply(x, dim)


def raising(error):
    def backward(ctx, g):
        raise error

    return backward


@pytest.mark.parametrize(
    ("backward", "symptom"),
    [(None, "no gradient"), (raising(NotImplementedError), "no gradient"), (raising(KeyError), "exception")],
)
def test_a_backward_that_raises_is_a_finding_and_the_forward_is_still_judged(backward, symptom):
    report = accel.validate(first_block_only(backward), "softmax", **SMALL)
    assert sorted(each.symptom for each in report.findings) == sorted([symptom, "wrong"]), report
    assert "grad=False" in str(next(each for each in report.findings if each.symptom == symptom))


def test_a_released_entry_for_a_missing_backward_accepts_it_and_nothing_else(tmp_path):
    entry = 'op = "softmax"\nkernel = "*"\nsymptom = "refusal"\ncauses = ["grad"]\nmessage = "You must implement"'
    (tmp_path / "known.toml").write_text(f'format = 1\n[[known]]\n{entry}\nreason = "later"')
    report = accel.validate(first_block_only(None), "softmax", known="known.toml", **SMALL)
    assert [[each.symptom for each in found] for found in (report.known, report.findings)] == [
        ["no gradient"],
        ["wrong"],
    ]


def refusing(function, takes):
    def kernel(*args):
        if not takes(*args):
            raise NotImplementedError("not for this")
        return function(*args)

    return kernel


@pytest.mark.parametrize(
    ("op", "function", "takes"),
    [
        ("softmax", lambda x: x * 0 + 1, lambda x: x.numel() <= 1),
        ("softmax", lambda x: x * 0 + 1, lambda x: x.shape[-1:] == (1,)),
        ("sdpa", F.scaled_dot_product_attention, lambda q, k, v: k.shape[-2] == 1 and k.shape == v.shape),
    ],
)
def test_a_kernel_that_takes_only_trivial_calls_is_no_pass(op, function, takes):
    report = accel.validate(refusing(function, takes), op, **SMALL)
    assert not report.ok and not report.findings
    assert "no case with several elements along each axis passed" in str(report)


def test_a_pass_names_what_the_kernel_refused_throughout():
    def kernel(x, negative_slope=0.01):
        if (x.requires_grad and x.numel() > 1) or negative_slope < 0 or 0 in x.stride():
            raise NotImplementedError
        return F.leaky_relu(x, negative_slope)

    report = accel.validate(kernel, "leaky_relu", **SMALL)
    assert report.ok and "gradients, which it refused" in str(report) and "negative_slope=-" in str(report)


def test_a_declared_axis_of_one_is_evidence():
    assert accel.validate(lambda x: x * 0 + 1, "softmax", axes={"N": [1]}, **SMALL).ok


def test_a_short_run_has_evidence_although_the_limits_make_its_plain_cases_thin():
    """With one batch and one head of keys, only grouped heads give the queries several."""
    limits = {"axes": {"B": [1], "Hkv": [1], "G": [1, 2], "E": [16], "Ev": [16]}, "options": {"enable_gqa": [True]}}
    report = accel.validate("torch", "sdpa", device="cpu", budget=6, **limits, **SMALL | {"quick": False})
    assert report.ok, str(report)


def in_tiles(q, k, v):
    is_dense = all(x.is_contiguous() and x.ndim == 4 and x.shape == q.shape for x in (q, k, v))
    return is_dense and q.shape[-1] == 32 and q.shape[-2] % 64 == 0 and q.numel() > 0


def exact_attention(q, k, v):
    return ((q.double() @ k.double().mT / q.shape[-1] ** 0.5).softmax(-1) @ v.double()).to(q.dtype)


def without_the_maximum(q, k, v):
    weights = (q @ k.mT / q.shape[-1] ** 0.5).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def first_two_tiles(q, k, v):
    return exact_attention(q, k[..., :128, :], v[..., :128, :])


@pytest.mark.parametrize("function", [exact_attention, without_the_maximum, first_two_tiles])
def test_refusals_steer_the_run_to_what_the_kernel_takes(function):
    report = accel.validate(refusing(function, in_tiles), "sdpa", grad=False, **SMALL)
    (cell,) = report.cells
    assert (report.ok, bool(report.findings)) == (function is exact_attention, function is not exact_attention), report
    assert cell.purposes["steered by refusals"] >= 20


@pytest.mark.parametrize("array", [torch.clone, lambda x: x.numpy().copy()], ids=["torch", "numpy"])
def test_a_result_in_an_inputs_memory_is_refused(array):
    generator = torch.Generator().manual_seed(0)
    x, g = (array(torch.rand(6, 4, generator=generator)) for _ in "xg")
    state = [[array(torch.ones(4)) for _ in range(2)] for _ in range(3)]
    calls = [
        (x, "leaky_relu", x),  # as an in-place ReLU leaves it
        (x[1:], "gelu", x[:-1]),
        (g, "gelu_backward", g, x),
        (g, "leaky_relu_backward", g, x),  # at these inputs the gradient is g itself
        ((state[0][::-1],), "fused_adagrad", *state, [1.0, 1.0]),
        ((state[2],), "fused_adagrad", *state, [1.0, 1.0]),
    ]
    for call in calls:
        with pytest.raises(refimpl.InvalidInput, match="shares memory"):
            refimpl.check(*call)
    with pytest.raises(refimpl.InvalidInput, match="shares memory with the argument weight"):
        refimpl.check(g, "binary_cross_entropy", x, x, weight=g, reduction="none")


def test_a_result_beside_an_input_or_rightly_a_view_of_it_is_judged():
    both = torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
    both[:, 1] = F.mish(both[:, 0])
    assert refimpl.check(both[:, 1], "mish", both[:, 0]).ok
    g, c, a, b = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))
    verdict = refimpl.check((g,), "addmm_backward", g, c, a, b)
    assert verdict.ok and "not judged, as the result lacks them: dA and dB" in str(verdict)
    with pytest.raises(refimpl.InvalidInput, match="shares memory"):
        refimpl.check((g.mul_(7),), "addmm_backward", g, c, a, b)


def test_an_output_that_stays_as_it_was_is_no_evidence_for_the_others():
    p, g, zeros = torch.full((10,), 8.0).bfloat16(), torch.ones(10).bfloat16(), torch.zeros(10).bfloat16()
    before, unchanged = ([p], [g], [zeros], [zeros], [], [torch.tensor(1.0)]), ([p.clone()], [g.clone()])
    assert refimpl.check(unchanged, "fused_adam", *before).status == "inconclusive"
    assert refimpl.check(unchanged, "fused_adam", *before, found_inf=torch.tensor(1.0)).ok


def test_a_kernel_that_takes_only_skipped_steps_is_no_pass():
    def kernel(params, grads, sums, steps, found_inf=None):
        if found_inf != 1:
            raise NotImplementedError

    assert not accel.validate(kernel, "fused_adagrad", **SMALL).ok


@pytest.mark.parametrize(
    ("formula", "right"),
    [
        (lambda x: np.max(x, -1), lambda x: x.amax(-1)),
        (lambda x: np.min(x - 9, -1), lambda x: (x - 9).amin(-1)),
        (lambda x: np.maximum(x, 5.0), lambda x: x.clamp(min=5)),
        (lambda x: np.minimum(x, -5.0), lambda x: x.clamp(max=-5)),
        (lambda x: np.clip(x, 2.0, 3.0), lambda x: x.clamp(2, 3)),
    ],
)
def test_a_nan_passes_through_a_maximum_or_a_minimum(formula, right):
    x = torch.tensor([[torch.nan, 2.0, -3.0], [3.0, 4.0, 1.0]])
    refimpl.define({"operands": {"x": ["M", "N"]}}, formula, name="extreme")
    assert refimpl.check(right(x), "extreme", x).ok
    assert refimpl.check(right(x.nan_to_num(0.0)), "extreme", x).status == "fail"


def test_a_nan_passes_through_amsgrads_maximum():
    state = [[np.float32([value, 1.0])] for value in (1.0, np.nan, 0.0, 0.0, 9.0)]
    truth = refimpl.fused_adam(*state, [1.0], amsgrad=True)
    result = [[each[0].astype(np.float32)] for each in truth]
    assert refimpl.check(tuple(result), "fused_adam", *state, [1.0], amsgrad=True).ok
    result[4][0][0] = 9.0
    assert not refimpl.check(tuple(result), "fused_adam", *state, [1.0], amsgrad=True).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "formula",
    [
        lambda p, q: np.sign(p - q),
        lambda p, q: np.sign(abs(q - p) * 0.3),
        lambda p, q: np.sign(np.sqrt((p - q) ** 2) / q),
        lambda p, q: np.where(2 * p > q + 0.5, 1.0, 0.0),
        lambda p, q: np.floor(p + q) - 1,
        lambda p, q: np.sign((p - q)[:, None] @ q[None])[:, 0],
    ],
)
def test_an_exact_tie_of_exact_inputs_has_no_doubt(formula, dtype):
    p, q = torch.tensor([0.5, 3.0], dtype=dtype), torch.tensor([0.5, 0.25], dtype=dtype)
    truth = refimpl.define({"operands": {"p": ["N"], "q": ["N"]}}, formula, name="tie")(p, q)
    assert truth[0] == 0
    for first in (0.0, 1.0, -1.0):
        assert refimpl.check(torch.tensor([first, truth[1]], dtype=dtype), "tie", p, q).ok == (first == 0)


def test_a_tie_that_rounding_decides_keeps_its_doubt():
    refimpl.define({"operands": {"p": ["N"], "q": ["N"]}}, lambda p, q: np.sign(p * p - q), name="near_tie")
    p = torch.tensor([1.1, 3.0])
    q = (p * p).index_fill(0, torch.tensor(1), 1.0)
    assert all(refimpl.check(torch.tensor([each, 1.0]), "near_tie", p, q).ok for each in (0.0, 1.0, -1.0))


def test_a_pass_lists_what_it_did_not_run():
    flags = "--dtype float32 --suite core --quick --layout sliced --axis N=4,8 --no-grad --json report.json"
    done = accel_command("validate", "torch", "--op", "mish", *flags.split())
    with open("report.json") as file:
        (cell,) = json.load(file)["results"]
    assert done.returncode == 0
    for text in ("the huge suite", "the extreme suite", "bfloat16", "gradients", "transposed", "N other than 4, 8"):
        assert text in done.stdout.partition("not run: ")[2] and text in " ".join(cell["untested"])


def test_an_audit_says_how_much_it_did_not_judge():
    x, w = torch.ones(4, 8, requires_grad=True), torch.ones(16, 8)
    with accel.audit() as report:
        hidden = F.linear(x * x.square().mean(-1, keepdim=True).rsqrt(), w)
        F.gelu(hidden.view(2, 32).t().contiguous().float()).sum().backward()
    unjudged = 32 + 32 + 4 + 32 + 2 * 4 * 8 * 16 + 64  # square, mean, rsqrt, mul, linear and sum
    assert (report.ok, report.unjudged, report.unjudged_share) == (True, 6, unjudged / (unjudged + 64))
    assert "Not judged: 6 calls, with 94.9% of the arithmetic" in str(report) and "linear 1" in str(report)
