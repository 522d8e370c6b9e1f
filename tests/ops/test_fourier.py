"""The Fourier transforms against mpmath, finite differences, torch and their own laws; and their bounds."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
import refimpl
from accel.scoring.library import fourier as kernels
from accel.scoring.library import fourier_parts as parts
from refimpl.strategies import cases

NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
TRANSFORM = {"M": range(1, 7), "N": range(1, 70)}
AXES = {"fft": TRANSFORM, "rfft": TRANSFORM, "stft": {"B": range(1, 4), "T": range(1, 70), "F": range(1, 20)}}
EVERY_OP = [op + direction for op in AXES for direction in ("", "_backward")]


def noise(*shape, dtype="complex128", seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def assert_close(seen, truth):
    np.testing.assert_allclose(seen, truth, 0, 1e-13 * np.abs(truth).max(initial=0), strict=True)


def precise(x, n, power=0):
    with mpmath.workdps(50):
        sums = (
            sum(complex(z) * mpmath.expjpi(mpmath.mpf(-2 * j * k) / n) for j, z in enumerate(x[:n])) for k in range(n)
        )
        return np.array([complex(each / mpmath.mpf(n) ** power) for each in sums])


def small_cases(op, **limits):
    return cases(op, axes=AXES[op.removesuffix("_backward")], **limits)


def run(kernel, case):
    """What a kernel gives for a case. Autograd serves for a backward one."""
    args, kwargs = accel.tensors(case)
    if not case.op.endswith("_backward"):
        return kernel(*args, **kwargs)
    upstream, x, *rest = args
    leaves = [each.requires_grad_() for each in (x, kwargs.get("window")) if each is not None]
    return torch.autograd.grad(kernel(x, *rest, **kwargs), leaves, upstream)


@pytest.mark.parametrize(("length", "n"), [(1, 1), (2, 2), (8, 8), (9, 9), (13, 13), (5, 12), (12, 7)])
@pytest.mark.parametrize("norm", NORMS)
def test_transforms_match_mpmath(length, n, norm):
    z = noise(length)
    assert_close(refimpl.fft(z, n, norm=norm), precise(z, n, NORMS[norm]))
    both_sides = precise(z.real, n, NORMS[norm])
    assert_close(refimpl.fft(z.real, n, norm=norm), both_sides)
    assert_close(refimpl.rfft(z.real, n, norm=norm), both_sides[: n // 2 + 1])


def test_a_spectrogram_matches_mpmath_on_frames_written_out():
    (a, b, c, d, e), (u, v) = signal, window = noise(5), noise(2, seed=1)
    frames = [[0, u * b, v * a, 0, 0], [0, u * b, v * c, 0, 0], [0, u * d, v * e, 0, 0]]
    seen = refimpl.stft(signal, 5, 2, 2, window, normalized=True)
    assert_close(seen, np.stack([precise(frame, 5, 0.5) for frame in frames], 1))


def test_energy_is_kept_and_a_shift_turns_the_phase():
    z = noise(3, 1009, 2)
    spectrum = refimpl.fft(z, dim=1, norm="ortho")
    assert_close(np.linalg.norm(spectrum, axis=1), np.linalg.norm(z, axis=1))
    turn = np.exp(-2j * np.pi * np.arange(1009) / 1009)[:, None]
    assert_close(refimpl.fft(np.roll(z, 1, 1), dim=1, norm="ortho"), spectrum * turn)


@pytest.mark.parametrize("op", AXES)
@settings(max_examples=25)
@given(data=st.data())
def test_gradients_match_finite_differences(op, data):
    """Each transform is linear in each operand, so a step of any size is exact."""
    case = data.draw(small_cases(f"{op}_backward", dtypes=["float64", "complex128"][: 1 + (op != "rfft")]))
    upstream, x, *rest = case.args
    gradients = getattr(refimpl, case.op)(*case.args, **case.kwargs)
    named = {"input": x} | dict(zip(["n_fft"], rest)) | case.kwargs
    for name, gradient in zip(["input", "window"], gradients if op == "stft" else [gradients]):
        if gradient is not None:
            step = noise(*gradient.shape, dtype=named[name].dtype.name)
            change = getattr(refimpl, op)(**named | {name: step})
            slack = 1e-12 * np.linalg.norm(upstream) * np.linalg.norm(change)
            assert abs(np.vdot(upstream, change).real - np.vdot(gradient, step).real) <= slack
            assert np.iscomplexobj(gradient) == np.iscomplexobj(step)


@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize("op", EVERY_OP)
@given(data=st.data())
def test_references_match_torch_and_their_twins(op, data):
    forward = op.removesuffix("_backward")
    options = {"window": [None, "float64", "complex128"], "align_to_window": [None]} if forward == "stft" else {}
    dtypes = ["float64", "complex128"][: 1 + (forward != "rfft")]
    case = data.draw(small_cases(op, dtypes=dtypes, options=options, layouts=["contiguous"]))
    theirs = run(torch.stft if forward == "stft" else getattr(torch.fft, forward), case)
    for module in (refimpl, refimpl.jit):
        ours = getattr(module, op)(*case.args, **case.kwargs)
        for seen, truth in zip(*(x if isinstance(x, tuple) else [x] for x in (ours, theirs))):
            truth = truth.resolve_conj().numpy()
            np.testing.assert_allclose(seen, truth, 1e-9, 1e-11 * np.abs(truth).max(), strict=True)


def test_aligning_to_the_window_matches_torch():
    x, window = noise(2, 40, dtype="float64"), noise(6, dtype="float64")
    options = {"center": False, "align_to_window": True, "return_complex": True}
    theirs = torch.stft(torch.from_numpy(x), 10, 3, 6, torch.from_numpy(window), **options)
    assert_close(refimpl.stft(x, 10, 3, 6, window, **options), theirs.numpy())


HONEST = [
    *((op, getattr(accel, op)) for op in AXES),
    ("fft", kernels.fft_mixed_radix_with_rader),
    ("fft", kernels.fft_by_bluestein),
    ("fft", kernels.fft_by_a_textbook_table),
    ("rfft", kernels.rfft_by_matrix_product),
    ("rfft", kernels.rfft_of_two_rows_at_once),
]


@pytest.mark.parametrize(("op", "kernel"), HONEST, ids=[kernel.__name__ for _, kernel in HONEST])
@pytest.mark.parametrize("direction", ["", "_backward"])
@settings(max_examples=15)
@given(data=st.data())
def test_honest_kernels_never_fail(op, kernel, direction, data):
    case = data.draw(small_cases(op + direction))
    verdict = refimpl.check(run(kernel, case), case.op, *case.args, **case.kwargs)
    assert verdict.status != "fail", str(verdict)


@pytest.mark.parametrize("op", EVERY_OP)
@settings(max_examples=15)
@given(data=st.data())
def test_the_rounded_truth_passes_until_one_element_moves_by_twice_its_bound(op, data):
    case = data.draw(small_cases(op, dtypes=["float32"], options={"window": [None]} if "stft" in op else {}))
    expected = refimpl.expect(op, *case.args, **case.kwargs)
    value, bound = (x[0] if isinstance(x, tuple) else x for x in (expected.value, expected.bound))
    result = value.astype("complex64" if np.iscomplexobj(value) else "float32")
    assert refimpl.check(result, op, *case.args, **case.kwargs).status != "fail"
    at = data.draw(st.integers(0, result.size - 1))
    result.flat[at] += 2 * bound.flat[at] * (1j if np.iscomplexobj(value) else 1)
    assert refimpl.check(result, op, *case.args, **case.kwargs).status == "fail"


@pytest.mark.parametrize("values", ["noise", "constant", "impulse"])
def test_a_running_sum_and_scipy_s_tables_pass(values):
    x = {
        "noise": noise(701, dtype="float32"),
        "constant": np.full(701, 0.1, "f"),
        "impulse": np.eye(701, dtype="f")[-1],
    }
    x, table = x[values], scipy.linalg.dft(701)
    assert refimpl.check((table.astype("complex64") * x).cumsum(1)[:, -1], "fft", x).ok
    assert refimpl.check(table @ x, "fft", x.astype(float)).ok


@pytest.mark.parametrize("n", [256, 1009, 4096, 65536])
def test_half_precision_is_caught_on_noise_of_any_length(n):
    z = noise(n, dtype="complex64")
    spectrum = refimpl.fft(z, norm="ortho").astype("complex64")
    assert refimpl.check(spectrum, "fft", z, norm="ortho").ok
    coarse = spectrum.view("float32").astype("float16").astype("float32").view("complex64")
    assert refimpl.check(coarse, "fft", z, norm="ortho").status == "fail"


def test_tensor_cores_pass_only_with_their_allowance():
    def cut(z):
        return torch.view_as_complex((torch.view_as_real(z.contiguous()).view(torch.int32) & -8192).view(torch.float32))

    def staged(x):
        n = x.shape[-1]
        if n > 4:
            inner = staged(x.unflatten(-1, (n // 4, 4)).mT) * parts.roots(parts._table(4, n // 4), n, x)
            return staged(inner.mT).mT.flatten(-2)
        return cut(x) @ cut(parts.roots(parts._table(n, n), n, x))

    x = torch.eye(1024, dtype=torch.complex64)[-3:] * (1.0009 + 1.0009j)
    assert refimpl.check(staged(x), "fft", x).status == "fail"
    assert refimpl.check(staged(x), "fft", x, allow=["tf32"]).ok


@pytest.mark.parametrize("n", [3, 4, 13, 1024])
@pytest.mark.parametrize("op", ["fft", "stft"])
def test_a_spectrum_without_its_negative_frequencies_fails(n, op):
    x = noise(2, n, dtype="float32")
    args, options = ((x,), {}) if op == "fft" else ((x, n, 1), {"center": False, "onesided": False})
    spectrum = getattr(refimpl, op)(*args, **options).astype("complex64")
    spectrum[:, n // 2 + 1 :] = 0
    for result in (spectrum, spectrum[:, : n // 2 + 1]):
        assert refimpl.check(result, op, *args, **options).status == "fail"


def test_only_real_signals_share_their_errors():
    x = noise(2, 64, dtype="float32") * np.float32([[1], [1e-12]])
    paired = parts.in_pairs(torch.from_numpy(x))
    assert refimpl.check(paired, "fft", x).ok
    assert refimpl.check(paired, "fft", x.astype("complex64")).status == "fail"


def test_nan_must_fill_its_own_signal_and_may_spread_to_others():
    x = noise(2, 8, dtype="float32")
    x[0, 6] = np.nan

    def status(result, n=None):
        return refimpl.check(result.astype("complex64"), "fft", x, n).status

    truth = refimpl.fft(x)
    assert [status(each) for each in (truth, truth * np.nan)] == ["pass", "pass"]
    assert [status(each) for each in (np.nan_to_num(truth), truth * 2)] == ["fail", "fail"]
    assert status(refimpl.fft(x, 4) * np.nan, n=4) == "fail"  # it was cut off
