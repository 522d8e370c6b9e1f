"""The error-carrying array that formulas run on: its bounds hold, and it never lets go of them in silence."""

import copy
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
from scipy import special
from support import ROOT

import refimpl
from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.table import RULES
from refimpl.defining.numpy_shims import STAND_INS, with_stand_ins

MODEL = replace(Model.of("float32", "float32", frozenset()), is_formula=True)
INDICES = np.array([2, 0, 2, 5, 2, 1])


def assigned(x, y):
    out = np.zeros(x.shape)
    out[:, ::2], out[:, 1::2] = x[:, :3], y[:, 3:]
    view = out[0]
    view *= y[0]
    out[out < 0.5] = 2.0
    return out


def into_out(x, y):
    out, total = np.ones_like(x), np.zeros_like(x[0, 0])
    np.divide(x, y, out=out, where=y > 1)
    np.clip(out, 0.5, 3, out=out)
    np.add(total, y.sum(), out=total)
    return out + total


def scattered(x, y):
    out = copy.copy(x)
    np.add.at(out, INDICES, y)
    np.put_along_axis(out, INDICES[:, None], y[:, :1], 1)
    return out + x


def written_through_a_reshape(x, y):
    out = np.where(x.T > 0, x.T, y.T).copy()
    out.reshape(-1)[:6] = 1000 * y[0]
    return out


UNARY = [np.exp, np.log, np.sqrt, np.tanh, np.sin, np.cos, np.sinh, np.cosh, np.log1p, np.expm1, np.exp2, np.log2]
UNARY += [np.log10, np.square, np.reciprocal, np.arcsinh, np.abs, np.cumsum, np.trace, np.diff, np.linalg.norm]
UNARY += [special.erf, special.erfc, special.ndtr, special.expit, special.log_expit, np.floor, np.round]
BINARY = [np.add, np.subtract, np.multiply, np.divide, np.power, np.hypot, np.logaddexp, np.maximum, np.minimum]
BINARY += [np.matmul, np.dot, np.inner, np.outer, np.vecdot, np.tensordot, special.xlogy]
ALONG = ["sum", "mean", "var", "std", "max", "min", "prod", "cumprod"]
FORMULAS = {
    **{each.__name__: lambda x, y, each=each: each(x) for each in UNARY},
    **{each.__name__: each for each in BINARY},
    **{each: lambda x, y, each=each: getattr(x, each)(-1) for each in ALONG},
    **{each.__name__: each for each in (assigned, into_out, scattered, written_through_a_reshape)},
    "bounded": lambda x, y: np.tan(x / 2) + np.arctanh(x / 3) + special.logit(y / 3),
    "powers": lambda x, y: x**3 + y**-0.5 + (x - 1) ** 4 + abs(y - 1) ** 1.5,
    "threshold": lambda x, y: np.where((x > 1) & ~(y >= 1) | (x == y), x + 5, y),
    "steps": lambda x, y: np.sign(x - 1) + np.heaviside(y - 1, 0.5) + np.copysign(y, x - 1),
    "counted": lambda x, y: (x > 1).sum(0) + ((x > 1) + (y > 1)).all(0) * 3 + (y == 1).any(1) * 7,
    "select": lambda x, y: np.select([x < 1, y < 1], [x, 10 * y], -3.0),
    "einsum": lambda x, y: np.einsum("ij,kj->ik", x, y) + np.einsum("ij->j", x),
    "methods": lambda x, y: np.logaddexp.reduce(x) + np.add.accumulate(y) + np.maximum.reduce(x, 1),
    "moves": lambda x, y: np.concatenate([np.roll(x, 1), np.pad(np.tril(y), 1)[1:-1, 2:]])[INDICES].T,
    "converted": lambda x, y: np.array([np.asarray(x, np.float64)[0], np.full(6, y[0, 0])]),
    "scipy": lambda x, y: special.softmax(x, -1) + special.log_softmax(y, 0) + special.logsumexp(x, 1, keepdims=True),
}


@pytest.mark.parametrize("reach", [0.0, 1e-4])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_bound_holds_for_float32_at_any_input_within_its_own_bound(name, reach):
    rng, formula = np.random.default_rng(0), FORMULAS[name]
    exact = rng.uniform(0.25, 2, (2, 6, 6)).astype(np.float32).astype(np.float64)
    exact[0, 0, :3] = exact[1, 1, 2:5] = 1.0  # where the thresholds are
    with np.errstate(all="ignore"):
        carried = with_stand_ins(formula, MODEL)(*(Inexact(MODEL, each.copy(), reach) for each in exact))
    np.testing.assert_allclose(carried.value, formula(*exact.copy()), 1e-12, 1e-12)
    moves = 0.99 * reach * np.concatenate([rng.choice([-1, 1], (20, 2, 6, 6)), np.ones((1, 2, 6, 6))])
    errors = np.array([abs(formula(*(exact + each).astype(np.float32)) - carried.value) for each in moves])
    assert (errors <= carried.bound).all()
    assert np.median(carried.bound) <= 1e-5 * (1 + abs(carried.value).max()) + 30 * np.median(errors.max(0))


def branches(x):
    return x if x.sum() > 0 else -x


def imports_inside(x):
    import numpy

    return numpy.asarray(x)


def fills_a_plain_array(x):
    out = np.eye(x.shape[-1])[0]
    out += x.reshape(-1, x.shape[-1])[0]
    return out


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        (lambda x: np.median(x), r"line \d+ \(`.*np.median\(x\).*no rule for numpy.median"),
        (lambda x: np.fft.fft(x).real, "no rule for numpy.fft.fft"),
        (lambda x: special.gammaln(x), "no rule for scipy.special.gammaln"),
        (lambda x: np.maximum.accumulate(x), "no rule for numpy.maximum.accumulate"),
        (lambda x: x.argpartition(0), r"no rule for the array's \.argpartition"),
        (lambda x: np.sum(x, where=x > 0), "numpy.sum does not take that call.*where"),
        (lambda x: x * scipy.linalg.norm(x), "scipy's norm makes a plain array"),
        (lambda x: refimpl.fft(x).real, "fft has results other than real arrays"),
        (lambda x: x * float(x.sum()), r"float\(\).*would lose the bound"),
        (lambda x, eps=0.5: x * math.exp(eps), "math module would lose the bound"),
        (lambda x: x * x[x > 0].sum(), "an index that depends on the values"),
        (lambda x: x.astype(np.float32) * np.float64(1), "a cast to float32"),
        (lambda x: x.sum(-1, dtype=np.float32) * np.float64(1), "a cast to float32"),
        (branches, "`if`.*np.where"),
        (imports_inside, "plain array, which would lose the bound"),
        (fills_a_plain_array, "writing into a plain array"),
    ],
)
def test_a_call_that_has_no_rule_or_would_lose_the_bound_is_named(formula, words):
    with pytest.raises(refimpl.InvalidInput, match=words):
        refimpl.define('operands.x = ["*M", "N"]', formula, name="refused")


def test_the_manual_lists_the_rules():
    manual = (ROOT / "docs" / "defining.md").read_text().partition("## What a formula may call")[2]
    names = {f"{key[0].__name__}.{key[1]}" if isinstance(key, tuple) else key.__name__ for key in (*RULES, *STAND_INS)}
    assert names - set(re.findall(r"[\w.]+", manual)) == {"__setitem__"}
