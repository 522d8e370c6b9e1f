import functools
import os
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from support import python

import accel
import refimpl


def validate(kernel, op="mish", **settings):
    return accel.validate(kernel, op, **{"device": "cpu", "dtypes": ["float32"], "seed": 0, "quick": True} | settings)


def only_finding(report):
    assert not report.ok
    assert len(report.findings) == 1, str(report)
    return report.findings[0]


def strided(x):
    return F.mish(x.as_strided((x.numel(),), (1,))).view(x.shape)


def test_a_pass_says_what_it_covered_and_what_it_did_not():
    report = validate(lambda x: F.leaky_relu(x), "leaky_relu", grad=False)
    assert (report.ok, report.findings, report.warnings) == (True, [], [])
    assert "values other than negative_slope=0.01" in str(report) and "; gradients" in str(report)
    assert "N 0–70000" in str(report)
    assert not os.path.exists(".accel")


def test_one_fault_in_several_dtypes_is_one_finding_with_a_script_that_shows_it():
    finding = only_finding(validate(strided, dtypes=["float32", "bfloat16"]))
    assert (finding.dtypes, finding.count > 20) == (("float32", "bfloat16"), True)
    assert finding.case.args[0].size <= 8
    assert "passes once `input` is contiguous" in finding.causes[0]
    assert sorted(os.listdir(".accel/failures")) == [
        finding.path.with_suffix(end).name for end in (".py", ".safetensors")
    ]
    folders = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    assert "AssertionError" in python(finding.path.with_suffix(".py"), PYTHONPATH=folders).stderr
    cured = "\n".join(
        "kernel = torch.nn.functional.mish" if line.startswith("kernel =") else line
        for line in finding.script.splitlines()
    )
    assert python("-c", cured, PYTHONPATH="").returncode == 0


def test_two_faults_are_two_findings():
    report = validate(lambda x: strided(x).clamp(max=100), grad=False, suites=["core"])
    assert len(report.findings) == 2, str(report)
    assert ["contiguous" in str(each) for each in report.findings].count(True) == 1


def test_the_same_seed_gives_the_same_finding_and_the_default_seed_is_fresh():
    first, again = (only_finding(validate(strided, suites=["core"])) for _ in range(2))
    assert str(first) == str(again)
    assert len({validate(F.mish, seed=None, suites=["extreme"]).seed for _ in range(3)}) > 1


def segfault(x):
    import ctypes

    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        (segfault, "killed by SIGSEGV"),
        (lambda x: os._exit(3), "exited with status 3"),
        (lambda x: time.sleep(60), "no result after"),
        (lambda x: torch.empty(1 << 50), "can't allocate memory"),
        (lambda x: 1 // x.numel(), "ZeroDivisionError"),
    ],
)
def test_a_mishap_is_a_finding_and_the_run_goes_on(mishap, words):
    report = validate(lambda x: mishap(x) if x.shape == (0,) else F.mish(x), timeout=5, suites=["core"], quick=True)
    finding = only_finding(report)
    assert words in finding.summary
    assert finding.case.args[0].shape == (0,)
    assert "axes={" in str(finding)
    assert report.cells[0].passed > 100


def half_written(x):
    out = torch.empty(x.numel())
    out[: x.numel() // 4 * 4] = F.mish(x).reshape(-1)[: x.numel() // 4 * 4]
    return out.view(x.shape)


def beyond(x, count):
    return torch.empty(0).set_(x.untyped_storage(), x.storage_offset(), (count,))


def overruns_its_output(x):
    out = torch.empty(x.shape)
    beyond(out, -(-x.numel() // 8) * 8).zero_()
    return out.copy_(F.mish(x))


def overreads_through_a_maximum(x):
    return F.mish(x) + (beyond(x, x.numel() + 1)[-1] > 4e4)


class Lazy(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (half_written, "never written"),
        (overruns_its_output, "wrote past the end of a tensor"),
        (overreads_through_a_maximum, "reads out of bounds"),
        (lambda x: (beyond(x, x.numel() + 1)[-1].zero_(), F.mish(x))[1], "wrote outside `input`"),
        (lambda x: F.mish(x, inplace=True), "clobbers=['input']"),
        (lambda x: F.mish(x).as_subclass(Lazy), "must be a plain, dense torch.Tensor"),
        (lambda x: F.mish(x).double(), "has dtype float64; it must be float32"),
        (lambda x: None, "returned no out"),
        (lambda x: F.mish(x) * 0.95, "0.95 × the truth"),
    ],
)
def test_what_is_wrong_is_said(kernel, words):
    assert words in str(only_finding(validate(kernel, grad=False, layouts=["contiguous"], suites=["core"])))


def test_a_declared_clobber_is_no_fault_even_with_gradients():
    assert validate(lambda x: F.leaky_relu(x, inplace=True), "leaky_relu", clobbers=["input"]).ok


def test_a_missing_gradient_suggests_the_limit():
    assert "grad=False" in only_finding(validate(lambda x: F.mish(x.detach()))).summary


def test_noise_inside_the_bound_is_a_warning():
    report = validate(lambda x: F.mish(x) * (1 + 1.2e-7 * (torch.rand(x.shape) < 0.5)), suites=["core"], strict=True)
    assert report.ok
    assert ["differs between two identical calls" in each.summary for each in report.warnings] == [True]


def test_a_failure_that_does_not_repeat_is_still_a_finding(tmp_path):
    def once(x):
        first = not (tmp_path / "seen").exists()
        (tmp_path / "seen").touch()
        return F.mish(x) + first

    assert "did not repeat" in str(only_finding(validate(once)))


def test_the_extreme_suite_warns_unless_strict():
    lenient, strict = (validate(lambda x: F.mish(x.nan_to_num()), grad=False, strict=each) for each in (False, True))
    assert (lenient.ok, bool(lenient.warnings), strict.ok) == (True, True, False)


def picky(x):
    if x.dtype == torch.float16 or x.ndim > 2:
        raise NotImplementedError("not today")
    return F.mish(x)


def test_a_refusal_is_a_finding_only_against_a_declared_limit():
    report = validate(picky)
    assert report.ok
    assert "times: NotImplementedError: not today" in str(report)
    assert "declaration is wrong" in str(only_finding(validate(picky, axes={"ndim": [1, 2, 3]})))
    assert "declaration is wrong" in str(only_finding(validate(picky, dtypes=["float16"])))


def test_a_run_that_judged_nothing_is_no_pass():
    def never(x):
        raise NotImplementedError

    report = validate(never)
    assert (report.ok, report.findings) == (False, [])
    assert not validate(F.mish, axes={"N": [0]}).ok


def test_calling_torch_s_own_operator_can_be_forbidden():
    settings = {"forbid_torch": True, "suites": ["core"], "axes": {"N": [5], "M": [2]}}
    assert "aten::mish" in only_finding(validate(F.mish, **settings)).summary
    assert validate(lambda x: x * F.softplus(x, threshold=40).tanh(), **settings).ok


def test_ambient_settings_do_not_reach_the_kernel():
    with torch.no_grad(), torch.autocast("cpu"):
        assert validate(lambda x: F.mish(x) + (torch.is_autocast_enabled("cpu") or not x.is_floating_point())).ok


def test_what_does_not_pickle_can_run_in_this_process():
    generator = (each for each in ())
    kernel = lambda x: F.mish(x) if generator else None  # noqa: E731
    with pytest.raises(refimpl.InvalidInput, match="isolate=False"):
        validate(kernel)
    assert validate(kernel, isolate=False).ok


SMALL = {"axes": {"L": [3, 40], "S": [5, 64], "E": [8], "Ev": [8, 16], "ndim": [4]}, "layouts": [], "suites": ["core"]}


def test_a_backward_alone_is_sent_the_forward_s_results():
    def backward(g, q, k, v, *, output, lse):
        p = (q @ k.mT / 8**0.5 - lse[..., None]).exp()
        ds = p * (g @ v.mT - (g * output).sum(-1, keepdim=True)) / 8**0.5
        return ds @ k, ds.mT @ q, p.mT @ g

    assert validate(backward, "sdpa_backward", **SMALL).ok


@pytest.mark.parametrize(
    ("dropout", "words"),
    [
        (lambda p, rate: p / (1 - rate), "it should keep 75.0%"),
        (lambda p, rate: F.dropout(p, rate) * (1 - rate), "0.75 × the truth"),
    ],
)
def test_dropout_is_judged_by_its_recovered_mask(dropout, words):
    def attention(q, k, v, dropout_p):
        return dropout((q @ k.mT / 8**0.5).softmax(-1), dropout_p) @ v

    report = validate(attention, "sdpa", options={"dropout_p": [0.25]}, **SMALL)
    assert words in str(report)
    assert not report.ok


def test_dropout_that_ignores_the_seed_is_reported_untested():
    def attention(q, k, v, dropout_p):
        p = (q @ k.mT / 8**0.5).softmax(-1)
        own = torch.Generator().manual_seed(time.perf_counter_ns())
        return p * (torch.rand(p.shape, generator=own) >= dropout_p) / (1 - dropout_p) @ v

    report = validate(
        attention,
        "sdpa",
        options={"dropout_p": [0.0, 0.25]},
        **SMALL | {"axes": SMALL["axes"] | {"L": [40], "S": [64]}},
    )
    assert report.ok, str(report)
    assert "dropout, as the kernel's random numbers do not follow torch.manual_seed" in str(report)


def test_a_stride_that_overflows_32_bits_needs_the_huge_suite():
    def wraps(x):
        rows = [x[i if i * x.stride(0) < 2**31 else 0] for i in range(len(x))]
        return F.mish(torch.stack(rows))

    limits = {"axes": {"ndim": [2], "M": [5]}, "grad": False, "dtypes": ["float16"]}
    assert validate(wraps, **limits).ok
    assert "offsets pass 2³¹" in str(only_finding(validate(wraps, suites=["huge"], **limits)))


def test_tile_edges_of_the_flattened_input_are_constructed():
    report = validate(lambda x: F.mish(x) * (x.numel() != 257), quick=True, suites=["core"], grad=False)
    assert only_finding(report).case.args[0].size == 257


def test_what_a_partial_has_fixed_is_not_overridden():
    kernel, settings = (
        functools.partial(F.gelu, approximate="tanh"),
        {"suites": ["core"], "axes": {"N": [37], "M": [2]}},
    )
    assert validate(kernel, "gelu", **settings).ok
    assert "matches tanh GELU" in str(validate(kernel, "gelu", options={"approximate": ["none"]}, **settings))


@pytest.mark.parametrize("kernel", [torch.nn.Mish, lambda x: torch.ops.aten.mish(x) + 0 * torch.backends.cudnn.enabled])
def test_classes_and_torch_s_odd_modules_reach_the_worker(kernel):
    assert validate(kernel, suites=["core"], axes={"N": [5], "M": [2]}).ok


def test_limits_that_nothing_meets_are_named():
    with pytest.raises(refimpl.InvalidInput, match=r"no call of mish .* where\(dtype\)"):
        validate(F.mish, where=lambda dtype: dtype == torch.float32)


def test_jobs_find_what_one_process_finds():
    def kernel(x):
        return os.abort() if x.shape == (12, 1023) else strided(x)

    def found(jobs):
        report = validate(kernel, dtypes=["float32", "float16"], where=lambda N: N < 2000, suites=["core"], jobs=jobs)
        return [str(each) for each in report.findings], report.cells

    alone = found(1)
    assert (len(alone[0]), found(2)) == (2, alone)
