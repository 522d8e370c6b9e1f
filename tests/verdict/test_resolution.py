"""The resolution is the relative error at which a verdict turns."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import refimpl
from refimpl.verdict.expected import Truth
from refimpl.verdict.judge import judge
from refimpl.verdict.verdict import Verdict

VALUES = np.random.default_rng(0).standard_normal(1000)


@pytest.mark.parametrize(
    "truth",
    [
        Truth(VALUES, 0.01),
        Truth(VALUES, 0.5, np.full(1000, 1e-6)),
        Truth(np.ones(1000), 0.1, np.full(1000, 1e-6)),  # equal errors, which the spread test leaves alone
        Truth(VALUES[:100], 0.1, np.full(100, 1e-6)),  # and too few
        Truth(VALUES * (1 + 2j), 0.01),
        Truth(np.array([np.nan, np.inf, 0.0, 2.0, 9.0]), 0.01, undefined=np.arange(5) == 4),
        Truth(VALUES, 0.01, before=VALUES + 1),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_verdict_turns_at_the_resolution(truth, sign):
    e = sign * judge("out", truth.value, truth).resolution
    below, above = (judge("out", truth.value * (1 + share * e), truth) for share in (0.999, 1.001))
    assert (below.status, above.status) == ("pass", "fail")
    assert above.resolution == abs(e)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_twice_the_resolution_fails_once_it_is_stored(dtype):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 40, 16)).astype(dtype)
    truth = refimpl.sdpa(q, k, v)
    verdict = refimpl.check(truth.astype(dtype), "sdpa", q, k, v)
    assert (verdict.ok, verdict.method) == (True, "derived")
    assert 0 < verdict.resolution < 0.01 and "resolution" in str(verdict)
    assert refimpl.check((truth * (1 + 2 * verdict.resolution)).astype(dtype), "sdpa", q, k, v).status == "fail"


@pytest.mark.parametrize(("error", "status"), [(0.24, "pass"), (0.26, "inconclusive")])
def test_what_could_be_a_quarter_off_is_no_evidence(error, status):
    found = judge("out", np.ones(3), Truth(np.ones(3), error))
    assert (found.status, found.resolution) == (status, pytest.approx(error))
    assert status == "pass" or "could be 26% off" in found.text


@pytest.mark.parametrize(
    ("result", "truth"),
    [
        (np.zeros(3), Truth(np.zeros(3), 1e-3)),
        (np.zeros(0), Truth(np.zeros(0), 0.0)),
        (np.array([np.nan, -np.inf]), Truth(np.array([np.nan, -np.inf]), 0.0)),
        (np.float16([np.inf]), Truth(np.array([1e6]), 1.0)),
        (np.array([0, 1]), Truth(np.array([0, 1]), 0.0)),
        (np.array([1, 2]), Truth(np.array([1, 2]), 0.6)),
        (np.array([True, False]), Truth(np.array([True, False]), 0.0, is_exact=True)),
        (VALUES, Truth(VALUES, 0.0, is_exact=True)),
    ],
)
def test_what_is_simply_right_or_wrong_has_a_resolution_of_zero(result, truth):
    verdict = Verdict((judge("out", result, truth),))
    assert (verdict.status, verdict.resolution) == ("pass", 0.0)


def test_an_output_without_a_bound_resolves_nothing():
    found = judge("out", VALUES, Truth(VALUES, 0.0, undefined=np.ones(1000, bool)))
    assert (found.status, found.resolution) == ("inconclusive", math.inf)


def test_an_update_that_may_be_lost_is_no_evidence_however_fine_the_resolution():
    found = judge("out", np.ones(3), Truth(np.ones(3), 0.01, before=np.full(3, 1.001)))
    assert found.status == "inconclusive" and "unchanged input" in found.text


def test_a_verdict_has_the_resolution_of_its_coarsest_output():
    ones = np.ones(3)
    fine, coarse, useless = (judge(slot, ones, Truth(ones, e)) for slot, e in zip("abc", (0.001, 0.02, 0.5)))
    zeros = judge("d", ones * 0, Truth(ones * 0, 1.0))
    assert Verdict((fine, coarse, zeros)).resolution == pytest.approx(0.02)
    assert "resolution 2% in b, the coarsest" in str(Verdict((fine, coarse, zeros)))
    assert Verdict((fine, useless)).resolution == pytest.approx(0.5)
    assert "c is no evidence: it could be 50% off" in str(Verdict((fine, useless)))


@pytest.mark.parametrize("factor", [1, 2])
def test_sampled_errors_are_named(factor):
    verdict = Verdict((judge("out", VALUES * factor, Truth(VALUES, 0.01, is_sampled=True)),))
    assert verdict.method == "sampled" and "sampled rounding" in str(verdict)
