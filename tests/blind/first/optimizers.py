"""Faults in fused optimizers."""

import torch

from .common import PYTORCH, normal


def _skipped(found_inf):
    return found_inf is not None and float(found_inf) == 1


def _gradient(grad, grad_scale, maximize):
    """The gradient to descend, in float64. Under a scale, the unscaled gradient is written back."""
    wide = grad.to(torch.float64, copy=True)
    if grad_scale is not None:
        wide /= grad_scale.double()
        grad.copy_(wide)
    return -wide if maximize else wide


@torch.no_grad()
def _adam_step(lists, steps, options, decoupled, chosen=None):
    params, grads, exp_avgs, exp_avg_sqs, maxima = lists
    lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf = options
    if _skipped(found_inf):
        return
    for i in range(len(params)) if chosen is None else chosen:
        p, g, t = params[i].double(), _gradient(grads[i], grad_scale, maximize), steps[i].double()
        if weight_decay and decoupled:
            p = p * (1 - float(lr) * weight_decay)
        elif weight_decay:
            g = g + weight_decay * p
        m = beta1 * exp_avgs[i].double() + (1 - beta1) * g
        v = beta2 * exp_avg_sqs[i].double() + (1 - beta2) * g * g
        exp_avgs[i].copy_(m)
        exp_avg_sqs[i].copy_(v)
        if amsgrad:
            v = torch.maximum(maxima[i].double(), v)
            maxima[i].copy_(v)
        params[i].copy_(p - float(lr) / (1 - beta1**t) * m / ((v / (1 - beta2**t)).sqrt() + eps))


def adam(
    params,
    grads,
    exp_avgs,
    exp_avg_sqs,
    max_exp_avg_sqs,
    state_steps,
    *,
    lr=0.001,
    beta1=0.9,
    beta2=0.999,
    weight_decay=0.0,
    eps=1e-8,
    amsgrad=False,
    maximize=False,
    grad_scale=None,
    found_inf=None,
):
    lists = params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    options = lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf
    _adam_step(lists, state_steps, options, decoupled=False)


def adamw(
    params,
    grads,
    exp_avgs,
    exp_avg_sqs,
    max_exp_avg_sqs,
    state_steps,
    *,
    lr=0.001,
    beta1=0.9,
    beta2=0.999,
    weight_decay=0.01,
    eps=1e-8,
    amsgrad=False,
    maximize=False,
    grad_scale=None,
    found_inf=None,
):
    lists = params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    options = lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf
    _adam_step(lists, state_steps, options, decoupled=True)


def found_inf_needs_grad_scale(
    params,
    grads,
    exp_avgs,
    exp_avg_sqs,
    max_exp_avg_sqs,
    state_steps,
    *,
    lr=0.001,
    beta1=0.9,
    beta2=0.999,
    weight_decay=0.0,
    eps=1e-8,
    amsgrad=False,
    maximize=False,
    grad_scale=None,
    found_inf=None,
):
    """found_inf reaches the kernel only together with grad_scale, so without one a bad step is not skipped."""
    found_inf = None if grad_scale is None else found_inf
    lists = params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    options = lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf
    _adam_step(lists, state_steps, options, decoupled=False)


def last_step_count_for_all(
    params,
    grads,
    exp_avgs,
    exp_avg_sqs,
    max_exp_avg_sqs,
    state_steps,
    *,
    lr=0.001,
    beta1=0.9,
    beta2=0.999,
    weight_decay=0.01,
    eps=1e-8,
    amsgrad=False,
    maximize=False,
    grad_scale=None,
    found_inf=None,
):
    """One launch takes one step count, the last parameter's, for every bias correction."""
    lists = params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    options = lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf
    _adam_step(lists, list(state_steps[-1:]) * len(params), options, decoupled=True)


def empty_tensor_in_last_slot(
    params,
    grads,
    exp_avgs,
    exp_avg_sqs,
    max_exp_avg_sqs,
    state_steps,
    *,
    lr=0.001,
    beta1=0.9,
    beta2=0.999,
    weight_decay=0.01,
    eps=1e-8,
    amsgrad=False,
    maximize=False,
    grad_scale=None,
    found_inf=None,
):
    """A full table of 36 tensors is launched from the loop over chunks, which an empty tensor never enters.

    The tensors after it fall off the table's end, and are not updated.
    """
    chosen, slot = [], 0
    for i, param in enumerate(params):
        if slot < 36:
            chosen.append(i)
        slot += 1
        if slot == 36 and param.numel():
            slot = 0
    lists = params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    options = lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf
    _adam_step(lists, state_steps, options, decoupled=True, chosen=chosen)


def _adam_lists(shapes, steps):
    params, grads, means, roots = (list(normal(*shapes, seed=seed)) for seed in range(4))
    return params, grads, means, [x * x for x in roots], [], [torch.tensor(float(t)) for t in steps]


def found_inf_witness():
    return _adam_lists([(4, 8)], [3]), {"lr": 0.1, "found_inf": torch.tensor(1.0)}


def last_step_witness():
    return _adam_lists([(4, 8), (8,)], [9, 2]), {"lr": 0.1}


def last_slot_witness():
    return _adam_lists([(8,)] * 35 + [(0,)] + [(8,)] * 3, [3] * 39), {"lr": 0.1}


def adagrad(
    params,
    grads,
    state_sums,
    state_steps,
    *,
    lr=0.01,
    lr_decay=0.0,
    weight_decay=0.0,
    eps=1e-10,
    maximize=False,
    grad_scale=None,
    found_inf=None,
):
    if _skipped(found_inf):
        return
    for param, grad, state, step in zip(params, grads, state_sums, state_steps, strict=True):
        p, g = param.detach().double(), _gradient(grad, grad_scale, maximize)
        if weight_decay:
            g = g + weight_decay * p
        total = state.double() + g * g
        state.copy_(total)
        param.detach().copy_(p - float(lr) / (1 + (step.double() - 1) * lr_decay) * g / (total.sqrt() + eps))


def update_lands_in_contiguous_copy(
    params,
    grads,
    state_sums,
    state_steps,
    *,
    lr=0.01,
    lr_decay=0.0,
    weight_decay=0.0,
    eps=1e-10,
    maximize=False,
    grad_scale=None,
    found_inf=None,
):
    """The last in-place step works on a contiguous copy of the parameter, which is never copied back."""
    options = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
    copies = [param.contiguous() for param in params]
    adagrad(copies, grads, state_sums, state_steps, **options, grad_scale=grad_scale, found_inf=found_inf)


def contiguous_copy_witness():
    param, grad, root = (x.T for x in normal(*[(2, 3)] * 3))
    return ([param], [grad], [root * root], [torch.tensor(1.0)]), {"lr": 0.1}


PLAIN_ADAM = {"options": {"amsgrad": [False], "maximize": [False]}}

FAULTS = [
    {
        "faulty": found_inf_needs_grad_scale,
        "repaired": adam,
        "op": "fused_adam",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/95847",
        "conditions": ["found_inf is 1", "no grad_scale"],
        "witness": found_inf_witness,
    },
    {
        "faulty": last_step_count_for_all,
        "repaired": adamw,
        "op": "fused_adamw",
        "dtype": "float32",
        "limits": PLAIN_ADAM,
        "report": "https://github.com/deepspeedai/DeepSpeed/pull/8471",
        "conditions": ["several parameters", "their step counts differ"],
        "witness": last_step_witness,
    },
    {
        "faulty": empty_tensor_in_last_slot,
        "repaired": adamw,
        "op": "fused_adamw",
        "dtype": "float32",
        "limits": PLAIN_ADAM,
        "report": "https://github.com/NVIDIA/TransformerEngine/issues/3202",
        "conditions": [
            "more than 36 parameters",
            "an empty one in a table's last slot",
            "a later one has elements, and is left as it was (assumed)",
        ],
        "witness": last_slot_witness,
    },
    {
        "faulty": update_lands_in_contiguous_copy,
        "repaired": adagrad,
        "op": "fused_adagrad",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/118115",
        "conditions": ["a parameter that is not contiguous, whose update is lost (assumed)"],
        "witness": contiguous_copy_witness,
    },
]
