"""`refimpl.define`: the ways to call it, what it learns, and what it refuses."""

import collections
import pickle
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from defining.fixtures import forget_definitions  # noqa: F401
from defining.operators import OPERATORS, ROWS, rms_norm, rms_norm_backward
from support import ROOT

import refimpl
from refimpl import InvalidInput, define
from refimpl.cases.plan import plan
from refimpl.cases.space import Space
from refimpl.core.limits import Limits
from refimpl.core.operators import find_operator

X = 'operands.x = ["*M", "N"]\n'
NORM = X + 'operands.weight = ["N"]\n'
VALUES = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)


def square(x):
    return x * x


def recipes(name, purpose):
    found = plan(Space(find_operator(name), Limits(), "float32"), ["core", "extreme"], 0)
    return [each.recipe for each in found if each.purpose == purpose]


def test_a_path_text_and_a_dict_give_one_spec():
    Path("norm.toml").write_bytes(f"format = 1\n{NORM}".replace("\n", "\r\n").encode("utf-8-sig"))
    forms = ["norm.toml", Path("norm.toml"), NORM, {"operands": {"x": tuple(ROWS), "weight": {"shape": ["N"]}}}]
    specs = [find_operator(define(each, rms_norm)).spec for each in forms]
    assert specs == specs[:1] * 4


def test_the_result_is_a_name_and_a_reference():
    @define(X, backward=lambda dy, x: 2 * x * dy, name="squared")
    def reference(x):
        return x * x

    assert reference == "squared"
    assert reference([3]).tolist() == pickle.loads(pickle.dumps(reference))([3]).tolist() == [9.0]
    assert reference.backward([1], [3]).tolist() == [6.0]
    assert refimpl.check(VALUES**2, reference, VALUES).ok
    assert refimpl.check(VALUES**2 * np.float32(1 + 1e-6), reference, VALUES).status == "fail"
    with pytest.raises(AssertionError, match="squared_backward: fail: dx"):
        refimpl.assert_correct(VALUES**2, f"{reference}_backward", VALUES, VALUES)


def test_a_formula_may_call_another_operator_and_change_its_operands():
    inner = define(X, square)

    def fourth(x):
        x *= 1
        return inner(inner(x))

    given = VALUES.astype(np.float64)
    given.flags.writeable = False
    bound = refimpl.expect(define(X, fourth), given, result_dtype="float32").bound
    assert (bound > 4 * 2.0**-24 * given**4).all()


@pytest.mark.parametrize("name", ["gelu", "softmax", "binary_cross_entropy", "addmm"])
def test_a_built_in_spec_can_be_copied(name):
    Path("mine.toml").write_text((ROOT / "specs" / f"{name}.toml").read_text().replace(f'"{name}"', '"mine"', 1))
    built_in = find_operator(name)
    mine = find_operator(define("mine.toml", built_in.formula, built_in.backward.formula)).spec
    options = {name: replace(each, may_be_zero=False) for name, each in mine.options.items()}  # which is learned
    assert (mine.operands, options, mine.outputs) == tuple(
        getattr(built_in.spec, part) for part in ("operands", "options", "outputs")
    )
    assert mine.values.items() >= built_in.spec.values.items()


def test_gradients_without_a_backward_are_dropped_aloud():
    spec = tomllib.loads((ROOT / "specs" / "mish.toml").read_text())
    with pytest.warns(UserWarning, match="no backward"):
        assert not find_operator(define(spec, np.tanh, name="mine")).spec.differentiable


def test_outputs_are_named_by_the_formula_and_need_not_all_have_gradients():
    def centre(x):
        return collections.namedtuple("Centred", "y mean")(x - x.mean(-1, keepdims=True), x.mean(-1))

    one = define(X, centre, lambda dy: dy - dy.mean(-1, keepdims=True))
    assert (one([[1, 3]]).mean.tolist(), list(find_operator(one).upstream)) == ([2], ["y"])
    both = define(X, centre, lambda d: d[0] - d[0].mean(-1, keepdims=True) + d[1][..., None] / d[0].shape[-1])
    assert both.backward([[[0, 0]], [4]], [[1, 3]]).tolist() == [[2, 2]]


def test_an_output_may_depend_on_an_option():
    def doubled(x, return_sum=False):
        return (2 * x, x.sum(-1)) if return_sum else 2 * x

    spec = X + 'outputs = { y = {}, total = { when = "return_sum" } }'
    reference = define(spec, doubled, lambda dy: 2 * dy)
    assert reference([1, 2]).tolist() == [2, 4]
    assert pickle.loads(pickle.dumps(reference([1, 2], True))).total == 3


def test_cases_keep_to_what_the_formula_can_take_and_afford():
    sizes = recipes(define(*OPERATORS["attention"]), "sizes")
    assert (min(each["S"] for each in sizes), min(each["L"] for each in sizes)) == (1, 0)
    assert max(each["B"] * each["L"] * each["S"] for each in sizes) < 500_000
    assert (
        max(each["M"] for each in recipes(define('operands.x = ["M", "N"]', lambda x: x @ x.T, name="gram"), "sizes"))
        < 500
    )


def test_long_sums_reach_the_gradients_of_optional_operands():
    aimed = recipes(define(*OPERATORS["rms_norm"]), "aimed")
    assert any(each["M"] == 2500 and each["weight"] and "weight" in each["grad"] for each in aimed)


def test_a_constraint_shapes_the_cases_and_checks_calls():
    def pairs_up(N):
        """N must be even."""
        return N % 2 == 0

    reference = define(X, lambda x: x[..., ::2] * x[..., 1::2], name="paired", constraints=[pairs_up])
    assert {each["N"] % 2 for each in recipes(reference, "sizes")} == {0}
    assert [each["N"] % 2 for each in recipes(reference, "invalid calls")] == [1]
    with pytest.raises(InvalidInput, match=r"N must be even \(N=3\)"):
        reference([1, 2, 3])


def test_a_further_formula_admits_kernels_that_use_it():
    def variance(x):
        return x.var(-1)

    def in_one_pass(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    x = VALUES + 100
    assert refimpl.check(in_one_pass(x), define(X, variance), x).status == "fail"
    assert refimpl.check(in_one_pass(x), define(X, [variance, in_one_pass]), x).ok
    with pytest.raises(InvalidInput, match="square and <lambda> are not the same function"):
        define(X, [lambda x: x, square], name="mine")


def test_a_backward_that_takes_the_output_allows_for_its_rounding():
    x, dy = VALUES.astype(np.float16), np.ones(VALUES.shape, np.float16)
    saved = (1 - np.tanh(x.astype(np.float32)).astype(np.float16).astype(np.float32) ** 2).astype(np.float16)
    define(X, np.tanh, lambda dy, x: dy * (1 - np.tanh(x) ** 2))
    assert refimpl.check(saved, "tanh_backward", dy, x).status == "fail"
    define(X, np.tanh, lambda dy, output: dy * (1 - output**2))
    assert refimpl.check(saved, "tanh_backward", dy, x).ok


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda dy, x, weight, eps: (rms_norm_backward(dy, x, weight, eps)[0], dy * x), "wrong dweight"),
        (lambda dy, x, weight, eps: rms_norm_backward(1.0001 * dy, x, weight, eps), "wrong dx"),
        (lambda dy, x, weight: rms_norm_backward(dy, x, weight, 1e-6), "wrong dx.*eps=0.1"),
        (lambda dy, x, weight, eps: rms_norm_backward(dy, x, weight, eps)[0], "no dweight.*`gradient = false`"),
        (lambda dy, x: (dy.sum(), None), r"gives dx the shape \(\)"),
        (lambda x, dy: dy, "must take the upstream gradient first"),
        (lambda dy, x, w: dy, "unknown parameter 'w'"),
    ],
)
def test_a_wrong_backward_is_refused(backward, words):
    with pytest.raises(InvalidInput, match=words):
        define(NORM, rms_norm, backward)


def test_a_backward_is_checked_beyond_ordinary_values():
    with pytest.raises(InvalidInput, match="wrong dx"):
        define(X, lambda x: np.clip(x, 0, 6), lambda dy, x: dy * (x > 0), name="relu6")


@pytest.mark.parametrize(
    ("spec", "formula", "words"),
    [
        ("absent.toml", square, "cannot read absent.toml"),
        (3, square, "a path, TOML text or a dict"),
        (square, X, "the spec comes first"),
        (X + "axes.N = [", square, "defining square: Invalid value"),
        (X + "format = 2", square, "format is 2"),
        (X + 'name = "gelu"', square, "gelu is a built-in operator"),
        (X + 'aliases = ["sdpa"]', square, "sdpa is a built-in operator"),
        (X, lambda x: x, "'<lambda>' cannot name an operator"),
        ({"operand": {"x": ROWS}}, square, "unknown key 'operand'. Did you mean 'operands'"),
        ({"operands": {"y": ROWS}}, square, "unknown operand 'y'"),
        ({"operands": {"x": "M N"}}, square, "must be a list"),
        ({"operands": {"x": ["...", "N"]}}, square, "starred axis"),
        ({"operands": {"x": {"shape": ROWS, "dtypes": ["int64"]}}}, square, "first operand, so it must hold floats"),
        ({"operands": {"x": {"shape": ROWS, "domain": [1, 0]}}}, square, "the lower end comes first"),
        ({"operands": {"x": {"shape": ROWS, "oracle_only": True}}}, square, "`oracle_only`.*built-in operators only"),
        (X, rms_norm, "the parameter weight is not in the spec"),
        (X, np.log, "NaN at ordinary values.*`domain`"),
        (X + 'outputs.out = ["N"]', square, r"`outputs.out` is \(N\)"),
        (X + 'outputs.out = ["K"]', square, "no operand or option gives the size of out's axis K"),
        (X + "axes.K = [1]", square, "no shape has the axis K"),
        (X + "aims.mine = { Q = 1 }", square, "unknown setting 'Q'"),
        (X + 'values.mine.draws.x.std = "wide"', square, "the values 'mine' cannot be drawn"),
        (NORM + 'independent = ["M"]', rms_norm, "every shape must have it"),
    ],
)
def test_a_mistake_is_named(spec, formula, words):
    with pytest.raises(InvalidInput, match=words):
        define(spec, formula)


def test_a_failed_definition_leaves_the_earlier_one():
    define(X, square, lambda dy, x: 2 * x * dy)
    with pytest.raises(InvalidInput, match="wrong dx"):
        define(X, square, lambda dy: dy)
    assert refimpl.expect("square_backward", [1.0], [3.0]).value == 6
    define(X, square)
    with pytest.raises(InvalidInput, match="unknown operator 'square_backward'"):
        refimpl.expect("square_backward", [1.0], [3.0])


def test_starred_operands_may_differ_in_their_number_of_dimensions():
    scaled = define(X + 'operands.scale = ["*M"]', lambda x, scale: x * scale[..., None], name="scaled")
    assert scaled([[[1, 2]], [[3, 4]]], [[1], [2]]).tolist() == [[[1, 2]], [[6, 8]]]
    with pytest.raises(InvalidInput, match="it must agree with x"):
        scaled([[1, 2]], [[1]])


def test_a_backward_is_checked_at_large_values_too():
    def softplus(x):
        return np.where(x > 20, x, np.log1p(np.exp(x)))

    define(X, softplus, lambda dy, x: dy * np.exp(x) / (1 + np.exp(x)))  # right until it overflows
    with pytest.raises(InvalidInput, match="gives a wrong dx"):
        define(X, softplus, lambda dy, x: np.where(x > 20, 0.0, dy / (1 + np.exp(-x))))


def test_a_constraint_may_read_a_required_option():
    def divides(N, groups):
        """N must divide into the groups."""
        return N % groups == 0

    def centred(x, groups):
        parts = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
        return (parts - parts.mean(-1, keepdims=True)).reshape(x.shape)

    op = define(X + "options.groups = [1, 2, 4]", centred, constraints=[divides])
    assert op([1.0, 3.0, 0.0, 8.0], 2).tolist() == [-1, 1, -4, 4]
    with pytest.raises(InvalidInput, match="must divide into the groups"):
        op([1.0, 3.0, 0.0], 2)
