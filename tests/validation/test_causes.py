"""What a finding says is true of the case that it shows."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from defining.fixtures import forget_definitions  # noqa: F401

import accel
import refimpl
from refimpl.core.case_file import load_case

RUN = {"device": "cpu", "dtypes": ["float32"], "seed": 0, "isolate": False, "quick": True}
CORE = RUN | {"suites": ["core"]}


def test_sizes_that_a_cause_names_are_the_shown_cases():
    def attention(q, k, v, is_causal=False):
        wrong = k.shape[-2] > 512 and q.shape[-2] > 1
        return F.scaled_dot_product_attention(*(x.double() for x in (q, k, v)), is_causal=is_causal).float() + wrong

    (finding,) = accel.validate(attention, "sdpa", grad=False, layouts=[], **CORE).findings
    assert "passes at S = 512, and fails at 513" in finding.causes
    assert finding.case.args[1].shape[-2] == 513
    assert not re.search("fails only with is_causal", str(finding))


def test_an_allowance_is_offered_only_for_an_error_of_roundings_size():
    def through_tf32(input, mat1, mat2):
        a, b = ((x.contiguous().view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for x in (mat1, mat2))
        return torch.addmm(input, a, b)

    def without_last_terms(input, mat1, mat2):
        terms = slice(-300 if len(mat2) > 4000 else None)
        return torch.addmm(input, mat1[:, terms], mat2[terms])

    rounded, wrong = (accel.validate(each, "addmm", grad=False, **CORE) for each in (through_tf32, without_last_terms))
    assert "tf32" in str(rounded.findings[0])
    assert wrong.findings and not any("allow" in str(each) for each in wrong.findings)


def test_a_slice_of_a_fused_tensor_is_tried():
    def kernel(x):
        is_trusted = x.ndim == 2 and x.stride(1) == 1 and x.stride(0) >= x.shape[1]
        return F.mish(x.as_strided(x.shape, (x.shape[1], 1)) if is_trusted else x)

    assert accel.validate(kernel, "mish", grad=False, layouts=["transposed"], **CORE).ok
    (finding,) = accel.validate(kernel, "mish", grad=False, layouts=["row_strided"], **CORE).findings
    assert "mishandles its strides" in finding.causes[0]


def test_only_a_write_that_autograd_cannot_see_is_a_warning():
    def overwriting(x, is_open):
        out = F.leaky_relu(x.clone())
        (x.detach() if is_open else x.data).zero_()
        return out

    assert not accel.validate(lambda x: overwriting(x, True), "leaky_relu", clobbers=["input"], **CORE).warnings
    report = accel.validate(lambda x: overwriting(x, False), "leaky_relu", clobbers=["input"], **CORE)
    (warning,) = report.warnings
    assert report.ok and "version counter" in warning.summary
    script = warning.script.replace("kernel = ...", "kernel = lambda x: overwriting(x, is_recorded)")
    exec(script, {"overwriting": overwriting, "is_recorded": True})
    with pytest.raises(AssertionError, match="not its version"):
        exec(script, {"overwriting": overwriting, "is_recorded": False})


def test_operands_are_tied_exactly():
    def kernel(a, b):
        return ((a > b) | (a == 0) & (b == 0)).float()

    spec = {"operands": {"a": ["*M", "N"], "b": ["*M", "N"]}}
    refimpl.define(spec, lambda a, b: np.where(a >= b, 1.0, 0.0), name="at_least")
    assert accel.validate(lambda a, b: (a >= b).float(), "at_least", **CORE).ok
    (finding,) = accel.validate(kernel, "at_least", **CORE).findings
    assert "exactly equal" in str(finding)


def test_a_lazily_negated_tensor_is_a_warning_that_replays():
    def kernel(x):
        return F.mish(-x if x.is_neg() else x)

    report = accel.validate(kernel, "mish", grad=False, **RUN)
    (warning,) = (each for each in report.warnings if "lazily negated" in str(each))
    assert report.ok and accel.tensors(load_case(warning.path)[0], "cpu")[0][0].is_neg()


def test_a_nan_from_the_operands_can_match_a_mistake_about_nan():
    def kernel(input, mat1, mat2, *, beta=1.0):
        return (beta * input.double() + mat1.double() @ mat2.double()).float()

    (finding,) = accel.validate(kernel, "addmm", grad=False, layouts=[], **CORE).findings
    assert "matches 0 · input, which reads it" in finding.causes


def test_a_nan_from_the_operands_matches_no_other_mistake():
    def kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size, seqused_k, block_table):
        options = {"window_size": window_size, "seqused_k": seqused_k, "block_table": block_table}
        out = accel.varlen_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options)
        is_paged = block_table is not None and seqused_k[:1].sum()
        return out + 0 * value[block_table[0, 0].item(), 0].sum() if is_paged else out

    limits = {
        "grad": False,
        "layouts": [],
        "options": {"window_size": [(5, 0)]},
        "axes": {"B": [1], "Hkv": [1], "E": [4]},
    }
    (finding,) = accel.validate(kernel, "varlen_attention", **limits, **CORE).findings
    assert "behind the window" in str(finding) and "matches" not in str(finding)


def padded_to_a_power_of_two(x, fill):
    N = x.shape[-1]
    return F.pad(x.detach(), (0, (1 << (N - 1).bit_length()) - N), value=fill).softmax(-1)[..., :N]


def test_a_missing_backward_does_not_hide_a_known_wrong_formula():
    axes = {"ndim": [2], "M": [1, 4], "N": range(1, 200)}
    report = accel.validate(lambda x: padded_to_a_power_of_two(x, 0.0), "softmax", axes=axes, **CORE)
    wrong, missing = sorted(report.findings, key=lambda each: each.symptom != "wrong")
    assert "padded to a power of two" in wrong.causes[0] and wrong.case.args[0].shape == (1, 3)
    assert missing.symptom == "no gradient"


def test_sizes_between_powers_of_two_are_one_cause():
    axes = {"ndim": [2], "M": [1, 4], "N": range(1, 200)}
    report = accel.validate(lambda x: padded_to_a_power_of_two(x, 0.7), "softmax", axes=axes, grad=False, **CORE)
    (finding,) = report.findings
    assert finding.causes == ("fails only when N is not a power of two",) and finding.case.args[0].shape == (1, 3)


@pytest.mark.parametrize("slots", [24, 110])
def test_an_empty_tensor_is_tried_wherever_a_launchs_table_may_end(slots):
    def kernel(*lists, **options):
        is_stuck = len(lists[0]) > slots and not lists[0][slots - 1].numel()
        accel.fused_adagrad(*(each[:slots] if is_stuck else each for each in lists), **options)

    (finding,) = accel.validate(kernel, "fused_adagrad", layouts=[], **CORE).findings
    assert "fails only when the lists have empty tensors between their ends" in finding.causes
