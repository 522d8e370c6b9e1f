"""Adam, AdamW and Adagrad against mpmath, torch and their own laws."""

import mpmath
import numpy as np
import pytest
import torch
from ops.proofs import (
    OPTIMIZERS,
    assert_close,
    assert_relative,
    leaves,
    normal,
    precisely,
)

import refimpl
from refimpl import fused_adagrad, fused_adam, fused_adamw

P, G, M, *ROOTS = normal(*[(8,)] * 5)
V, TOP = np.square(ROOTS)
sqrt = np.frompyfunc(mpmath.sqrt, 1, 1)
each_optimizer = pytest.mark.parametrize("op", OPTIMIZERS)


def step(op, p=P, g=G, t=3, **options):
    state = [[V]] if op == "fused_adagrad" else [[M], [V], [TOP] if options.get("amsgrad") else []]
    return getattr(refimpl, op)([p], [g], *state, [t], **options)


@pytest.mark.parametrize("op", ["fused_adam", "fused_adamw"])
@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize(
    ("size", "t", "settings"),
    [
        (1.0, 3, (0.1, 0.8, 0.9, 0.5, 0.01)),
        (1e-9, 1000, (1e-3, 0.9, 0.999, 0.01, 1e-8)),
        (1e100, 1, (0.5, 0.0, 0.0, 0.0, 0.0)),
        (1.0, 2, (0.1, 1 - 1e-9, 1 - 1e-12, 0.1, 1e-8)),  # 1 − βᵗ cancels
    ],
)
def test_adam_matches_mpmath(op, flags, size, t, settings):
    def formula(p, grad, m, v, top, settings):
        lr, beta1, beta2, decay, eps = settings
        g = grad / (-3 if flags else 3)
        p, g = (p * (1 - lr * decay), g) if op == "fused_adamw" else (p, g + p * decay)
        m, v = m * beta1 + g * (1 - beta1), v * beta2 + g**2 * (1 - beta2)
        top = np.maximum(top, v) if flags else v
        return [p - m / (1 - beta1**t) * lr / (sqrt(top / (1 - beta2**t)) + eps), grad / 3, m, v] + [top] * flags

    p, g, m, v, top = P * (np.arange(8) % 2), G * size, M * size, V * size**2, TOP * size**2
    options = dict(zip(["lr", "beta1", "beta2", "weight_decay", "eps"], settings), amsgrad=flags, maximize=flags)
    result = getattr(refimpl, op)([p], [g], [m], [v], [top] * flags, [t], grad_scale=3.0, **options)
    assert_relative(result, precisely(formula, p, g, m, v, top, settings))


@pytest.mark.parametrize("size", [1e-10, 1.0, 1e100])
def test_adagrad_matches_mpmath(size):
    def formula(p, grad, total):
        g = p / 2 - grad
        return p - g / 8 / (1 + 4 * 0.25) / (sqrt(total + g**2) + 1e-10), grad, total + g**2

    p, g, total = P * (np.arange(8) % 2), G * size, V * size**2
    result = fused_adagrad([p], [g], [total], [5], lr=0.125, lr_decay=0.25, weight_decay=0.5, maximize=True)
    assert_relative(result, precisely(formula, p, g, total))


@pytest.mark.parametrize(("op", "name"), list(zip(OPTIMIZERS, ["Adagrad", "Adam", "AdamW"])))
def test_five_steps_at_the_defaults_follow_torch_optim(op, name):
    parameter = torch.tensor(P)
    optimizer = getattr(torch.optim, name)([parameter])
    params, state = [P], [[0 * P]] if name == "Adagrad" else [[0 * P], [0 * P], []]
    for t, g in enumerate(normal(*[(8,)] * 5, seed=1), 1):
        parameter.grad = torch.tensor(g)
        optimizer.step()
        params, _, *state = getattr(refimpl, op)(params, [g], *state, [t])
    assert_close(params, parameter, 1e-14)


def test_adamw_is_adam_on_decayed_parameters():
    assert_close(step("fused_adamw", weight_decay=0.0), step("fused_adam"), 0)
    assert_close(step("fused_adamw", lr=0.1, weight_decay=0.5), step("fused_adam", p=0.95 * P, lr=0.1))


@pytest.mark.parametrize("op", ["fused_adam", "fused_adagrad"])
def test_coupled_decay_is_a_term_of_the_gradient(op):
    assert_close(step(op, weight_decay=0.5)._replace(grads=[]), step(op, g=G + 0.5 * P)._replace(grads=[]))


@each_optimizer
def test_gradients_come_back_unscaled_but_not_negated_or_decayed(op):
    result = step(op, g=1024 * G, grad_scale=1024.0, maximize=True, weight_decay=0.5)
    assert_close(result, step(op, g=-G, weight_decay=0.5)._replace(grads=[G]))


def test_the_first_step_moves_by_the_learning_rate():
    zeros, expected = [0 * P], P - 0.1 * np.sign(G)
    assert_close(fused_adam([P], [G], zeros, zeros, [], [1], lr=0.1, eps=0.0).params, expected)
    assert_close(fused_adagrad([P], [G], zeros, [1], lr=0.1, eps=0.0).params, expected)


@each_optimizer
def test_only_a_found_inf_of_exactly_one_skips_the_step(op):
    overflowed = np.where(G > 0, np.inf, G)
    state = [V] if op == "fused_adagrad" else [M, V]
    assert_close(step(op, g=overflowed, grad_scale=4.0, found_inf=1.0), [P, overflowed, *state], 0)
    for found in (0.0, 0.5, 2.0):
        assert_close(step(op, found_inf=found), step(op), 0)


def test_step_zero_is_not_incremented():
    assert np.isnan(step("fused_adam", t=0).params[0]).all()


def test_amsgrad_keeps_nan():
    assert np.isnan(step("fused_adam", g=G * np.nan, amsgrad=True).max_exp_avg_sqs[0]).all()


def test_each_tensor_has_its_own_step_and_may_be_empty_or_scalar():
    params, grads, steps = [P[:0], P, np.array(2.0), P[:0]], [G[:0], G, np.array(-1.0), G[:0]], [1, 2, 7, 1]
    squares = [np.square(g) for g in grads]
    together = fused_adamw(params, grads, grads, squares, [], steps)
    for i, (p, g, v, t) in enumerate(zip(params, grads, squares, steps)):
        assert_close([members[i] for members in together[:4]], leaves(fused_adamw([p], [g], [g], [v], [], [t])), 0)


def test_a_transposed_gradient_is_read_by_its_strides():
    zeros, gradient = [np.zeros((2, 2))], np.asfortranarray([[1.0, 1.0], [-1.0, -1.0]])
    result = fused_adam(zeros, [gradient], zeros, zeros, [], [1], lr=0.1)
    assert_close(result.params, np.array([[-0.1, -0.1], [0.1, 0.1]]), 1e-8)


@pytest.mark.parametrize("changes", [{"lr": float("nan")}, {"beta1": 1.5}, {"eps": -1.0}, {"g": G[:3]}], ids="-".join)
def test_invalid_calls_are_refused(changes):
    with pytest.raises(refimpl.InvalidInput):
        step("fused_adam", **changes)
