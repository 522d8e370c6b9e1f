"""The samples under fixtures/ stand for users' files. When a format changes, add a sample and keep the old one."""

import json
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT
from typer.testing import CliRunner

import accel
from accel.benchmarks.as_json import as_json
from accel.benchmarks.results import Benchmark, Machine, Race, Request, Result, Timing
from accel.cli import app
from accel.validation.known_file import load_known
from refimpl import Case, InvalidInput
from refimpl.core.case import Tiling
from refimpl.core.case_file import LARGEST_FILE, load_case, save_case
from refimpl.core.spec_file import load_spec

FIXTURES = ROOT / "tests" / "fixtures"


def sample(name):
    return json.loads((FIXTURES / name).read_text())


def keys(value, path=""):
    """Every key of a JSON document, with the type of its value."""
    if isinstance(value, dict):
        return {each for key, item in value.items() for each in keys(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {each for item in value for each in keys(item, f"{path}[]")}
    return {(path, type(value))}


def test_a_case_opens():
    case, kernel = load_case(FIXTURES / "case.safetensors")
    query, key, value = case.args
    assert (query is key, str(query.dtype), value.strides[-2:]) == (True, "bfloat16", (2, 4))
    assert query.ravel().tolist() == (-value).ravel().tolist() == [0, 0.25, 0.5, 0.75, 1, 1.25]
    options = {name: np.asarray(each).tolist() for name, each in case.kwargs.items()}
    assert options == {"attn_mask": [[True, False], [True, True]], "scale": 0.5, "window_size": [1, 0]}
    assert (case.requires_grad, case.seed, len(case.earlier)) == (("value",), 7, 1)
    assert (kernel["target"], kernel["allow"]) == ("kernels.py:attention", ["prescale"])


def test_a_complex_case_opens():
    case, _ = load_case(FIXTURES / "complex_case.safetensors")
    assert (case.op, case.kwargs, str(case.args[0].dtype)) == ("fft", {"norm": "ortho"}, "complex64")
    assert case.args[0].tolist() == [1 + 2j, -0.5j, 3]


def test_a_spec_opens():
    spec = load_spec(FIXTURES / "spec.toml")
    assert (spec.dtypes, spec.differentiable, spec.axes["N"].tiles) == (("float32", "bfloat16"), ("input",), 1024)
    assert (spec.work[0].size({"M": 3, "N": 5}), spec.options["weight"].tries) == (30, (0.5, -1.0))
    assert (spec.values["enormous"].suite, spec.regressions["transposed"].settings["N"]) == ("extreme", (1, 37))


def test_a_list_of_known_failures_opens():
    full, least = map(astuple, load_known(FIXTURES / "known.toml").entries)
    assert full == (
        *("scaled_dot_product_attention", "kernels.py:attention", "cuda", ("float16", "bfloat16"), "core"),
        *("exception", ("residue", "option:is_causal"), "raised ValueError: L is *", "Callers pad to 64 – for now."),
    )
    assert least == ("mish", "mine", *[None] * 6, "Being rewritten.")


def test_a_report_still_has_every_key():
    Path("one.py").write_text(
        "import torch\ndef mish(x): return torch.nn.functional.mish(x.double()).to(x.dtype) * (5 - len(x))"
    )
    flags = "--op mish --dtype fp32 --axis ndim=1 --axis N=3,4 --no-grad --layout contiguous --suite core --device cpu"
    CliRunner().invoke(app, f"validate one.py:mish {flags} --quick --seed 0 --no-isolate --json report.json")
    assert keys(sample("report.json")) - keys(json.loads(Path("report.json").read_text())) == set()


def test_a_benchmark_still_has_every_key():
    old = sample("benchmark.json")
    (result,) = old["results"]
    race = result["forward"]
    peers = {name: Timing(**each) for name, each in race["peers"].items()}
    races = {"forward": Race(race["flops"], race["bytes"], race["limit"], Timing(**race["time"]), peers)}
    facts = {name: result[name] for name in result.keys() - races.keys()}
    results = [Result(**facts, peers=tuple(peers), allow=frozenset(), is_long=False, races=races)]
    machine = Machine(*(old[name] for name in Machine._fields))
    benchmark = Benchmark(Request(old["target"]), machine, old["hardware"], results, old["seconds"], interrupted=False)
    assert keys(old) - keys(json.loads(as_json(benchmark))) == set()


def test_an_optimizer_resumes_from_its_state():
    state = {}
    for name, tensor in safetensors.torch.load_file(FIXTURES / "optimizer.safetensors").items():
        index, _, key = name.partition(".")
        state.setdefault(int(index), {})[key] = tensor
    theirs = torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))
    unbroken = torch.optim.AdamW([theirs], lr=0.1, amsgrad=True)
    theirs.grad = torch.tensor([0.5, -1.0, 2.0])
    unbroken.step()
    unbroken.step()
    ours = torch.nn.Parameter(theirs.detach().clone())
    resumed = accel.optim.AdamW([ours])
    resumed.load_state_dict({"state": state, "param_groups": sample("optimizer.json")})
    for param, optimizer in ((ours, resumed), (theirs, unbroken)):
        param.grad = torch.tensor([-3.0, 0.0, 1.0])
        optimizer.step()
    torch.testing.assert_close((ours, resumed.state[ours]), (theirs, unbroken.state[theirs]))


@pytest.mark.parametrize(("load", "limit"), [(load_case, "4 GiB"), (load_known, "16 MiB"), (load_spec, "16 MiB")])
def test_an_oversized_file_is_refused_unread(load, limit):
    with open("sparse", "wb") as file:
        file.truncate(LARGEST_FILE + 1)
    with pytest.raises(InvalidInput, match=f"sparse: the file is larger than the limit of {limit}"):
        load(Path("sparse"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("replay long torch", "more than the 4,294,967,296 numbers"),
        ("replay tiled torch", "the limit is this machine's 2.0 GiB"),
        ("validate torch --op mish --axis ndim=1 --axis N=1000000000 --quick", "this machine's 2.0 GiB"),
    ],
)
def test_a_case_too_large_to_judge_is_refused(command, message, monkeypatch):
    monkeypatch.setattr("accel.validation.planning.machine_memory", lambda: 2 << 30)
    x = np.ones((100_000, 1), np.float32)
    save_case(Case("scaled_dot_product_attention", {"query": x, "key": x, "value": x}), Path("long"), {})
    save_case(Case("mish", {"input": x}, tiling=Tiling(("input",), 100_000)), Path("tiled"), {})
    done = CliRunner().invoke(app, f"{command} --no-isolate")
    assert (done.exit_code, message in done.output) == (2, True), done.output
