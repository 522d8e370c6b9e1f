"""A patch that has run for long without gradients stops looking at every torch call."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import has_torch_function_unary

import accel
from accel.models.rebinding import BEFORE_LEAVING

GELU, X = F.gelu, torch.ones(2, 3)


def is_looking():
    return has_torch_function_unary(X)


def decode(activation=lambda x: F.gelu(x)):
    """Five supported calls in each step. It returns their number."""
    steps = BEFORE_LEAVING // 4
    for _ in range(steps):
        y = F.leaky_relu(activation(X + 1).softmax(-1), 0.1, True)
        F.softmax(torch.addmm(y, y, torch.ones(3, 3)), -1)
    return 5 * steps


def assert_restored():
    assert F.gelu is GELU and "softmax" not in vars(torch.Tensor) and not is_looking()


@torch.no_grad()
def test_every_call_is_still_counted_and_routed():
    with accel.patch() as routing:
        count = decode()
        assert not is_looking()
        F.softmax(X, -1, dtype=torch.float64)
        with pytest.raises(RuntimeError):
            torch.addmm(X, X, X)
    assert (routing.calls, routing.routed) == (count + 2, count + 1)
    assert_restored()


@torch.no_grad()
def test_a_function_that_was_saved_beforehand_keeps_it_looking():
    with accel.patch() as routing:
        count = decode(GELU)
        assert is_looking() and F.gelu is GELU
    assert routing.routed == count
    assert_restored()


def test_gradients_and_audits_bring_it_back():
    with accel.patch() as routing:
        with torch.no_grad():
            count = decode()
        F.gelu(X)
        assert is_looking()
        GELU(X)
        with torch.no_grad():
            count += decode()
            with accel.audit() as report:
                F.gelu(X)
    assert routing.routed == count + 3 and report.calls == 1
    assert_restored()


@torch.no_grad()
def test_other_threads_and_subclasses_see_no_change():
    class Special(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            return table.get(function) or super().__torch_function__(function, kinds, args, kwargs)

    table = dict.fromkeys([torch.Tensor.softmax, F.softmax, torch.softmax], "mine")
    with accel.patch() as routing:
        count, x = decode(), X.as_subclass(Special)
        (thread := threading.Thread(target=lambda: F.gelu(X))).start()
        thread.join()
        assert routing.calls == count
        assert [x.softmax(0), F.softmax(x, 0), torch.softmax(x, 0)] == ["mine"] * 3
    assert_restored()


@torch.no_grad()
def test_an_error_leaves_nothing_behind():
    with pytest.raises(ZeroDivisionError), accel.patch():
        decode() / 0
    assert_restored()
