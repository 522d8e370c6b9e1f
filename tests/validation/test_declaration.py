"""A first run on a kernel whose limits are not declared."""

import re
import shlex
from pathlib import Path

import torch
import torch.nn.functional as F
from typer.testing import CliRunner

import accel
from accel.cli import app

RUN = {"device": "cpu", "seed": 0, "isolate": False, "suites": ["core"], "quick": True}


def tiled_product(input, mat1, mat2):
    assert mat1.shape[1] % 16 == 0 and mat1.shape[1], "whole tiles only"
    assert mat1.stride(1) == 1 or mat1.shape[1] < 2, "rows must be dense"
    if mat1.dtype == torch.float64:
        raise TypeError("no doubles")
    return torch.addmm(input.double(), mat1.double(), mat2.double()).to(input.dtype)


def pasted(finding):
    return eval(f"dict({re.search('declare (.*)', finding.notes[0])[1]})")


def test_calls_that_it_never_meant_to_take_are_one_declaration_that_passes():
    limits = {"dtypes": ["float32", "float64"], "grad": False}
    (finding,) = accel.validate(tiled_product, "addmm", **limits, **RUN).findings
    declared = pasted(finding)
    assert (declared["dtypes"], declared["axes"]) == (["float32"], {"K": range(16, 2**31, 16)})
    assert "row_strided" in declared["layouts"] and "transposed" not in declared["layouts"]
    assert (report := accel.validate(tiled_product, "addmm", **limits | declared, **RUN)).ok, report


def test_wrong_values_stay_a_finding_of_their_own():
    def kernel(input, mat1, mat2):
        return tiled_product(input, mat1, mat2) * (2 if len(mat1) > 64 else 1)

    limits, wrong = accel.validate(kernel, "addmm", dtypes=["float32"], grad=False, **RUN).findings
    assert (limits.symptom, wrong.symptom) == ("exception", "wrong")
    assert pasted(limits)["axes"].keys() == {"K"}


def test_a_declaration_has_equal_axes_head_sizes_and_gradients():
    def attention(q, k, v):
        assert q.ndim == 4
        assert q.shape[-1] in (32, 64) and v.shape[-1] == q.shape[-1]
        assert q.shape[-2] == k.shape[-2]
        return F.scaled_dot_product_attention(*(x.detach().double() for x in (q, k, v))).to(q.dtype)

    (finding,) = accel.validate(attention, "sdpa", dtypes=["float32"], layouts=[], **RUN).findings
    declared = pasted(finding)
    assert (list(declared["axes"].values()), declared["grad"]) == ([[4], [32, 64]], False)
    declared["axes"] |= {"L": range(300)}
    assert (report := accel.validate(attention, "sdpa", dtypes=["float32"], layouts=[], **declared, **RUN)).ok, report


def test_the_flags_can_be_pasted_too():
    Path("strict.py").write_text(
        "import torch\n"
        "def mish(x):\n"
        "    assert x.ndim == 2\n"
        "    assert x.shape[1] % 4 == 0\n"
        "    return torch.nn.functional.mish(x)\n"
    )
    command = shlex.split("validate strict.py:mish --op mish --dtype float32 --seed 0 --quick --no-isolate")
    first = CliRunner().invoke(app, command)
    flags = shlex.split(re.search("on the command line: (.*)", first.output)[1])
    assert (first.exit_code, CliRunner().invoke(app, command + flags).exit_code) == (1, 0)
