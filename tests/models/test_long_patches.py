"""A patch stops looking at every torch call once it has run for long without gradients, or its block repeats."""

import contextlib
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode, has_torch_function_unary
from torch.utils.checkpoint import checkpoint

import accel
from accel.models import intercepting
from accel.models.rebinding import BEFORE_LEAVING, BEFORE_REBINDING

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


class Model(torch.nn.Module):
    """Long enough for its block to be remembered. It notes whether the mode saw its last layer."""

    def __init__(self, last=lambda x: F.gelu(x)):
        super().__init__()
        self.weight, self.last = torch.nn.Parameter(torch.ones(3)), last

    def forward(self, x):
        for _ in range(BEFORE_REBINDING // 4):
            x = F.softmax(F.gelu(x * self.weight + 1), -1)
        x, self.was_seen = self.last(x), is_looking()
        return x.sum()


CALLS = BEFORE_REBINDING // 2 + 1


def step(model, after=lambda loss: None, inside=contextlib.nullcontext, **options):
    with accel.patch(**options) as routing, inside():
        after(loss := model(X))
    assert_restored()
    return model.was_seen, routing.routed, loss


def test_a_training_step_is_not_looked_at_from_its_third_run():
    model = Model()
    runs = [step(model) for _ in range(4)]
    assert [each[:2] for each in runs] == [(True, CALLS)] * 2 + [(False, CALLS)] * 2
    first, last = (torch.autograd.grad(runs[i][2], model.weight)[0] for i in (0, -1))
    assert torch.equal(first, last)


def test_the_model_need_not_make_the_first_call():
    model = Model()
    assert [step(model, inside=torch.no_grad)[:2] for _ in range(3)] == [(True, CALLS), (True, CALLS), (False, CALLS)]


def test_what_is_known_of_one_model_or_line_does_not_serve_another():
    model = Model()
    assert [step(model)[0] for _ in range(3)] == [True, True, False]
    assert step(Model(GELU))[:2] == (True, CALLS)
    with accel.patch() as routing:
        GELU(model(X))
    assert routing.routed == CALLS + 1


@pytest.mark.parametrize(
    ("last", "options"),
    [
        (GELU, {}),
        (lambda x: F.gelu(x), {"backend": "torch"}),
        (lambda x: F.gelu(x), {"after": lambda loss: loss.backward()}),
        (lambda x: checkpoint(lambda y: F.gelu(y), x, use_reentrant=False), {}),
    ],
)
def test_a_step_that_needs_the_mode_keeps_it(last, options):
    model = Model(last)
    assert [step(model, **options)[:2] for _ in range(5)] == [(True, CALLS)] * 5


def test_a_step_that_raised_has_not_been_seen_whole():
    model = Model()
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            step(model, lambda loss: 1 / 0)
    assert step(model)[0]


def test_a_later_checkpoint_or_audit_brings_the_mode_back():
    model, reports = Model(), []

    @contextlib.contextmanager
    def audited():
        with accel.audit() as report:
            yield reports.append(report)

    assert [step(model)[0] for _ in range(3)] == [True, True, False]
    assert step(model, inside=audited)[:2] == (True, CALLS) and reports[0].calls == CALLS
    model.last = lambda x: checkpoint(lambda y: F.gelu(y), x, use_reentrant=False)
    ours, new = (step(each, lambda loss: loss.backward())[:2] for each in (model, Model(model.last)))
    assert ours == new and ours[0]


@torch.no_grad()
def test_a_mode_that_is_entered_later_sees_each_call_first():
    class Negating(TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            return function(-args[0]) if function == GELU else function(*args, **kwargs or {})

    with accel.patch() as routing:
        count = decode()
        with Negating():
            result = F.gelu(X)
    assert (result < 0).all() and routing.routed == count + 1
    assert_restored()


def test_a_mode_that_outlasts_the_block_stays():
    model = Model()
    for i in range(3):
        with accel.patch():
            model(X)
            if i == 2:
                torch.set_default_device("meta")
    try:
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    assert_restored()


def test_a_compiled_part_is_not_compiled_again_at_every_step():
    graphs = []
    model = Model(torch.compile(lambda x: F.gelu(x), backend=lambda graph, _: graphs.append(graph) or graph))
    losses = [step(model)[2] for _ in range(8)]
    assert len(graphs) <= 3 and all(torch.equal(each, losses[0]) for each in losses)


def test_a_remembered_model_can_be_freed():
    model = Model()
    for _ in range(3):
        step(model)
    gone = weakref.ref(model)
    del model
    assert gone() is None


@torch.no_grad()
def test_torchs_encoder_layer_is_not_let_onto_its_fused_path():
    """It takes that path when no mode is on, and then makes no supported call."""
    layer, steps = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), BEFORE_LEAVING // 10
    intercepting._unannounced.cache_clear()  # or its copy of torch's attention would hold functions saved beforehand
    with accel.patch() as routing:
        for _ in range(BEFORE_REBINDING):
            X + 1
        for _ in range(steps):
            F.gelu(layer(torch.ones(1, 2, 8)))
    assert routing.routed == 2 * steps


def test_a_block_may_be_opened_inside_a_whole_graph():
    @torch.compile(backend="eager", fullgraph=True)
    def activation(x):
        with accel.patch():
            return F.gelu(x)

    assert torch.equal(activation(X), F.gelu(X))
    assert_restored()
