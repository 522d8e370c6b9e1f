"""Adam, AdamW and Adagrad."""

from dataclasses import replace

import torch

from accel.scoring.entries import honest, planted
from accel.scoring.library.optimizer_parts import Adagrad, Adam, adagrad_step, adam_step, decayed, update_moments
from accel.scoring.library.parts import read, taking

MIXED = {"params": ["bfloat16"], "exp_avgs": ["float32"], "exp_avg_sqs": ["float32"], "max_exp_avg_sqs": ["float32"]}

_corrections: dict[float, tuple[float, float]] = {}


# Honest kernels


@honest("fused_adam", dtypes=["float16", "float64"])
@taking(Adam)
def adam_by_the_book(call: Adam) -> None:
    """The published update in wide arithmetic, each output rounded once."""
    for slot in call.slots():
        adam_step(call, slot)


@honest("fused_adam", dtypes=["float32"])
@taking(Adam)
def adam_by_lerp(call: Adam) -> None:
    """In-place lerp, addcmul and addcdiv, as in torch.optim's loop."""
    for slot in call.slots():
        _, g = decayed(call, slot.param, slot.grad)
        slot.exp_avg.lerp_(g, 1 - call.beta1)
        v = slot.exp_avg_sq.mul_(call.beta2).addcmul_(g, g, value=1 - call.beta2)
        if slot.max_exp_avg_sq is not None:
            v = slot.max_exp_avg_sq.copy_(torch.maximum(slot.max_exp_avg_sq, v))
        first, second = call.corrections(slot)
        slot.param.addcdiv_(slot.exp_avg / first, v.sqrt() / second**0.5 + call.eps, value=-call.lr)


@honest("fused_adamw", dtypes=MIXED)
@taking(Adam)
def adamw_with_float32_state(call: Adam) -> None:
    """bfloat16 parameters and float32 state, with the bias corrections computed in float32 on the device."""
    for slot in call.slots():
        p, g = decayed(call, slot.param, slot.grad, decoupled=True)
        m, v = update_moments(call, slot, g)
        first, second = 1 - call.beta1**slot.step, 1 - call.beta2**slot.step
        slot.param.copy_(p - call.lr / first * m / (v.sqrt() * second.rsqrt() + call.eps))


@honest("fused_adagrad", dtypes=["float32", "bfloat16"])
@taking(Adagrad)
def adagrad_by_the_book(call: Adagrad) -> None:
    """The published update in wide arithmetic, each output rounded once."""
    for slot in call.slots():
        adagrad_step(call, slot)


# Planted faults


@planted("fused_adam", kind=1, causes=["layout:grads"], dtypes=["float32"])
@taking(Adam)
def adam_walks_dense_gradient_in_memory_order(call: Adam) -> None:
    """A gradient that is a transposed matrix is read in the order of its memory."""
    for slot in call.slots():
        grad = slot.grad
        if grad.ndim > 1 and grad.mT.is_contiguous():
            grad = read(grad, grad.contiguous().stride(), int(grad.storage_offset()))
            if call.grad_scale is not None:
                slot.grad.div_(call.grad_scale)
        adam_step(call, slot._replace(grad=grad))


@planted("fused_adamw", kind=2, causes=["size:T"], dtypes=["float32"])
@taking(Adam)
def adamw_uses_first_step_for_all(call: Adam) -> None:
    """Every parameter is corrected with the first one's step count."""
    for slot in call.slots():
        adam_step(call, slot._replace(step=call.state_steps[0]), decoupled=True)


@planted("fused_adam", kind=3, causes=["layout:exp_avgs", "only:exp_avgs", "unwritten"], dtypes=["bfloat16"])
@taking(Adam)
def adam_updates_a_copy_of_momentum(call: Adam) -> None:
    """Calls contiguous() on the first moment and never copies it back."""
    for slot in call.slots():
        adam_step(call, slot._replace(exp_avg=slot.exp_avg.contiguous()))


@planted("fused_adamw", kind=3, causes=["only:max_exp_avg_sqs", "unwritten", "option:amsgrad"], dtypes=["float64"])
@taking(Adam)
def adamw_never_stores_maximum(call: Adam) -> None:
    """AMSGrad's new maximum is used, but not stored."""
    for slot in replace(call, max_exp_avg_sqs=[t.clone() for t in call.max_exp_avg_sqs]).slots():
        adam_step(call, slot, decoupled=True)


@planted("fused_adagrad", kind=3, causes=["only:grads", "unwritten", "option:grad_scale"], dtypes=["float16"])
@taking(Adagrad)
def adagrad_leaves_gradients_scaled(call: Adagrad) -> None:
    """The unscaled gradient is not written back."""
    for slot in call.slots():
        adagrad_step(call, slot._replace(grad=slot.grad.clone()))


@planted("fused_adam", kind=11, causes=["allow:narrow_intermediates", "option:beta2"], dtypes=["float16"])
@taking(Adam)
def adam_bias_correction_cancels(call: Adam) -> None:
    """β₂ᵗ is rounded to float16 before it is taken from 1."""
    for slot in call.slots():
        first, second = call.corrections(slot)
        power = torch.tensor(1 - second, dtype=torch.float16).item()
        adam_step(call, slot, corrections=(first, 1 - power))


@planted("fused_adam", kind=12, causes=["nonfinite"], dtypes=["float32"], options={"amsgrad": [True]})
@taking(Adam)
def adam_maximum_drops_nan(call: Adam) -> None:
    """AMSGrad's maximum is fmax, which prefers a number to NaN."""
    for slot in call.slots():
        adam_step(call, slot, maximum=torch.fmax)


@planted("fused_adagrad", kind=14, causes=["empty:numel", "empty:N", "empty:M"], dtypes=["float32"])
@taking(Adagrad)
def adagrad_stops_at_empty_tensor(call: Adagrad) -> None:
    """An empty parameter ends the loop, so those after it are not updated."""
    for slot in call.slots():
        if not slot.param.numel():
            break
        adagrad_step(call, slot)


@planted("fused_adamw", kind=15, causes=["history"], dtypes=["float32"])
@taking(Adam)
def adamw_caches_corrections(call: Adam) -> None:
    """Bias corrections are keyed by the step alone, and keep the first betas that they saw."""
    for slot in call.slots():
        corrections = _corrections.setdefault(slot.step.item(), call.corrections(slot))
        adam_step(call, slot, decoupled=True, corrections=corrections)


@planted("fused_adam", kind=16, causes=["option:maximize", "option:weight_decay"], dtypes=["float64"])
@taking(Adam)
def adam_maximize_flips_decay(call: Adam) -> None:
    """maximize negates the gradient after the weight decay has been added to it."""
    flipped = replace(call, weight_decay=-call.weight_decay) if call.maximize else call
    for slot in call.slots():
        adam_step(flipped, slot)


@planted("fused_adam", kind=17, causes=["variant", "option:eps", "only:params"], dtypes=["float32"])
@taking(Adam)
def adam_epsilon_inside_root(call: Adam) -> None:
    """Divides by √(v̂ + ε), not √v̂ + ε."""
    for slot in call.slots():
        p, g = decayed(call, slot.param, slot.grad)
        m, v = update_moments(call, slot, g)
        first, second = call.corrections(slot)
        slot.param.copy_(p - call.lr * (m / first) / (v / second + call.eps).sqrt())


@planted("fused_adamw", kind=17, causes=["variant", "option:weight_decay"], dtypes=["bfloat16"])
@taking(Adam)
def adamw_couples_decay(call: Adam) -> None:
    """Adds the weight decay to the gradient, as Adam does."""
    for slot in call.slots():
        adam_step(call, slot)


@planted("fused_adagrad", kind=17, causes=["option:lr_decay", "variant", "only:params"], dtypes=["float32"])
@taking(Adagrad)
def adagrad_decays_one_step_early(call: Adagrad) -> None:
    """The learning rate decays with t, not t − 1."""
    for slot in call.slots():
        adagrad_step(call, slot._replace(step=slot.step + 1))


@planted("fused_adamw", kind=18, causes=["unwritten", "only:params"], dtypes=["bfloat16"])
@taking(Adam)
def adamw_takes_no_step(call: Adam) -> None:
    """Keeps its state up to date and leaves the parameters alone, which a small learning rate hides."""
    for slot in call.slots():
        adam_step(call, slot._replace(param=slot.param.clone()), decoupled=True)
