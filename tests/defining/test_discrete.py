"""Definitions that choose, round to codes, update in place, or have sizes that are sums."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from defining.fixtures import forget_definitions  # noqa: F401
from numpy.lib.stride_tricks import sliding_window_view
from support import python

import accel
import refimpl

QUICK = {"seed": 0, "isolate": False, "device": "cpu", "quick": True, "suites": ["core"], "dtypes": ["bfloat16"]}
ROWS = {"operands": {"x": ["M", "N"]}, "axes": {"M": [1, 3], "N": [2, 5, 64, 300]}}


def test_an_argmax_may_take_any_of_the_ties_and_near_ties_and_nothing_else():
    refimpl.define(ROWS, lambda x: np.tanh(x).argmax(-1), name="likeliest")
    assert accel.validate(lambda x: x.argmax(-1), "likeliest", **QUICK).ok
    assert accel.validate(
        lambda x: (x.shape[1] - 1 - x.float().tanh().flip(1).argmax(1)).int(), "likeliest", **QUICK
    ).ok
    assert "no tie or rounding" in str(accel.validate(lambda x: x[:, :64].argmax(-1), "likeliest", **QUICK).findings[0])


def test_what_is_gathered_by_sorted_indices_is_judged_with_its_gradient():
    def best_two(x):
        order = np.argsort(-x, -1)[:, :2]
        return np.take_along_axis(np.exp(x / 1000), order, -1), order

    def best_two_backward(g, x):
        dx, order = np.zeros_like(x), np.argsort(-x, -1)[:, :2]
        np.put_along_axis(dx, order, g * np.take_along_axis(np.exp(x / 1000), order, -1) / 1000, -1)
        return dx

    def kernel(x, factor=1.0, swap=False):
        values, order = (x.float() * factor - x.float().detach() * (factor - 1)).topk(2)
        return (values / 1000).exp().to(x.dtype), order.flip(-1) if swap else order

    refimpl.define(ROWS, best_two, best_two_backward)
    assert accel.validate(lambda x: kernel(x), "best_two", **QUICK).ok
    assert "dx" in accel.validate(lambda x: kernel(x, 2.0), "best_two", **QUICK).findings[0].summary
    assert "out2" in accel.validate(lambda x: kernel(x, swap=True), "best_two", **QUICK).findings[0].summary


def test_a_sorted_value_and_a_row_of_a_table_keep_their_errors():
    def nearest(x, table):
        return table[np.square(x[:, None] - table).sum(-1).argmin(-1)], np.sort(x * 3, -1)

    refimpl.define({"operands": {"x": ["M", "E"], "table": ["V", "E"]}}, nearest)
    x, table = np.float32([[0.5, 0.0], [0.9, 0.1]]), np.float32([[0, 0], [1, 0]])
    ordered = np.sort(x * np.float32(3))
    verdicts = [refimpl.check((table[rows], ordered), "nearest", x, table).ok for rows in ([0, 1], [1, 1], [0, 0])]
    assert verdicts == [True, True, False]
    assert not refimpl.check((table, ordered[:, ::-1]), "nearest", x, table).ok


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_an_output_may_hold_codes(dtype):
    def codes(x):
        return np.clip(np.rint(x * 3) if dtype == "int8" else x * 3, -127, 127)

    def kernel(x, factor):
        scaled = (x.float() * factor).clamp(-127, 127)
        return (scaled.round() if dtype == "int8" else scaled).to(getattr(torch, dtype))

    refimpl.define(ROWS | {"outputs": {"out": {"dtypes": [dtype]}}}, codes)
    assert [accel.validate(lambda x: kernel(x, each), "codes", **QUICK).ok for each in (3, 3.1)] == [True, False]  # noqa: B023


def test_an_update_in_place():
    def decay(state, x):
        state *= 0.5
        state += x

    refimpl.define({"operands": {"state": {"shape": ["N"], "in_place": True}, "x": ["N"]}}, decay)
    assert accel.validate(lambda state, x: state.copy_(state.float() / 2 + x), "decay", **QUICK).ok
    assert "never updated" in str(accel.validate(lambda state, x: state / 2 + x, "decay", **QUICK).findings[0])


def test_a_size_may_be_a_sum():
    def correlate(x, taps, bias):
        return sliding_window_view(x, len(taps)) @ taps + bias

    def kernel(x, taps, bias):
        return (F.conv1d(x.float()[None], taps.float()[None, None])[0] + bias).to(x.dtype)

    shapes = {"x": ["N"], "taps": ["K"], "bias": ["N - K + 1"]}
    op = refimpl.define({"operands": shapes, "outputs": {"y": ["N - K + 1"]}, "axes": {"K": [1, 2, 4]}}, correlate)
    assert accel.validate(kernel, op, **QUICK).ok
    assert not accel.validate(lambda x, taps, bias: kernel(x, taps.flip(0), bias), op, **QUICK).ok
    with pytest.raises(refimpl.InvalidInput, match=r"N - K \+ 1 is 3 but must be 2"):
        op(np.ones(3), np.ones(2), np.ones(3))


@pytest.mark.parametrize(
    ("spec", "backward", "message"),
    [
        ({"outputs": {"out": {"dtypes": ["int8"]}}}, None, "fractions, though its dtype holds whole numbers"),
        ({"operands": {"x": {"shape": ["N"], "in_place": True}}}, lambda g, x: g, "can have no backward"),
        ({"operands": {"x": {"shape": ["N"], "in_place": True}}, "outputs": {"y": ["N"]}}, None, "and no others"),
        ({"operands": {"x": ["N -"]}}, None, "or a sum of those"),
    ],
)
def test_a_bad_definition_is_named(spec, backward, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        refimpl.define({"operands": {"x": ["N"]}} | spec, lambda x: x / 2, backward, name="halve")


PROGRAM = """
import accel, refimpl, torch

refimpl.define({"operands": {"x": ["N"]}, "axes": {"N": [3]}}, lambda x: 2 * x, name="silu")
x = torch.ones(3)
assert refimpl.check(2 * x, "silu", x).ok and torch.allclose(accel.silu(x), torch.tensor(refimpl.silu(x)).float())
assert accel.validate(lambda x: 2 * x, "silu", quick=True, dtypes=["float32"], device="cpu").ok
with accel.audit(ops="all") as report:
    torch.nn.functional.silu(x)
assert report.ok, report
from accel.validation.selection import gather
assert "silu" not in [each.operator.name for each in gather("torch", [], {})[0]]
"""


def test_a_definition_goes_before_a_later_built_in_of_its_name():
    done = python("-c", PROGRAM)
    assert done.returncode == 0, done.stderr
    with pytest.raises(refimpl.InvalidInput, match="sdpa is a built-in operator"):
        refimpl.define({"operands": {"x": ["N"]}}, lambda x: x, name="sdpa")
