"""The bounds pass honest kernels and fail what lies beyond them, on generated cases."""

import importlib
import inspect

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.peers import PEERS
from ops.proofs import (
    DIFFERENTIABLE,
    EVERY_OP,
    leaves,
    mapped,
    options_of,
    run_kernel,
    small_cases,
)

import refimpl
from accel.scoring.entries import ENTRIES
from refimpl.core.host_calls import read_call
from refimpl.core.operators import find_operator
from refimpl.verdict.expected import Expectation

FAMILIES = ["activations", "attention", "varlen", "multi_head", "losses", "optimizers"]
FAMILIES += ["softmaxes", "products", "quantized"]
for family in FAMILIES:
    importlib.import_module(f"accel.scoring.library.{family}")


def library_kernels():
    """The scoring library's honest kernels, with each option that they do not name held at its default."""
    for entry in ENTRIES:
        if entry.kind is None and not entry.uses_triton and entry.op in PEERS:
            operator, named = find_operator(entry.op), inspect.signature(entry.function).parameters
            unsent = [name for name in operator.kernel_options if name not in named or name == "dropout_p"]
            held = {name: [operator.defaults[name]] for name in unsent}
            limits = entry.limits | {"options": held | entry.limits.get("options", {})}
            yield entry.name, entry.op, ignoring(unsent, entry.function), limits


def ignoring(names, kernel):
    return lambda *args, **kwargs: kernel(*args, **{name: x for name, x in kwargs.items() if name not in names})


def torch_kernels():
    for op, kernel in PEERS.items():
        rounds_on_the_way = op.startswith("binary") or op == "fused_adagrad"  # in 16 bits
        limits = {"dtypes": ["float32", "float64"]} if rounds_on_the_way else {}
        stores_sums = op in ("embedding", "linear")  # the table's gradient, and the product before a strided bias
        yield f"torch_{op}", op, kernel, limits | {"allow": ["narrow_accumulator"] * stores_sums}


HONEST = [
    pytest.param(op + direction, kernel, limits, id=name + direction)
    for name, op, kernel, limits in [*library_kernels(), *torch_kernels()]
    for direction in ["", "_backward"]
    if not direction or (op in DIFFERENTIABLE and limits.get("grad", True))
]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_three_honest_kernels(family):
    ops = [op for _, op, _, _ in [*library_kernels(), *torch_kernels()]]
    assert sum(find_operator(op).spec.family == family for op in ops) >= 3


@pytest.mark.parametrize(("op", "kernel", "limits"), HONEST)
@settings(max_examples=25)
@given(data=st.data())
def test_honest_kernels_never_fail(op, kernel, limits, data):
    case = data.draw(small_cases(op, **{word: x for word, x in limits.items() if word not in ("allow", "grad")}))
    verdict = refimpl.check(run_kernel(kernel, case), op, *case.args, allow=limits.get("allow", ()), **options_of(case))
    assert verdict.status != "fail", str(verdict)


def stored(case, truth):
    """The truth, rounded to the dtypes that a kernel would return."""
    expectation = Expectation(read_call(find_operator(case.op), case.args, options_of(case)))
    remaining = map(expectation.dtype_of, expectation.values)
    return mapped(lambda x: x.astype(next(remaining), order="C"), truth)


def moved(value, distance, dtype):
    """The nearest number of this dtype that lies at least `distance` from `value`, on that side of it."""
    number = np.array(value + distance).astype(dtype)
    while abs(float(number) - value) <= abs(distance):
        number = np.nextafter(number, np.copysign(np.inf, distance).astype(dtype))
    return number


@pytest.mark.parametrize("op", [pytest.param(op, marks=[pytest.mark.slow] * ("multi_head" in op)) for op in EVERY_OP])
@pytest.mark.filterwarnings("ignore:overflow encountered")
@settings(max_examples=25)
@given(data=st.data())
def test_the_rounded_truth_passes_until_one_element_moves_by_twice_its_bound(op, data):
    case, rng = data.draw(small_cases(op)), np.random.default_rng(data.draw(st.integers(0, 2**32)))
    args, options = case.args, options_of(case)
    expected = refimpl.expect(op, *args, **options)
    result = stored(case, expected.value)
    verdict = refimpl.check(result, op, *args, **options)
    assert verdict.status != "fail", str(verdict)
    parts = list(zip(leaves(result), leaves(expected.value), leaves(expected.bound), strict=True))
    assert all((bound >= 0).all() for _, _, bound in parts)
    for part, value, bound in (parts[i] for i in rng.permutation(len(parts))[:2]):
        judged = np.flatnonzero(np.abs(value) + 2 * bound < float(ml_dtypes.finfo(part.dtype).max))
        for at in rng.permutation(judged)[:1]:
            kept = part.flat[at]
            part.flat[at] = moved(value.flat[at], rng.choice([-2, 2]) * bound.flat[at], part.dtype)
            assert refimpl.check(result, op, *args, **options).status == "fail"
            part.flat[at] = kept
