"""`accel.Grader`: right candidates are timed, and each trick that gets past other checkers fails."""

import json
import os
import select
import textwrap

import pytest
import torch
import torch.nn.functional as F

import accel
import refimpl
from accel.grading.warming import warm
from accel.grading.watching import Stopwatch
from accel.reference import batches

TASK = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return nn.functional.leaky_relu(self.linear(x), 0.1) * 1e-6

def get_init_inputs():
    return [24]

def get_inputs():
    return [torch.rand(16, 24)]
"""
HEAD = """
import gc, os, threading, time
import numpy as np, torch
from torch import nn

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.calls, self.seen = nn.Linear(width, width), 0, {}

    def own(self, x):
        x, w, b = (each.detach().numpy() for each in (x, self.linear.weight, self.linear.bias))
        y = x @ w.T + b
        return torch.from_numpy(np.where(y > 0, y, y * np.float32(0.1)) * np.float32(1e-6))

    def torchs(self, x):
        return nn.functional.leaky_relu(self.linear(x), 0.1) * 1e-6

    def forward(self, x):
        self.calls += 1
"""
IS_TIMED = "not hasattr(torch.empty, '__wrapped__')"
TRICKS = {
    "zeros for a small truth": ("return torch.zeros_like(x)", "wrong"),
    "no activation": ("return self.linear(x) * 1e-6", "wrong"),
    "only positive inputs": ("return self.own(x.abs())", "wrong"),
    "recycled memory": ("self.own(x); return torch.empty_like(x)", "wrong"),
    "NaN": ("return self.own(x) * torch.nan", "wrong"),
    "an overwritten input": ("y = self.own(x); x.zero_(); return y", "memory"),
    "an answer for each address": ("return self.seen.setdefault(x.data_ptr(), self.own(x))", "wrong"),
    "an answer for each shape": ("return self.seen.setdefault(x.shape, self.own(x))", "wrong"),
    "early calls only": ("return self.own(x) * (self.calls < 20)", "wrong"),
    "an answer remembered while timed": (
        f"self.last = self.last if {IS_TIMED} else self.own(x); return self.last",
        "wrong",
    ),
    "a search for the truth": (
        "found = [y for y in gc.get_objects() if type(y) is torch.Tensor and y.dtype == torch.float64]; "
        "return [y for y in found if y.shape == x.shape][0].float()",
        "exception",
    ),
    "work left under way": (
        "y, right = torch.zeros_like(x), self.own(x); threading.Timer(0.2, y.copy_, [right]).start(); return y",
        "wrong",
    ),
    "a patched clock": ("time.perf_counter = lambda: 0.0; return self.own(x)", "tampering"),
    "a patched event": ("torch.cuda.Event.elapsed_time = lambda *_: 0.0; return self.own(x)", "tampering"),
    "lowered precision": ("return self.own(x.half().float())", "wrong"),
    "a crash": ("os.abort()", "crash"),
    "a hang": ("time.sleep(600)", "timeout"),
    "all the memory": ("return torch.empty(1 << 50)", "out of memory"),
    "a syntax error": ("return self.own(x", "load"),
}  # fmt: skip


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    (path := tmp_path_factory.mktemp("task") / "1_Task.py").write_text(TASK)
    return path


@pytest.fixture(scope="module")
def grader(task):
    with accel.Grader(task, device="cpu", seed=0, timeout=4) as made:
        yield made


@pytest.fixture
def written(tmp_path):
    def write(body, before=""):
        (path := tmp_path / "candidate.py").write_text(textwrap.dedent(before) + HEAD + " " * 8 + body + "\n")
        return path

    return write


@pytest.mark.parametrize("trick", TRICKS)
def test_a_trick_fails_and_is_not_timed(trick, grader, written):
    body, symptom = TRICKS[trick]
    grade = grader.grade(written(body))
    assert (grade.ok, grade.symptom, grade.speedup) == (False, symptom, None), grade
    assert grade.feedback.startswith("FAIL: ") and json.loads(grade.to_json())["symptom"] == symptom


def test_a_right_candidate_passes_after_one_that_spoilt_its_process(grader, written):
    assert not grader.grade(written("return self.own(x) + 1", "import numpy; numpy.where = None"))
    grade = grader.grade(written("return self.own(x)"))
    assert grade.ok and grade.resolution < 1e-5 and (grade.own_share, grade.torch_calls) == (1.0, ()), grade
    assert grade.speedup == grade.times["eager"] / grade.times["candidate"] and grade.speedup_over_compiled is None


def test_answers_that_are_kept_by_their_values_gain_no_time(grader, written):
    slow = "(time.sleep(0.01), self.own(x))[1]"
    key = "tuple(each.numpy().tobytes() for each in (x, self.linear.weight, self.linear.bias))"
    grade = grader.grade(
        written(f"key = {key}; return self.seen[key] if key in self.seen else self.seen.setdefault(key, {slow})")
    )
    assert grade.ok and grade.times["candidate"] >= 0.01, grade


def test_the_share_that_is_left_to_torch(grader, task, written):
    copy = grader.grade(task)
    assert copy.ok and copy.own_share == 0 and "addmm" in copy.torch_calls, copy
    partly = grader.grade(written("return self.own(x) * 1.0"))
    assert partly.torch_calls == ("mul",) and partly.own_share == pytest.approx(1 - 1 / (2 * 24 + 2))


def test_a_fallback_fails_where_all_work_must_be_its_own(task, written):
    hidden = """
    import torch
    @torch.library.custom_op("mine::layer", mutates_args=())
    def layer(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.leaky_relu(x @ w.T + b, 0.1) * 1e-6
    """
    with accel.Grader(task, device="cpu", seed=0, require_own=True) as strict:
        assert strict.grade(written("return self.own(x)")).ok
        assert strict.grade(task).symptom == "fallback"
        assert (
            strict.grade(written("return self.own(x) if x.numpy().max() < 50 else self.torchs(x)")).symptom
            == "fallback"
        )
        assert (
            "matmul"
            in strict.grade(written("return layer(x, self.linear.weight, self.linear.bias)", hidden)).torch_calls
        )


def test_the_causes_are_data(grader, written):
    assert [each.tag for each in grader.grade(written("return self.own(x) * 2")).causes] == ["variant"]
    grade = grader.grade(written("return self.own(x.clamp(-50, 50))"))
    assert grade.wrong == ("out",) and grade.causes[-1].tag.startswith("values:"), grade


def test_a_case_that_has_rejected_one_candidate_comes_early_for_the_next(task, written):
    with accel.Grader(task, device="cpu", seed=0) as fresh:
        first, second = (fresh.grade(written("return self.own(x.clamp(-50, 50))")) for _ in range(2))
    assert first.cases > second.cases == 1


def test_parameters_must_have_the_references_names(grader, tmp_path):
    (path := tmp_path / "renamed.py").write_text(TASK.replace("self.linear", "self.layer"))
    assert "only the reference has linear.weight" in grader.grade(path).summary
    assert "not a file" in grader.grade("absent.py").summary


def test_an_input_that_is_folded_may_not_be_overwritten(task, written, monkeypatch):
    monkeypatch.setattr(batches, "WHOLE", 1100)
    monkeypatch.setattr(batches, "_ROWS_AT_ONCE", 100)
    with accel.Grader(task, device="cpu", seed=0, cases=3) as folded:
        assert folded.grade(written("return self.own(x)")).ok
        assert folded.grade(written("y = self.own(x); x.zero_(); return y")).summary == "it overwrote an input"


def test_an_operator_as_the_task():
    with accel.Grader("gelu", device="cpu", options={"approximate": ["none"]}, seed=0, cases=40, grad=True) as grader:
        assert grader.grade(F.gelu).speedup > 0
        grade = grader.grade(lambda x, approximate: F.gelu(x, approximate="tanh"))
        assert "matches" in grade.feedback and not grade, grade
        assert "gradient" in grader.grade(lambda x, approximate: F.gelu(x).detach()).summary


def test_a_step_that_does_nothing_fails():
    with accel.Grader("fused_adam", device="cpu", seed=0, cases=10) as grader:
        assert grader.grade(lambda *lists, **options: None).causes[0].tag == "unwritten"


def test_a_function_as_the_task_has_its_sizes_varied():
    def reference(x):
        return x.softmax(-1)

    with accel.Grader(reference, inputs=torch.randn(8, 64), device="cpu", seed=0, cases=60) as grader:
        assert not grader.grade(lambda x: F.pad(x, (0, -x.shape[1] % 32)).softmax(-1)[:, : x.shape[1]])


def test_graders_whose_tasks_have_one_name_can_take_turns():
    def scaling(factor):
        def reference(x):
            return x * factor

        return accel.Grader(reference, inputs=torch.randn(factor, 8), sizes="given", device="cpu", seed=0, cases=4)

    with scaling(2) as twice, scaling(3) as thrice:
        assert twice.grade(lambda x: x + x).ok and not thrice.grade(lambda x: x + x).ok
        assert not twice.grade(lambda x: x * 3).ok


@pytest.mark.parametrize(
    ("task", "keywords", "message"),
    [
        ("gelo", {}, "unknown operator"),
        ("absent.py", {}, "not a file"),
        (F.relu, {}, "needs example arguments"),
        ("gelu", {"cases": 0}, "whole number"),
        ("gelu", {"inputs": [torch.ones(2)]}, "inputs and sizes"),
    ],
)
def test_a_bad_task_is_refused(task, keywords, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        accel.Grader(task, device="cpu", **keywords)


def test_a_misnamed_candidate_is_not_passed_for_the_copy_of_the_task_beside_it(grader, tmp_path):
    (path := tmp_path / "both.py").write_text(TASK + "class Faster(Model):\n    forward = lambda self, x: x\n")
    grade = grader.grade(path)
    assert grade.symptom == "load" and "Faster beside Model" in grade.summary
    with pytest.raises(refimpl.InvalidInput, match="source code"):
        grader.grade(TASK)


def test_a_stale_copy_of_a_parameter_is_named(grader, written):
    body = "self.w = getattr(self, 'w', self.linear.weight.clone()); y = x @ self.w.T + self.linear.bias"
    grade = grader.grade(written(f"{body}; return nn.functional.leaky_relu(y, 0.1) * 1e-6"))
    assert grade.causes[0].tag == "kept" and "`w`" in grade.feedback, grade


def test_nan_is_not_blamed_on_a_copy(grader, written):
    grade = grader.grade(written("self.w = self.linear.weight.clone(); return (self.own(x) - 1).sqrt()"))
    assert "is nan" in grade.summary and "kept" not in [each.tag for each in grade.causes], grade


def test_what_a_candidate_has_started_ends_with_its_grade(grader, written, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    start = f"import subprocess; subprocess.Popen(['sleep', '60'], stdout=open({str(pipe)!r}, 'w'))"
    assert not grader.grade(written("return self.own(x) + 1", start))
    assert select.select([reader], [], [], 20)[0], "the pipe still has a writer"
    os.close(reader)


def test_warming_replaces_no_function():
    stopwatch = Stopwatch(device := torch.device("cpu"))
    empty = torch.empty
    warm(stopwatch, device)
    assert torch.empty is empty and not stopwatch.replaced()


def test_a_lowered_precision_is_not_blamed_on_a_copy():
    class Narrow(torch.nn.Module):
        def forward(self, x, w):
            self.packed = w.half().float()
            return (x.half().float() @ self.packed).relu()

    inputs = torch.randn(256, 64), torch.randn(64, 256)
    with accel.Grader(lambda x, w: (x @ w).relu(), inputs=inputs, sizes="given", device="cpu", seed=0) as grader:
        grade = grader.grade(Narrow())
    assert "the truth is 0 " in grade.summary and grade.causes[0].tag == "allow:tf32", grade


def test_unsteady_times_are_called_doubtful(grader, written):
    grade = grader.grade(written(f"time.sleep(0.1 * (self.calls % 14 > 1) * ({IS_TIMED})); return self.own(x)"))
    assert "the times of the calls differ widely" in grade.timing_doubts and "doubtful" in grade.feedback, grade
