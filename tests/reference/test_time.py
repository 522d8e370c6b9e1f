"""What a run against a torch reference spends its time on."""

import time
from unittest import mock

import pytest
import torch
from support import python

import accel
from accel.validation.budget import Meter


def test_a_slow_preparation_shortens_a_run_at_given_sizes(monkeypatch):
    def slow_inputs():
        time.sleep(1)
        return torch.rand(4, 8)

    def kernel(x):
        time.sleep(0.1)
        return x.tanh()

    monkeypatch.setattr("accel.validation.budget._SAMPLING_AT_GIVEN_SIZES", 2.0)
    monkeypatch.setattr("accel.validation.budget._USUAL_PREPARATION", 0.0)
    report = accel.validate(kernel, reference=torch.tanh, inputs=slow_inputs, sizes="given", isolate=False, seed=0)
    assert report.ok and any("sampled truths took 1 s" in why for why in report.cells[0].untested)


@pytest.mark.parametrize(("waited", "cases"), [(0.0, 3), (1.5, 5), (3.0, 11)])
def test_a_slow_first_call_lengthens_a_run_only_by_what_was_waited_for(waited, cases):
    """Each case takes 4 s, of which its first call takes 3."""
    with mock.patch("accel.validation.budget.time") as clock:
        clock.monotonic.return_value = 0.0
        meter = Meter(None, sampling=10.5)
        while not meter.why_to_stop():
            clock.monotonic.return_value += 4.0
            meter.note((), 1, [3.0, 0.0], waited)
    assert meter.cases == cases


COMPILED_LATER = """
import functools, sys, torch, accel

def plain(x):
    return x.tanh() * 2

x, graphs = torch.rand(4, 8), []
assert accel.validate(plain, reference=plain, inputs=x, sizes="given", isolate=False, seed=0, budget=3).ok
assert "torch._dynamo" not in sys.modules

@functools.cache
def compiled():
    return torch.compile(plain, backend=lambda graph, _: graphs.append(graph) or graph)

def reference(x):
    return compiled()(x)

for kernel, is_right in ((plain, True), (lambda x: x.tanh() * 2.01, False)):
    report = accel.validate(kernel, reference=reference, inputs=x, sizes="given", isolate=False, seed=0, budget=3)
    assert report.ok == is_right, report
assert not any("aten" in each.code for each in graphs), [each.code for each in graphs]
"""


def test_the_compiler_is_not_imported_for_a_plain_reference_and_never_traces_the_recording():
    done = python("-c", COMPILED_LATER)
    assert done.returncode == 0, done.stderr
