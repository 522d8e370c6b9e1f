"""Optimizer steps on GPT-2's parameters: the fused functions, and `accel.optim`'s classes beside torch's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accel import optim
from accel.benchmarks.running import Arguments, Part, Run
from accel.benchmarks.workload import Contender, Inputs, Method, Workload
from refimpl.core.operators import find_operator

Shapes = Sequence[tuple[int, ...]]

_LAYER: Shapes = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]
GPT2: Shapes = [(50257, 768), (1024, 768), *list(_LAYER) * 12, (768,), (768,)]
_CLASSES = {"fused_adam": "Adam", "fused_adamw": "AdamW", "fused_adagrad": "Adagrad"}
_STATE = {"Adam": ("exp_avg", "exp_avg_sq"), "AdamW": ("exp_avg", "exp_avg_sq"), "Adagrad": ("sum",)}
_EDGE = 128  # elements judged at each end of every tensor, and somewhere between


def workloads(large: bool) -> Iterator[Workload]:
    label, shapes = ("gpt2", GPT2) if large else ("gpt2-narrow", [tuple(n // 16 for n in each) for each in GPT2[:14]])
    for op in _CLASSES:
        yield step_workload("optimizer-steps", op, label, shapes)
        make = functools.partial(arguments, op, shapes)
        yield Workload("optimizer-kernels", f"{op}-{label}", op, make, METHODS[op], ("float32",))


def step_workload(group: str, op: str, label: str, shapes: Shapes, *, loop: bool = False) -> Workload:
    name = _CLASSES[op]
    modes = {"fused": {"fused": True}, "foreach": {"foreach": True}} | ({"loop": {"foreach": False}} if loop else {})
    peers = {mode: _stepping(torch.optim, name, **flags) for mode, flags in modes.items()}
    if name == "Adagrad":  # torch may have no fused Adagrad for the device
        peers["fused-adam"] = Contender(_adam_instead)
    make, method = functools.partial(arguments, op, shapes), replace(METHODS[op], peers=peers)
    return Workload(group, f"{name}-{label}", op, make, method, ("float32",), own=_stepping(optim, name))


def arguments(op: str, shapes: Shapes, inputs: Inputs) -> Arguments:
    made: Arguments = {name: [] for name in find_operator(op).required}
    for shape in shapes:
        for name, std in (("params", 0.02), ("grads", 1.0), ("exp_avgs", 0.5)):
            if name in made:
                made[name].append(inputs.normal(*shape, std=std))
        made["exp_avg_sqs" if "exp_avgs" in made else "state_sums"].append(inputs.uniform(*shape, low=0.1))
        made["state_steps"].append(torch.full((), 10.0, device=inputs.device))
    return made


def _stepping(module: Any, name: str, **flags: Any) -> Contender:
    def prepare(params: list[Tensor], grads: list[Tensor], *lists: list[Tensor]) -> Callable[[], Any]:
        """An optimizer whose next step is the call of the fused function."""
        optimizer = getattr(module, name)(params, **flags)
        for i, param in enumerate(params):
            step = lists[-1][i] - 1
            param.grad = grads[i]
            optimizer.state[param] = {key: members[i] for key, members in zip(_STATE[name], lists)}
            optimizer.state[param]["step"] = step if module is optim or flags.get("fused") else step.cpu()
        return optimizer.step  # type: ignore[no-any-return]

    return Contender(prepare)


def _adam_instead(params: list[Tensor], grads: list[Tensor], sums: list[Tensor], steps: Any) -> Callable[[], Any]:
    means = [each.clone() for each in grads]
    return _stepping(torch.optim, "Adam", fused=True).prepare(params, grads, means, sums, steps)


def _fused(op: str, *lists: list[Tensor], **options: Any) -> Callable[[], Any]:
    """torch's functions have no defaults."""
    return functools.partial(getattr(torch, f"_{op}_"), *lists, **find_operator(op).defaults | options)


def _edges(run: Run) -> Iterator[Part]:
    """Some elements of every tensor. Those that share a step are judged as one tensor."""
    steps, place = [float(each) for each in run.values["state_steps"]], run.rng.random()
    batches = [[i for i, each in enumerate(steps) if each == step] for step in dict.fromkeys(steps)]

    def pieces(x: Tensor) -> list[Tensor]:
        flat, middle = x.reshape(-1), int(place * x.numel())
        return [flat[:_EDGE], flat[middle : middle + _EDGE], flat[-_EDGE:]]

    def joined(members: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([piece for i in batch for piece in pieces(members[i])]) for batch in batches]

    lists = [name for name in run.operator.spec.in_place if run.values[name]]
    values = run.values | {name: joined(run.values[name]) for name in lists}
    values["state_steps"] = [run.values["state_steps"][batch[0]] for batch in batches]
    after = {name: joined(run.operands.arguments[name]) for name in lists}
    yield run.part(values, {f"{name}[{i}]": x for name, members in after.items() for i, x in enumerate(members)})


def _traffic(run: Run) -> tuple[int, int]:
    """All is read, and all but the gradients is written."""
    return 2 * run.bytes_of(run.outputs) - run.bytes_of(run.values["grads"]), 0


METHODS = {op: Method({"fused": Contender(functools.partial(_fused, op))}, _edges, traffic=_traffic) for op in _CLASSES}
