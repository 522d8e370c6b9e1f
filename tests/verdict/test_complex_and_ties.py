"""Complex values, and results with several right answers, through files, reports, audits and dispatch."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import accel
import refimpl
from accel.cli import app
from accel.core.placement import from_numpy, to_numpy
from accel.scoring.library.sparsity import sparsify_prefers_the_last_column
from refimpl.core.arrays import as_pairs, from_pairs
from refimpl.core.case import Case
from refimpl.core.case_file import load_case, save_case
from refimpl.core.layouts import View
from refimpl.verdict.answer_key import AnswerKey

TINY = {"ndim": [2], "M": [2], "N": [5]}
QUICK = {"device": "cpu", "suites": ["core"], "quick": True, "seed": 0, "isolate": False}
CONJUGATED = "import torch\ndef fft(input):\n    return torch.fft.fft(input).conj()\n"


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return done.exit_code, done.output


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_case_keeps_its_bits_and_strides_on_disk(dtype, tmp_path):
    x = np.array([[complex(np.nan, -0.0), complex(1 / 3, np.inf)], [1e-30j, -2]], dtype)
    save_case(Case("fft", {"input": x}, {"input": View((1, 3), 1)}), tmp_path / "case.safetensors", {})
    (placed,), _ = accel.tensors(load_case(tmp_path / "case.safetensors")[0])
    assert (placed.stride(), to_numpy(placed).tobytes()) == ((1, 3), x.tobytes())


def test_a_finding_is_reported_and_its_case_and_script_fail_until_it_is_mended(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(CONJUGATED)
    limits = ["--dtype", "complex64", "--axis", "ndim=2", "--axis", "M=2", "--axis", "N=5", "--no-grad"]
    files = ["--json", "r.json", "--html", "r.html", "--junit", "r.xml"]
    code, output = command("validate", "mine.py:fft", "--op", "fft", *limits, "--quick", "--seed", 0, *files)
    assert code == 1
    assert len(json.loads((tmp_path / "r.json").read_text())["findings"]) == 1
    for text in (output, *((tmp_path / name).read_text() for name in files[1::2])):
        assert "matches the conjugate of the spectrum" in text
    (script,), (case,) = (tmp_path.glob(f".accel/failures/*.{suffix}") for suffix in ("py", "safetensors"))
    with pytest.raises(AssertionError, match="but the truth is"):
        runpy.run_path(script)
    assert command("replay", case, "torch")[0] == 0


def test_an_imaginary_part_that_is_never_written_is_found():
    def fft(input):
        out = torch.empty(input.shape, dtype=torch.complex128)
        out.real = torch.fft.fft(input).real
        return out

    report = accel.validate(fft, "fft", dtypes=["complex128"], axes=TINY, grad=False, **QUICK)
    assert "never written" in str(report.findings[0])


def test_elements_that_share_memory_may_share_their_gradient_but_not_change_its_sum():
    x, upstream = np.ones(4, "float32"), np.complex64([1, 2j, 3, -1])
    key = AnswerKey(Case("fft", {"input": x, "grad_output": upstream}, {"input": View((0,))}, requires_grad=("input",)))
    out, dx = refimpl.fft(x).astype("complex64"), refimpl.fft_backward(upstream, x).astype("float32")
    even = np.full(4, dx.mean())
    assert [key.judge({"out": out, "dx": each}, frozenset()).ok for each in (dx, even, even * 1.01)] == [
        True,
        True,
        False,
    ]
    assert not AnswerKey(replace(key.case, views={})).judge({"out": out, "dx": even}, frozenset()).ok


def transformed(inputs, vector):
    return {"out": as_pairs(np.fft.fft(from_pairs(inputs["input"])))}


def pruned(inputs, vector):
    results = sparsify_prefers_the_last_column(from_numpy(inputs["x"]), **vector["options"])
    return dict(zip(vector["outputs"], map(to_numpy, results)))


@pytest.mark.parametrize(
    ("compute", "limits"),
    [
        (
            transformed,
            "--op fft --dtype complex128 --axis M=2 --axis N=5 --option n=none --option dim=-1 --option norm=none",
        ),
        (pruned, "--op sparsify_2_4 --dtype float32 --axis R=4 --axis C=8"),
    ],
    ids=["fft", "sparsify_2_4"],
)
def test_exported_vectors_are_judged(compute, limits, tmp_path):
    assert command("export", "v", *limits.split(), "--no-grad", "--examples", 0, "--seed", 0)[0] == 0
    (tmp_path / "o").mkdir()
    for vector in json.loads((tmp_path / "v" / "manifest.json").read_text())["vectors"]:
        name = f"{vector['name']}.safetensors"
        with np.errstate(all="ignore"):
            save_file(compute(load_file(f"v/inputs/{name}"), vector), f"o/{name}")
    assert command("judge", "v", "o", "--strict")[0] == 0
    first = min((tmp_path / "o").iterdir())
    save_file({slot: np.flip(x, -1).copy() for slot, x in load_file(first).items()}, first)
    assert command("judge", "v", "o")[0] == 1


def test_an_audit_judges_the_transforms_and_their_gradients():
    torch.manual_seed(0)
    x, window = torch.randn(2, 50, requires_grad=True), torch.hann_window(12, requires_grad=True)
    with accel.audit() as report:
        spectra = torch.stft(x, 12, window=window, return_complex=True)
        torch.fft.rfft(torch.fft.fft(spectra.conj(), dim=1).abs(), 7).abs().sum().backward()
    assert (report.ok, report.calls, report.judged) == (True, 3, 6), str(report)


CALLS = {
    "fft": lambda x: accel.fft(x, 13, norm="ortho"),
    "rfft": lambda x: accel.rfft(x, dim=0),
    "stft": lambda x: accel.stft(x, 8, window=x[0, :8]),
    "sparsify_2_4": lambda x: accel.sparsify_2_4(x)[0],
}


@pytest.mark.parametrize("op", CALLS)
def test_a_call_compiles_whole_and_follows_autocast(op):
    torch.manual_seed(0)
    torch.compiler.reset()
    x = torch.randn(4, 16, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        results = CALLS[op](x), torch.compile(CALLS[op], fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(results, [CALLS[op](x if op == "sparsify_2_4" else x.float())] * 2, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each.abs().sum(), x) for each in results))
