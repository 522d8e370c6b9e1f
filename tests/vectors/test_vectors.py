import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import ROOT
from typer.testing import CliRunner

from accel.cli import app

SAMPLE = ROOT / "tests" / "fixtures" / "vectors"
TINY = ["--seed", "0", "--examples", "0", "--axis", "ndim=2", "--axis", "M=2", "--axis", "N=3"]


def accel(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return done.exit_code, done.output


def vectors_in(folder):
    return json.loads((folder / "manifest.json").read_text())["vectors"]


def tensors(folder, part, vector):
    return load_file(folder / part / f"{vector['name']}.safetensors")


def answer(folder, outputs, compute):
    outputs.mkdir()
    for vector in vectors_in(folder):
        with np.errstate(all="ignore"):
            results = compute(folder, vector)
            stored = {name: np.array(results[name], x["dtype"], order="C") for name, x in vector["outputs"].items()}
        save_file(stored, outputs / f"{vector['name']}.safetensors")
    return outputs


def rounded_truth(folder, vector):
    return {name: tensors(folder, "expected", vector)[f"{name}.truth"] for name in vector["outputs"]}


def leaky_relu(folder, vector, *, heeds_strides=True):
    """A backend that knows only the manual: it lays its input out in memory, and reads it from there."""
    inputs, about = tensors(folder, "inputs", vector), vector["inputs"]["input"]
    places = about["offset"] + np.tensordot(about["strides"], np.indices(about["shape"]), 1)
    memory = np.full(places.max() + places.size + 1, np.nan, np.float32)
    memory[places] = inputs["input"]
    x = memory[places] if heeds_strides else memory[about["offset"] :][: places.size].reshape(places.shape)
    slope = np.where(x > 0, 1, vector["options"]["negative_slope"])
    return {"out": x * slope, "dx": np.float32(inputs.get("grad_output", 0)) * slope}


def follows_the_rule(result, expected, name):
    """The rule in docs/vectors.md."""
    truth, bound = expected[f"{name}.truth"], expected[f"{name}.bound"]
    largest, result = float(ml_dtypes.finfo(result.dtype).max), result.astype(np.float64)
    with np.errstate(all="ignore"):
        loose = expected.get(f"{name}.any_nonfinite", False) & ~np.isfinite(result)
        special = (result == truth) | (np.isnan(result) & np.isnan(truth))
        error = np.where(np.isinf(result), largest - np.sign(result) * truth, np.abs(result - truth))
        return (np.isinf(bound) | loose | np.where(np.isfinite(truth), error <= bound, special)).all()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    assert accel("export", folder, "--op", "leaky_relu", "--dtype", "half", *TINY)[0] == 0
    return folder


@pytest.fixture
def outputs(tmp_path):
    return answer(SAMPLE, tmp_path / "outputs", leaky_relu)


def test_the_stored_sample_still_opens(outputs):
    status, text = accel("judge", SAMPLE, outputs, "--strict")
    assert (status, "PASS. Vectors: 2 pass." in text) == (0, True), text


def test_a_backend_that_follows_the_manual_passes(exported, tmp_path):
    status, text = accel("judge", exported, answer(exported, tmp_path / "outputs", leaky_relu), "--strict")
    assert status == 0, text


def test_the_documented_rule_agrees_with_the_judge(exported, tmp_path):
    outputs = answer(exported, tmp_path / "outputs", lambda *given: leaky_relu(*given, heeds_strides=False))
    wrong = sum(
        not all(follows_the_rule(x, tensors(exported, "expected", each), name) for name, x in results.items())
        for each in vectors_in(exported)
        for results in [tensors(tmp_path, "outputs", each)]
    )
    status, text = accel("judge", exported, outputs, "--strict")
    assert (status, wrong > 0, f" {wrong} fail." in text, "the truth is" in text) == (1, True, True, True), text


def test_a_seed_gives_the_same_files(exported, tmp_path):
    accel("export", "again", "--op", "leaky_relu", "--dtype", "half", *TINY)
    files = [path.relative_to(exported) for path in exported.rglob("*.*")]
    assert files
    assert [name for name in files if (exported / name).read_bytes() != (tmp_path / "again" / name).read_bytes()] == []


def test_lists_and_updates_in_place_are_exported(tmp_path):
    folder = tmp_path / "adagrad"
    accel("export", folder, "--op", "fused_adagrad", "--dtype", "f32", "--axis", "T=2", "--layout", "contiguous", *TINY)
    assert "params[1]" in vectors_in(folder)[0]["outputs"]
    assert accel("judge", folder, answer(folder, tmp_path / "outputs", rounded_truth))[0] == 0


def changed(change):
    return lambda path: save_file(change(load_file(path)), path)


SPOILERS = {
    "is missing": lambda path: path.unlink(),
    "not a whole safetensors file": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "larger than its outputs can be": lambda path: path.write_bytes(bytes(2 << 20)),
    "of shape (6,)": changed(lambda found: {name: x.ravel() for name, x in found.items()}),
    "is float32": changed(lambda found: {name: x.astype("float32") for name, x in found.items()}),
    "it must hold out and dx": changed(lambda found: {"out": found["out"]}),
}


@pytest.mark.parametrize("suite", ["core", "extreme"])
@pytest.mark.parametrize("words", SPOILERS)
def test_a_malformed_output_never_passes(words, suite, outputs):
    (name,) = [each["name"] for each in vectors_in(SAMPLE) if each["suite"] == suite]
    SPOILERS[words](outputs / f"{name}.safetensors")
    status, text = accel("judge", SAMPLE, outputs)
    assert (status, words in text) == (1, True), text


def test_a_wrong_extreme_value_is_a_warning_unless_strict(outputs):
    path = outputs / f"{vectors_in(SAMPLE)[1]['name']}.safetensors"
    changed(lambda found: {name: np.zeros_like(x) for name, x in found.items()})(path)
    assert [accel("judge", SAMPLE, outputs, *flags)[0] for flags in ([], ["--strict"])] == [0, 1]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade refimpl"),
        (lambda text: text[:100], "not a whole manifest"),
        (lambda text: text.replace('"name": "', '"name": "../'), "names hold only"),
        (lambda text: text.replace('"name": "', '"name": "no'), "cannot be read"),
        (lambda text: text.partition("\n")[0] + "]}", "NOTHING JUDGED"),
    ],
)
def test_a_bad_manifest_is_refused(edit, words, outputs, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "copy") / "manifest.json"
    path.write_text(edit(path.read_text()))
    status, text = accel("judge", path.parent, outputs)
    assert (status, words in text) == (2, True), text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([SAMPLE, "--op", "mish"], "is not empty"),
        ([SAMPLE / "manifest.json", "--op", "mish"], "cannot write"),
        (["new", "--op", "mosh"], "Did you mean 'mish'"),
        (["new", "--op", "mish", "--suite", "huge"], "cannot be exported"),
        (["new", "--op", "sdpa", "--option", "dropout_p=0.5"], "random numbers"),
        (["new", "--op", "mish", "--largest", "1", *TINY], "no call was found"),
    ],
)
def test_a_bad_export_is_refused(arguments, words):
    status, text = accel("export", *arguments)
    assert (status, words in text) == (2, True), text
