"""Each numba twin gives what its numpy reference gives."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops.proofs import EVERY_OP, assert_close, forward_of, largest, leaves, mapped, normal, options_of, small_cases

import refimpl
from refimpl.core.operators import find_operator
from refimpl.defining.references import numba_version


@pytest.fixture(autouse=True, scope="module")
def references_stay_on_numpy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("refimpl.defining.references.LARGE", np.inf)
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
    twins = {name for name in refimpl.jit.__all__ if numba_version(find_operator(name))}
    twins = {name.replace("scaled_dot_product_attention", "sdpa") for name in twins}
    with_their_families = {"fft", "rfft", "stft", "sparsify_2_4"}
    assert {"gelu"} < {name for name in twins if forward_of(name) not in with_their_families} <= set(EVERY_OP)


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


def assert_within_ulps(op, args, options, ulps, floor=0.0):
    """scipy gives 0 for some results near 1e-308, so those are held to an absolute error."""
    twin, reference = (getattr(module, op)(*args, **options) for module in (refimpl.jit, refimpl))
    for seen, wanted in zip(leaves(twin), leaves(reference), strict=True):
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(seen[~finite], wanted[~finite])
        allowed = ulps * np.spacing(np.maximum(np.abs(wanted), floor)[finite]) + 1e-304
        assert (np.abs(seen[finite] - wanted[finite]) <= allowed).all()


MAGNITUDES = np.concatenate([np.geomspace(5e-324, 1e308, 999), np.linspace(0, 40, 9001), np.linspace(40, 760, 999)])
EVERYWHERE = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.inf, -np.inf, np.nan]])


@pytest.mark.parametrize(("op", "options"), [("gelu", {}), ("gelu", {"approximate": "tanh"}), ("mish", {})])
def test_activation_twins_agree_to_a_few_ulps_everywhere(op, options):
    x = EVERYWHERE
    assert_within_ulps(op, [x], options, 16)
    cancelling = np.where((x > -2) & (x < 0), 0.25, 0.0)  # the slope passes through zero there
    assert_within_ulps(f"{op}_backward", [np.ones_like(x), x], options, 16, cancelling)


@pytest.mark.parametrize("op", ["binary_cross_entropy", "binary_cross_entropy_with_logits"])
@pytest.mark.parametrize("target", [0.0, 1.0])
def test_loss_twins_agree_to_a_few_ulps_everywhere(op, target):
    small = MAGNITUDES[MAGNITUDES <= 0.5]
    x = EVERYWHERE if op.endswith("logits") else np.concatenate([small, 0.5 - small, 0.5 + small, 1 - small, [-0.0]])
    args, options = [x, np.full_like(x, target)], {"reduction": "none"}
    assert_within_ulps(op, args, options, 4)
    assert_within_ulps(f"{op}_backward", [np.ones_like(x), *args], options, 4)


def test_a_single_number_is_spread_over_several_chunks():
    x, y = np.random.default_rng(0).random((2, 300_001))
    assert_twins_agree("binary_cross_entropy_with_logits_backward", 2.0, x, y, pos_weight=[3.0])


@pytest.mark.parametrize("variant", ["causal", "window", "mask", "key_mask", "dropout"])
def test_attention_twins_agree_across_several_blocks(variant):
    L, S = 550, 700  # three blocks of rows, the last of them partial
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


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_what_lies_behind_the_band_spreads_as_in_the_reference(special):
    g, q, k, v = normal(*[(300, 4)] * 4)
    v[-1, 0] = special
    assert_twins_agree("sdpa", q, k, v, is_causal=True)
    assert_twins_agree("sdpa_backward", g, q, k, v, is_causal=True)


def test_small_inputs_do_not_load_the_compiler():
    script = (
        "import sys, numpy, refimpl; x = numpy.ones((2, 256, 16), 'float32');"
        "refimpl.expect('sdpa_backward', x, x, x, x); refimpl.gelu(x); sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(refimpl.__file__).parents[1]).returncode == 0
