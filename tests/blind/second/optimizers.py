"""Faults in fused optimizer steps."""

import torch

from .common import dense_strides, fault, normals, read


def skipped(found_inf):
    return found_inf is not None and float(found_inf) == 1


def descent(grad, loaded, maximize, grad_scale):
    """The gradient to step against, from what was loaded of it. The unscaled one is written back."""
    g = loaded.double()
    if grad_scale is not None:
        g = g / grad_scale.double()
        grad.copy_(g)
    return -g if maximize else g


@torch.no_grad()
def adam(decay, lists, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf):
    """One step, with the weight decay in the "gradient", or on the parameter "before" or "after" its update."""
    if skipped(found_inf):
        return
    params, grads, exp_avgs, exp_avg_sqs, maxima, steps = lists
    shrink = 1 - float(lr) * weight_decay
    for i, param in enumerate(params):
        p, g, step = param.double(), descent(grads[i], grads[i], maximize, grad_scale), steps[i].double()
        if decay == "gradient" and weight_decay:
            g = g + weight_decay * p
        first = beta1 * exp_avgs[i].double() + (1 - beta1) * g
        second = beta2 * exp_avg_sqs[i].double() + (1 - beta2) * g * g
        exp_avgs[i].copy_(first)
        exp_avg_sqs[i].copy_(second)
        if amsgrad:
            second = torch.maximum(maxima[i].double(), second)
            maxima[i].copy_(second)
        update = float(lr) / (1 - beta1**step) * first / ((second / (1 - beta2**step)).sqrt() + eps)
        p = (p * shrink if decay == "before" else p) - update
        param.copy_(p * shrink if decay == "after" else p)


def fused_adam(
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
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps)
    adam("gradient", lists, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf)


def adam_decays_like_adamw(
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
    """Adam's weight decay shrinks the parameter directly, so the moments never see it."""
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps)
    adam("before", lists, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf)


def fused_adamw(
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
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps)
    adam("before", lists, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf)


def adamw_decays_after_update(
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
    """The decay is applied after the update, and so shrinks the update too."""
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps)
    adam("after", lists, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, grad_scale, found_inf)


def adam_witness():
    p, g, first, root = normals(torch.float32, *[(1024,)] * 4)
    return ([p], [g], [first], [root * root], [], [torch.tensor(5.0)]), {"lr": 0.1, "weight_decay": 0.1}


@torch.no_grad()
def adagrad(load, lists, lr, lr_decay, weight_decay, eps, maximize, grad_scale, found_inf):
    if skipped(found_inf):
        return
    for param, grad, state, step in zip(*lists, strict=True):
        p, g = param.double(), descent(grad, load(grad), maximize, grad_scale)
        if weight_decay:
            g = g + weight_decay * p
        total = state.double() + g * g
        state.copy_(total)
        param.copy_(p - float(lr) / (1 + (step.double() - 1) * lr_decay) * g / (total.sqrt() + eps))


def fused_adagrad(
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
    lists = (params, grads, state_sums, state_steps)
    adagrad(lambda g: g, lists, lr, lr_decay, weight_decay, eps, maximize, grad_scale, found_inf)


def gradient_read_as_row_major(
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
    """The kernel gets the gradient's address alone, so a chunk of a wider tensor is read as if it were dense."""
    lists = (params, grads, state_sums, state_steps)
    adagrad(
        lambda g: read(g, dense_strides(g.shape)),
        lists,
        lr,
        lr_decay,
        weight_decay,
        eps,
        maximize,
        grad_scale,
        found_inf,
    )


def chunk_witness():
    p, wide, root = normals(torch.float32, (16, 32), (16, 64), (16, 32))
    return ([p], [wide[:, :32]], [root * root], [torch.tensor(3.0)]), {}


FAULTS = [
    fault(
        adam_decays_like_adamw,
        fused_adam,
        "fused_adam",
        "float32",
        "https://github.com/flagos-ai/FlagGems/issues/4988",
        ["weight decay"],
        adam_witness,
    ),
    fault(
        adamw_decays_after_update,
        fused_adamw,
        "fused_adamw",
        "float32",
        "https://github.com/bitsandbytes-foundation/bitsandbytes/pull/2040",
        ["weight decay", "lr² · weight_decay that shows beside the parameter's rounding"],
        adam_witness,
    ),
    fault(
        gradient_read_as_row_major,
        fused_adagrad,
        "fused_adagrad",
        "float32",
        "https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1185",
        ["a gradient that is not contiguous, in Adagrad as in the report's Adam (assumed)"],
        chunk_witness,
    ),
]
