"""The target `native`: torch's own kernels, uncorrected."""

import dataclasses
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, accel_command, python

import accel
from accel.backends import native
from accel.dispatch import registry
from accel.reports.junit_report import as_junit
from accel.runtime.targets import load_target
from refimpl import InvalidInput
from refimpl.core.operators import all_operators, find_operator

TINY = {"axes": {"ndim": [2], "M": [3], "N": [40]}, "layouts": ["contiguous"], "suites": ["core"]}
RUN = {"device": "cpu", "seed": 0, "quick": True, "jobs": 1}
as_measured = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other versions have other faults")


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    yield
    sys.modules.pop("native", None)


def on_a_port(monkeypatch, mish, **keywords):
    """The report for a torch whose Mish is this function."""
    monkeypatch.setattr(F, "mish", mish)
    return accel.validate("native", "mish", isolate=False, **RUN | TINY | keywords)


def test_every_operator_has_a_kernel_with_no_allowance_that_dispatch_does_not_know():
    kernels = load_target("native")
    assert [each.operator for each in kernels] == all_operators()
    assert not any(each.limits.allow for each in kernels)
    assert "native" not in registry.backend_names()
    with pytest.raises(InvalidInput, match="unknown backend"):
        accel.gelu(torch.ones(3), backend="native")


@pytest.mark.parametrize(
    ("functions", "refusal"), [(("torch:tanh",), None), (("torch:absent",), "has no torch.absent"), ((), "no function")]
)
def test_a_spec_alone_gives_the_kernel(monkeypatch, functions, refusal):
    mish = find_operator("mish")
    new = dataclasses.replace(mish, spec=dataclasses.replace(mish.spec, name="new", torch_functions=functions))
    monkeypatch.setattr(native, "all_operators", lambda: [new])
    (kernel,), x = native.native_kernels(), torch.arange(3.0)
    if refusal:
        with pytest.raises(NotImplementedError, match=refusal):
            kernel.function(x)
    else:
        assert torch.equal(kernel.function(x), x.tanh())


def test_options_that_torch_lacks_keep_their_defaults(monkeypatch):
    def older(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None): ...

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", older)
    kernels = {each.operator.name: each for each in load_target("native")}
    assert kernels["scaled_dot_product_attention"].limits.options["softcap"] == (None,)
    assert kernels["varlen_attention"].convention.options == ("scale",)


@pytest.mark.parametrize(
    ("error", "is_refusal"),
    [
        (RuntimeError("\"mish_cpu\" not implemented for 'Half'"), True),
        (NotImplementedError("The operator 'aten::mish' is not currently implemented for the MPS device."), True),
        (TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."), True),
        (TypeError("BFloat16 is not supported on MPS"), True),
        (RuntimeError("Unsupported dtype Half"), True),
        (RuntimeError("FlashAttention only support fp16 and bf16 data type"), True),
        (RuntimeError("false INTERNAL ASSERT FAILED at DispatchStub.cpp:2. DispatchStub: missing kernel for x"), True),
        (RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"), True),
        (RuntimeError("Expected mat_a to be Float32, BFloat16 or Float16 matrix, got Double"), True),
        (RuntimeError("mat2 shape (16x1) must be divisible by 16"), True),
        (RuntimeError("expected data_ptr to be aligned to 16 bytes"), True),
        (RuntimeError("CUDA error: operation not supported"), False),
        (RuntimeError("MKL FFT error: Intel oneMKL DFTI ERROR: Inconsistent configuration parameters"), False),
        (RuntimeError("LSE is not correctly aligned (strideH)"), False),
        (TypeError("unsupported operand type(s) for +: 'int' and 'NoneType'"), False),
        (IndexError("Dimension out of range"), False),
    ],
)
def test_which_errors_are_refusals(error, is_refusal):
    assert native.Native("mish", "torch.nn.functional:mish").is_refusal(error) == is_refusal


def test_a_dtype_that_a_port_lacks_is_unsupported(monkeypatch):
    def mish(x, right=F.mish):
        if x.dtype == torch.float16:
            raise RuntimeError("\"mish\" not implemented for 'Half'")
        return right(x)

    report = on_a_port(monkeypatch, mish, dtypes=["float32", "float16"])
    assert report.ok
    assert [cell.word for cell in report.cells] == ["pass", "unsupported"]
    assert "support: 1 pass, 1 unsupported" in str(report)
    assert "not implemented for 'Half'" in str(report)


def test_a_backward_that_a_port_lacks_is_marked_and_the_forward_is_still_judged(monkeypatch):
    right = F.mish

    class Forward(torch.autograd.Function):
        factor = 1.0

        @staticmethod
        def forward(ctx, x):
            return right(x) * Forward.factor

    report = on_a_port(monkeypatch, Forward.apply, dtypes=["float32"])
    assert report.ok
    assert "[b] torch refused the backward" in str(report)
    Forward.factor = 1.01
    assert [each.symptom for each in on_a_port(monkeypatch, Forward.apply, dtypes=["float32"]).findings] == ["wrong"]


def test_any_other_error_is_a_finding(monkeypatch):
    def mish(x):
        raise RuntimeError("the launch failed")

    report = on_a_port(monkeypatch, mish, dtypes=["float32"])
    assert [each.symptom for each in report.findings] == ["exception"]


@as_measured
def test_a_crash_and_an_absent_operator_leave_the_rest_to_run():
    ops = "transform_bias_rescale_qkv,sparsify_2_4,mish"
    flags = ["--dtype", "float32", "--no-grad", "--layout", "contiguous", "--suite", "core", "--quick", "--seed", 0]
    done = accel_command("validate", "native", "--op", ops, "--device", "cpu", *flags, "--json", "report.json")
    document = json.loads(Path("report.json").read_text())
    assert done.returncode == 1, done.stderr
    assert [(each["op"], each["symptom"]) for each in document["findings"]] == [("transform_bias_rescale_qkv", "crash")]
    assert "support: 1 pass, 1 FAIL (failing cases / cases run), 1 unsupported" in done.stdout


def test_an_absent_operator_fails_no_run_but_is_no_pass_alone(monkeypatch):
    def absent(x):
        raise NotImplementedError("Could not run 'aten::mish' with arguments from the 'XPU' backend.")

    report = on_a_port(monkeypatch, absent, dtypes=["float32"])
    assert report.status == "nothing judged"
    report.cells += accel.validate("native", "gelu", dtypes=["float32"], isolate=False, **RUN | TINY).cells
    assert report.ok
    assert b'errors="0"' in as_junit(report)


@as_measured
def test_a_fault_that_the_torch_backend_corrects_is_found_replayed_confirmed_and_accepted():
    keywords = RUN | TINY | {"dtypes": ["float16"], "grad": False}
    assert accel.validate("torch", "log_softmax", **keywords).ok
    findings = accel.validate("native", "log_softmax", **keywords).findings
    finding = findings[0]
    assert "import accel" not in finding.script
    assert accel_command("replay", finding.path).returncode == 1
    done = python(ROOT / "docs" / "confirm_case.py", finding.path.with_suffix(".py"))
    assert done.stdout.startswith("confirmed"), done.stdout + done.stderr
    entries = "\n".join(each.entries for each in findings).replace('reason = ""', 'reason = "it rounds the sum"')
    Path("known.toml").write_text(f"format = 1\n{entries}")
    report = accel.validate("native", "log_softmax", known="known.toml", **keywords)
    assert report.ok and report.known


def test_an_adapter_needs_only_torch_and_is_right():
    (kernel,) = (each for each in load_target("native") if each.operator.name == "int4_matmul")
    exec("\n".join(kernel.function.source()), names := {"torch": torch})
    torch.manual_seed(0)
    arguments = torch.randn(3, 64), torch.randint(16, (16, 64), dtype=torch.uint8), 32, torch.rand(2, 16, 2)
    assert accel.int4_matmul(*arguments).allclose(names["kernel"](*arguments), atol=1e-4)


@pytest.mark.slow
def test_as_tests_has_an_item_for_each_dtype():
    Path("test_port.py").write_text(
        f"import accel\ntest_mish = accel.as_tests('native', 'mish', dtypes=['float32'], **{RUN | TINY})\n"
        f"test_absent = accel.as_tests('native', 'sparsify_2_4', dtypes=['float32'], **{RUN})\n"
    )
    done = python("-m", "pytest", "-q", "-p", "accel.pytest_plugin", "-p", "no:cacheprovider", "test_port.py")
    assert "1 passed, 1 skipped" in done.stdout, done.stdout


def test_a_users_backend_of_that_name_goes_first(own_registry):
    accel.register("mish", backend="native")(lambda x: x)
    assert [each.is_native for each in load_target("native")] == [False]
    assert all(each.is_native for each in load_target("torch.native"))


def test_so_does_a_users_module_but_not_a_mere_folder(own_registry):
    Path("native").mkdir()
    assert all(each.is_native for each in load_target("native"))
    Path("native/__init__.py").write_text("import accel\n@accel.register('mish')\ndef mine(x): return x\n")
    assert [each.name for each in load_target("native")] == ["mine"]


@pytest.mark.parametrize(("writes_in_gaps", "symptoms"), [(True, ["memory"]), (False, [])])
def test_the_script_of_an_update_in_place_shows_a_stray_write(monkeypatch, writes_in_gaps, symptoms):
    plain = runpy.run_path(ROOT / "docs" / "plain_torch.py")["in_float64"]("fused_adagrad")

    def step(params, *lists, **options):
        plain(params, *lists, **options)
        for x in params:
            if writes_in_gaps and x.numel() > 1 and x.stride(-1) > 1:
                x.as_strided((1,), (1,), x.storage_offset() + 1).add_(1)

    monkeypatch.setattr(torch, "_fused_adagrad_", step)
    limits = TINY | {"layouts": ["sliced"], "dtypes": ["float32"], "axes": TINY["axes"] | {"T": [1]}}
    findings = accel.validate("native", "fused_adagrad", isolate=False, **RUN | limits).findings
    assert sorted({each.symptom for each in findings}) == symptoms
    for finding in findings:
        with pytest.raises(AssertionError, match="memory around it"):
            exec(finding.script, {})
        exec(finding.script.replace("kernel = torch._fused_adagrad_", ""), {"kernel": plain})
