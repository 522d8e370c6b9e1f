import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import accel
from accel.dispatch.registry import make_kernel
from accel.validation.known import Ledger
from accel.validation.known_file import Entry, load_known
from refimpl import InvalidInput
from refimpl.core.limits import parse_limits
from refimpl.core.operators import find_operator

ENTRY = 'format = 1\n[[known]]\nop = "mish"\nkernel = "mish"\nreason = "überholt"\n'


def run(*faults, known=None, seed=0, **limits):
    def mish(x):
        if "raises" in faults and x.shape[1] == 3:
            raise ValueError(f'no "plan" for {tuple(x.shape)} in {x.dtype}\x1b')
        if "raises otherwise" in faults and x.shape[1] == 3:
            raise ValueError("not initialised")
        if "strides" in faults and 0 not in x.stride():
            x = x.as_strided(x.shape, (x.shape[1], 1))
        return F.mish(x.double()).to(x.dtype) * (2 if "double" in faults else 1)

    limits = {"dtypes": ["fp32"], "layouts": ["transposed"], "axes": {"ndim": [2], "M": [2, 5], "N": [3, 4]}} | limits
    settings = {"suites": ["core"], "quick": True, "isolate": False, "grad": False, "device": "cpu"}
    return accel.validate(mish, "mish", seed=seed, known=known, **limits, **settings)


@pytest.fixture(scope="module")
def pasted(tmp_path_factory):
    """A list made of the entries that a run offers."""
    path = tmp_path_factory.mktemp("known") / "known.toml"
    path.write_text("format = 1\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        report = run("strides", "raises", known=path)
    entries = re.findall(r'\[\[known.*?reason = ""', str(report), re.DOTALL)
    assert len(entries) == len(report.findings) == 2
    path.write_text("\n".join(["format = 1", *entries]).replace('reason = ""', 'reason = "until 2.0"'))
    return path


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_pasted_entries_match_under_other_seeds(pasted, seed):
    report = run("strides", "raises", known=pasted, seed=seed)
    assert (report.ok, [each.reason for each in report.known], report.stale) == (True, ["until 2.0"] * 2, [])
    assert "KNOWN  mish" in str(report)


@pytest.mark.parametrize("fault", ["double", "raises otherwise"])
def test_another_fault_with_the_same_symptom_is_new(pasted, fault):
    report = run(fault, known=pasted)
    assert (report.ok, len(report.findings), report.known) == (False, 1, [])


def test_a_new_fault_fails_beside_a_known_one(pasted):
    report = run("strides", "raises otherwise", known=pasted)
    assert ([each.symptom for each in report.findings], len(report.known)) == (["exception"], 1)


def test_a_fault_that_spreads_to_another_dtype_is_new(pasted):
    assert not run("strides", known=pasted, dtypes=["fp32", "fp16"]).ok


def test_an_entry_is_stale_only_if_the_run_covered_it(pasted):
    report = run("raises", known=pasted)
    assert (report.ok, len(report.stale)) == (True, 1)
    assert "STALE  entry" in str(report)
    assert run("raises", known=pasted, layouts=["contiguous"]).stale == []
    assert run(known=pasted, dtypes=["fp16"]).stale == []


@pytest.mark.parametrize(
    ("change", "matches"),
    [
        ({}, True),
        ({"kernel": "kernels.py:mish"}, True),
        ({"kernel": "*.py:m*"}, True),
        ({"kernel": "mis"}, False),
        ({"op": "gelu"}, False),
        ({"device": "cuda"}, True),
        ({"device": "cuda:0"}, False),
        ({"suite": "extreme"}, False),
        ({"message": "out[0] is * the"}, True),
        ({"message": "out[1]"}, False),
        ({"causes": ()}, False),
    ],
)
def test_each_key_narrows_an_entry(pasted, change, matches):
    operator, entry = find_operator("mish"), Entry(op="mish", kernel="mish", reason="why")
    kernel = make_kernel(torch.relu, operator, parse_limits(operator), "src/kernels.py:mish")
    facts = ("mish", kernel.name, "cuda:1", ("float32",), "core", "wrong", "out[0] is 1; the truth is 2")
    finding = accel.Finding(*facts, (), (), 1, None, Path(), "", "", entry=replace(entry, causes=("layout",)))
    ledger = Ledger(replace(load_known(pasted), entries=(replace(entry, **change),)))
    assert (ledger.reason_for(finding, kernel) == "why") is matches


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_is_read_as_people_save_and_type_it(encoding):
    text = ENTRY + 'dtypes = ["BF16", "torch.half"]\ndevice = "CUDA"\nmessage = "no\xa0plan"\n'
    Path("known.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (entry,) = load_known("known.toml").entries
    assert (entry.dtypes, entry.device, entry.reason) == (("bfloat16", "float16"), "cuda", "überholt")
    assert entry.message == "no plan"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reason", "raeson", "entry 1: unknown key 'raeson'. Did you mean 'reason'"),
        ("[[known]]", "[[knwon]]", "Did you mean 'known'"),
        ("[[known]]", "[known]", "double brackets"),
        ("format", "fromat", "Did you mean 'format'"),
        ("format = 1", "", "`format` is missing"),
        ("format = 1", "format = 2", "format is 2"),
        ("überholt", " ", "`reason` is empty"),
        ('op = "mish"', 'op = "mesh"', "Did you mean 'mish'"),
        ("reason", 'symptom = "crush"\nreason', "Did you mean 'crash'"),
        ("reason", 'causes = ["layuot"]\nreason', "Did you mean 'layout'"),
        ("reason", 'device = "gpu"\nreason', "unknown device 'gpu'"),
        ("reason", 'dtypes = "half"\nreason', "must be a list"),
        ('"mish"', '"mish', "line 3"),
    ],
)
def test_a_mistake_is_named_with_its_file(old, new, message):
    Path("known.toml").write_text(ENTRY.replace(old, new, 1), "utf-8")
    with pytest.raises(InvalidInput, match=f"known.toml: .*{message}"):
        load_known("known.toml")


def test_an_entry_that_names_a_wrong_formula_holds_under_every_seed():
    def rms_norm(x, shape, weight=None, eps=None):
        root = x.square().mean(tuple(range(-len(shape), 0)), keepdim=True).sqrt()
        y = x / (root + (torch.finfo(x.dtype).eps if eps is None else eps))
        return y if weight is None else y * weight

    settings = {"dtypes": ["fp32"], "suites": ["core"], "quick": True, "isolate": False, "grad": False}
    (finding,) = accel.validate(rms_norm, "rms_norm", seed=0, **settings).findings
    entry = "format = 1\n" + finding.entries.replace('reason = ""', 'reason = "later"')
    assert 'causes = ["variant:an epsilon that is added outside the root"]' in entry
    for seed, text in ((1, entry), (2, entry.replace("causes = [", 'causes = ["option:eps", '))):
        Path("known.toml").write_text(text)
        assert accel.validate(rms_norm, "rms_norm", seed=seed, known="known.toml", **settings).ok
