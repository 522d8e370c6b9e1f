"""The claim that a row's bits do not depend on its batch."""

import pytest
import torch
from typer.testing import CliRunner

import accel
from accel.cli import app
from accel.scoring.library.varlen import varlen_tiled_per_sequence

RUN = {"device": "cpu", "dtypes": ["float32"], "seed": 0, "isolate": False, "suites": ["core"], "quick": True}
SMALL = {"axes": {"M": range(70), "N": range(40), "K": range(130)}, "grad": False}


def in_order(input, mat1, mat2, order=iter):
    total = input.expand(len(mat1), mat2.shape[1]).clone()
    for k in order(range(mat1.shape[1])):
        total += mat1[:, k, None] * mat2[k]
    return total


def by_batch_size(input, mat1, mat2):
    return in_order(input, mat1, mat2, reversed if len(mat1) > 8 else iter)


def test_one_order_of_summation_keeps_the_claim():
    report = accel.validate(in_order, "addmm", batch_invariant=True, **SMALL, **RUN)
    assert report.ok and report.cells[0].compared > 50, report


def test_an_order_that_depends_on_the_batch_breaks_only_the_claim():
    assert accel.validate(by_batch_size, "addmm", **SMALL, **RUN).ok
    (finding,) = accel.validate(by_batch_size, "addmm", batch_invariant=True, **SMALL, **RUN).findings
    assert (finding.symptom, len(finding.case.args[1])) == ("batch variance", 9)
    done = CliRunner().invoke(app, ["replay", str(finding.path), f"{__file__}:by_batch_size", "--no-isolate"])
    assert done.exit_code == 1 and "not batch invariant" in done.output


def test_rows_that_the_operator_mixes_are_not_compared():
    def kernel(x, dim):
        return x.double().softmax(dim).float()

    assert (report := accel.validate(kernel, "softmax", batch_invariant=True, grad=False, **RUN)).ok, report


def test_packed_sequences_are_compared_one_by_one():
    def kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k):
        out = varlen_tiled_per_sequence(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k)
        return out * (1 + 2**-23 * (len(cu_seq_q) > 3))

    limits = {"axes": {"L": [1, 5], "S": [5], "E": [8], "Hkv": [2]}, "layouts": [], "grad": False}
    report = accel.validate(kernel, "varlen_attention", batch_invariant=True, **limits, **RUN)
    (finding,) = report.findings
    assert (finding.symptom, len(finding.case.args[3])) == ("batch variance", 4)
    assert report.cells[0].compared


def test_an_operator_without_a_batch_cannot_claim_it():
    with pytest.raises(ValueError, match="no batch"):
        accel.validate(torch._fused_adam_, "fused_adam", batch_invariant=True)
