import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import refimpl
from refimpl.core.arrays import slots
from refimpl.core.case_file import load_case, save_case
from refimpl.core.operators import all_operators


@pytest.mark.parametrize("op", [each.name for each in all_operators()])
@given(data=st.data())
def test_a_case_comes_back_whole(op, data, tmp_path):
    case = data.draw(refimpl.strategies.cases(op))
    save_case(case, tmp_path / "case", {"name": "mine"})
    loaded, kernel = load_case(tmp_path / "case")
    assert (kernel, loaded.views, loaded.same) == ({"name": "mine"}, case.views, case.same)
    before, after = (dict(slots(each.values)) for each in (case, loaded))
    assert {s: (x.dtype, x.shape, x.tobytes()) for s, x in before.items()} == {
        s: (x.dtype, x.shape, x.tobytes()) for s, x in after.items()
    }
    options = case.operator.spec.options
    assert [loaded.arguments[name] for name in options] == [case.arguments[name] for name in options]


def rewritten(change):
    def spoil(path):
        with safetensors.safe_open(path, "np") as file:
            header = json.loads(file.metadata()["refimpl"])
        change(header)
        safetensors.numpy.save_file({"input": np.ones(4, np.float32)}, path, {"refimpl": json.dumps(header)})

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "not a whole case file"),
        (lambda path: path.write_bytes(b""), "not a whole case file"),
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(1)}, path), "not a case"),
        (rewritten(lambda header: header.update(format=2)), "its format is 2"),
        (rewritten(lambda header: header["call"].update(op="os.system")), "unknown operator"),
        (rewritten(lambda h: h["call"].update(views={"input": {"strides": [2**40], "offset": 0}})), "the limit of"),
        (rewritten(lambda h: h["call"].update(views={"input": {"strides": [-1], "offset": 0}})), "do not fit"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(spoil, message, tmp_path):
    save_case(refimpl.Case("mish", {"input": np.ones(4, np.float32)}), tmp_path / "case", {})
    spoil(tmp_path / "case")
    with pytest.raises(refimpl.InvalidInput, match=message):
        load_case(tmp_path / "case")
