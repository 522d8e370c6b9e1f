"""Each numba twin gives what its numpy reference gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle.proofs import EVERY_OP, assert_close, forward_of, largest, leaves, mapped, normal, options_of, small_cases

import refimpl


@pytest.fixture(autouse=True, scope="module")
def references_stay_on_numpy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("refimpl.references.LARGE", np.inf)
        yield


def assert_twins_agree(op, *args, **options):
    twin, reference = (getattr(module, op)(*args, **options) for module in (refimpl.jit, refimpl))
    assert type(twin) is type(reference)
    assert mapped(np.shape, twin) == mapped(np.shape, reference)
    if forward_of(op) in ("sdpa", "varlen_attention", "multi_head_attention"):  # sums cancel, in a different order
        for seen, wanted in zip(leaves(twin), leaves(reference)):
            assert_close(seen, wanted, 1e-9, largest(wanted))
    else:
        assert_close(twin, reference, 1e-11, 1e-3)


def test_every_twin_is_covered():
    assert {name.replace("scaled_dot_product_attention", "sdpa") for name in refimpl.jit.__all__} == set(EVERY_OP)


@pytest.mark.parametrize("op", EVERY_OP)
@given(data=st.data())
def test_twins_agree_with_and_without_nan_and_infinity(op, data):
    case = data.draw(small_cases(op))
    assert_twins_agree(op, *case.args, **options_of(case))
    args, options = mapped(np.array, (case.args, options_of(case)))
    operands = leaves([args, list(options.values())])
    if forward_of(op) == "binary_cross_entropy":  # probabilities that are not finite are invalid
        operands = [*args[:-2], options.get("weight")]
    operands = [x for x in operands if isinstance(x, np.ndarray) and "float" in x.dtype.name and x.size and x.ndim]
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    for special in rng.permutation([np.nan, np.inf, -np.inf]) if operands else ():
        x = operands[rng.integers(len(operands))]
        at = rng.integers(x.size)
        kept, x.flat[at] = x.flat[at], special
        assert_twins_agree(op, *args, **options)
        x.flat[at] = kept


@pytest.mark.parametrize(("op", "options"), [("gelu", {}), ("gelu", {"approximate": "tanh"}), ("mish", {})])
def test_activation_twins_keep_relative_accuracy_in_the_tails(op, options):
    x = np.outer([-1, 1], np.geomspace(1e-300, 1e300, 61).tolist() + np.linspace(2, 700, 350).tolist())
    for name, args in ((op, [x]), (f"{op}_backward", [np.ones_like(x), x])):
        twin, reference = (getattr(module, name)(*args, **options) for module in (refimpl.jit, refimpl))
        assert_close(twin, reference, 1e-11, 1e-280)


def test_loss_twins_keep_relative_accuracy_in_the_tails():
    x, y = np.meshgrid([-600, -40, -1e-12, 1e-12, 40, 600], [0.0, 1.0])
    for suffix, args in (("", [x, y]), ("_backward", [np.ones_like(x), x, y])):
        name = f"binary_cross_entropy_with_logits{suffix}"
        twin, reference = (getattr(module, name)(*args, reduction="none") for module in (refimpl.jit, refimpl))
        assert_close(twin, reference, 1e-12, 0)


@pytest.mark.parametrize("variant", ["causal", "window", "mask", "key_mask", "dropout"])
def test_attention_twins_agree_across_several_blocks(variant):
    L, S = 450, 700  # three blocks of rows, the last of them partial
    g, q, k, v, bias = normal((2, L, 5), (2, L, 8), (1, S, 8), (1, S, 5), (L, S))
    options = {
        "causal": {"is_causal": True, "causal_align": "bottom_right"},
        "window": {"window_size": (100, 30), "softcap": 2.0},
        "mask": {"attn_mask": np.where(bias[:, :1] > 1, -np.inf, bias)},
        "key_mask": {"attn_mask": bias[:2, None]},
        "dropout": {"attn_mask": bias < 1, "dropout_p": 0.25, "dropout_mask": bias > -0.7},
    }[variant]
    assert_twins_agree("sdpa", q, k, v, enable_gqa=True, return_lse=True, **options)
    assert_twins_agree("sdpa_backward", g, q, k, v, enable_gqa=True, **options)
