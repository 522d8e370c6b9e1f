"""Attention's forward and backward, as operators on (B, H, length, E) operands and a 4-D mask, of any strides."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.backends.custom_operators import differentiable, formula_gradients, needs_autograd, operator, recorder
from accel.backends.triton.flash import composite, plans, portable
from accel.backends.triton.flash.operands import (
    Form,
    Pattern,
    Sequences,
    draw_words,
    is_additive,
    readable,
    readable_mask,
    result_like,
    sums_for,
)
from accel.core import private_torch
from accel.core.traced import are_plain, is_traced

DENSE = Sequences()


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: Pattern,
    sequences: Sequences = DENSE, sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, through autograd, and the rows' sums. Packed sequences have no dropout."""
    words = draw_words(q, k.shape[2]) if pattern.dropout else None
    return _forward(q, k, v, mask, sinks, words, *sequences, pattern[:4], pattern[4:])  # type: ignore[no-any-return]


def plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: Pattern, sequences: Sequences = DENSE
) -> plans.Forward | None:
    """How to launch `attend`'s forward on operands of these forms. None if they are not plain, or have to be copied."""
    if not are_plain(q, k, v):
        return None
    return plans.forward(q, k, v, mask, None, *sequences, pattern[:4], pattern[4:])


def attend_directly(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Callable[..., Tensor] | None:
    """The output of `attend` with no mask or sinks, for operands of these forms, in less of the host's time."""
    if (found := plan(q, k, v, None, pattern)) is None:
        return None
    (launch, out_form, sums_form), device, settings = found, q.device, (pattern[:4], pattern[4:])

    def run(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        words = draw_words(q, pattern.keys) if pattern.dropout else None
        launch(q, k, v, out := out_form.new(device), sums := sums_form.new(device), None, None, words, *DENSE)
        return out, sums, words

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if is_traced(q):
            return attend(q, k, v, None, pattern)[0]
        return _recorded(q, k, v, (run, settings)) if needs_autograd(q, k, v) else run(q, k, v)[0]

    return call


def _run_and_save(ctx: Any, q: Tensor, k: Tensor, v: Tensor, planned: tuple[Any, Any]) -> Any:
    run, ctx.settings = planned
    out, sums, words = run(q, k, v)
    ctx.save_for_backward(out, sums, q, k, v, None, None, words, *DENSE[:3])
    return out


_recorded = recorder(
    "attention",
    _run_and_save,
    lambda ctx, g: _gradients(ctx, g, None)[:4],
    lambda ctx, g: _composite_gradients(ctx, g, None)[:4],
)


def log_sums(sums: Tensor) -> Tensor:
    """(B, H, L) natural logarithms."""
    last = sums[-1] * math.log(2)
    return last if len(sums) == 1 else last + sums[0]


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return result_like(q, v.shape[3]).new(q.device), sums_for(q, 1 + is_additive(mask)).new(q.device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:9])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[10:]


def _gradients(ctx: Any, g: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needs = (*ctx.needs_input_grad, False)[:5]
    found = iter(() if g is None else _backward(g, *ctx.saved_tensors, *ctx.settings, needs))
    return *(next(found, None) if each else None for each in needs), *(None,) * 7


def _composite_gradients(ctx: Any, g: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    formula = functools.partial(composite.attention, pattern=Pattern.of(*ctx.settings), sequences=Sequences(*saved[8:]))
    return formula_gradients(formula, saved[2:8], (*ctx.needs_input_grad, False, False)[:12], g)


@differentiable("attention", _fake_forward, _save, _gradients, _composite_gradients)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, words: Tensor | None,
    starts_q: Tensor | None, starts_k: Tensor | None, used: Tensor | None, table: Tensor | None,
    band: Sequence[int], numbers: Sequence[float],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The arguments after the words are those of `Sequences` and `Pattern`. A call with a table has no gradient."""
    rest, size = (sinks, starts_q, starts_k, used, table, tuple(band), tuple(numbers)), v.shape[3]
    form = None
    if (plan := plans.forward(q, k, v, mask, *rest)) is None:
        form = result_like(q, size)
        q, k, v, mask = readable(q), readable(k), readable(v), readable_mask(mask, k.shape[2])
        plan = plans.forward(q, k, v, mask, *rest)
        assert plan
    out, sums = plan.out.new(device := q.device), plan.sums.new(device)
    sinks = None if sinks is None else sinks.contiguous()
    plan.run(q, k, v, out, sums, mask, sinks, words, *portable.indices(starts_q, starts_k, used), table)
    return out if form is None else _cut(out, form), sums


def _cut(result: Tensor, form: Form) -> Tensor:
    """A result for operands that were copied, in the form that it has for the originals."""
    is_same = (result.shape, result.stride()) == (form.shape, form.strides)
    return result if is_same else form.new(result.device).copy_(result[..., : form.shape[3]])


def _fake_backward(g: Tensor, out: Tensor, sums: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    needs = rest[-1]
    results = [result_like(x, x.shape[3]).new(q.device) for x, wanted in zip((q, k, v), needs) if wanted]
    return [*results, *(x.new_empty(x.shape) for x, wanted in zip(rest, needs[3:]) if wanted)]


@operator("attention_backward", _fake_backward)
def _backward(
    g: Tensor, out: Tensor, sums: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
    sinks: Tensor | None, words: Tensor | None, starts_q: Tensor | None, starts_k: Tensor | None, used: Tensor | None,
    band: Sequence[int], numbers: Sequence[float], needs: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """Those of the gradients of q, k, v, the mask and the sinks that it `needs`."""
    rest, originals, given_mask = (needs[3], starts_q, starts_k, used, tuple(band), tuple(numbers)), (q, k, v), mask
    if is_copied := (plan := plans.backward(g, out, q, k, v, mask, *rest)) is None:
        g, out, q, k, v = map(readable, (g, out, q, k, v))
        plan = plans.backward(g, out, q, k, v, mask := readable_mask(mask, k.shape[2]), *rest)
    assert plan
    deltas = plan.deltas.new(device := q.device)
    if sums.stride() != plan.deltas.strides:  # a hook on saved tensors has copied it
        sums = sums_for(q, len(sums)).new(device).copy_(sums)
    plan.row_products(g, out, deltas)
    found = _launch_backward(plan, (q, k, v, g, sums, deltas), mask, words, Sequences(starts_q, starts_k, used), needs)
    results = [
        _cut(found[i], result_like(x, x.shape[3])) if is_copied else found[i]
        for i, x in enumerate(originals)
        if needs[i]
    ]
    if needs[3] and given_mask is not None:
        total = found[3][..., : k.shape[2]].sum_to_size(given_mask.shape)
        results.append(given_mask.new_empty(given_mask.shape).copy_(total))
    if needs[4] and sinks is not None:
        results.append(torch.empty_like(sinks := sinks.contiguous()))
        plans.sink_gradients(sinks, sums)(sinks, sums, deltas, results[-1])
    return results


def _launch_backward(
    plan: plans.Backward, given: tuple[Tensor, ...], mask: Tensor | None, words: Tensor | None,
    sequences: Sequences, needs: Sequence[bool],
) -> dict[int, Tensor]:  # fmt: skip
    """The gradients by their place in `needs`, and perhaps others."""
    q, deltas, rest = given[0], given[5], (mask, words, *portable.indices(*sequences[:3]))
    by_queries, by_keys, device = needs[0] or needs[3], needs[1] or needs[2], q.device
    found = {i: plan.results[i].new(device) for i, is_made in enumerate((by_queries, by_keys, by_keys)) if is_made}
    if plan.all_gradients and by_queries and by_keys and not torch.are_deterministic_algorithms_enabled():
        plan.all_gradients(*given, *found.values(), mask, words)
        return found
    if by_queries:
        found[3] = plan.results[3].new(device).zero_() if needs[3] else deltas
        plan.query_gradient(*given, found[0], found[3], *rest)
    if by_keys:
        if sequences.used is not None or not q.shape[1]:  # some keys get no program
            private_torch.zero_each([found[1], found[2]])
        plan.key_gradients(*given, found[1], found[2], *rest)
    return found


def _fake_weights(q: Tensor, k: Tensor, sums: Tensor, mask: Tensor | None, scale: float, average: bool) -> Tensor:
    return q.new_empty(*q.shape[: 1 if average else 2], q.shape[2], k.shape[2])


def _save_for_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, _, mask, ctx.scale, ctx.average = inputs
    ctx.save_for_backward(q, k, mask)


def _weights_gradients(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    """Few losses depend on the weights, so these have no kernel of their own."""
    q, k, mask = ctx.saved_tensors
    formula = functools.partial(composite.weights, mask=mask, scale=ctx.scale, average=ctx.average)
    return formula_gradients(formula, (q, k), ctx.needs_input_grad, g)


@differentiable("attention_weights", _fake_weights, _save_for_weights, _weights_gradients)
def weights(q: Tensor, k: Tensor, sums: Tensor, mask: Tensor | None, scale: float, average: bool) -> Tensor:
    """The probabilities, (B, H, L, S), or their mean over the heads, (B, L, S). A mask must be boolean."""
    tensors = readable(q), readable(k), sums, readable_mask(mask, k.shape[2])
    return plans.weights(*tensors, scale, average)(*tensors)
