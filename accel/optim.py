"""`accel.optim.Adam`, `AdamW` and `Adagrad` are torch's classes, whose step is one fused call for each device and
dtype.

They take the same arguments, work with every scheduler and with `GradScaler`, and exchange state dicts with torch's in
both directions, old ones included. Parameters may be DTensors, as under FSDP: each rank steps its own shard. On a CPU a
step uses at most `torch.get_num_threads()` threads. Sparse gradients and `differentiable=True` are refused.

As in torch, `fused=True` has a scaler leave unscaling and skipping to the step, so that nothing waits for the device
and hooks see scaled gradients. Any `found_inf` but 0 then skips the step, since a scaler adds it up over devices and
ranks. torch's fused classes skip only on exactly 1.

`foreach` changes nothing here. Both flags are saved. If a state dict is to be loaded into torch's class built with
`fused=True`, build ours with it too: torch takes the flag from the dict.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.tensor_lists import Examined, examined
from accel.functions import FUNCTIONS
from refimpl.core.errors import InvalidInput

__all__ = ["Adagrad", "Adam", "AdamW"]

# A model has hundreds of tensors, and on a GPU the host's time may be the step's. `map` runs no Python for each.
_GRAD = attrgetter("grad")


class _Fused(torch.optim.Optimizer):
    """Under `fused=True`, torch's class has GradScaler leave unscaling and skipping to the step."""

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        raise NotImplementedError

    def _initial_value(self) -> float:
        """What each element of the state starts from."""
        return 0.0

    def _update(self, group: dict[str, Any], lists: list[list[Tensor]], steps: list[Tensor], **options: Any) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return what the closure returns if there is one."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            batches = [(group, *batch) for group in self.param_groups for batch in _batches(group)]
            for group, params, grads in batches:
                self._step_batch(group, params, grads)
        return loss

    def _step_batch(self, group: dict[str, Any], params: list[Tensor], grads: list[Tensor]) -> None:
        device = params[0].device
        steps, *states = self._state_lists(group, params)
        scale, found = (_on_device(getattr(self, name, None), device) for name in ("grad_scale", "found_inf"))
        # A scaler adds up found_inf over devices and ranks, and the kernels skip only on exactly 1.
        skip = None if found is None else (found.reshape(()) != 0).float()
        lists = [params, grads, *states]
        if is_sharded := _is_dtensor(params[0]):
            lists = self._local_shards(params, grads, self._state_names(group))
        if params[0].is_complex():
            lists[1] = [x.resolve_conj() for x in lists[1]]
            lists = [[torch.view_as_real(x) if x.is_complex() else x for x in members] for members in lists]
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
        private_torch.add_to_each(steps, 1)
        self._update(group, lists, steps, **options, grad_scale=scale, found_inf=skip)
        if skip is not None:
            private_torch.subtract_from_each(steps, [skip] * len(steps))
        if is_sharded:
            torch.autograd.graph.increment_version(params)

    def _local_shards(self, params: list[Any], grads: list[Any], names: list[str]) -> list[list[Tensor]]:
        """Each rank updates its own part of a DTensor, so the gradient and the state must be split as it is."""
        rows = []
        for param, grad in zip(params, grads):
            state = self.state[param]
            param.grad = _placed_like(grad, param)
            state.update({name: _placed_like(state[name], param) for name in names})
            rows.append([x.to_local() for x in (param, param.grad, *(state[name] for name in names))])
        return [list(column) for column in zip(*rows)]

    def _state_lists(self, group: dict[str, Any], params: list[Tensor]) -> list[list[Tensor]]:
        """The steps, then each kind of state. They are looked up every time, since a caller may replace any."""
        names, states = self._state_names(group), list(map(self.state.__getitem__, params))
        with contextlib.suppress(KeyError):  # some state is missing
            steps, *lists = [list(map(itemgetter(name), states)) for name in ("step", *names)]
            if (alike := _alike(steps)) and (alike.form.dtype, alike.form.device) == (torch.float32, params[0].device):
                return [alike, *lists]
        states = [self._state_of(param, group, names) for param in params]
        return [[state[name] for state in states] for name in ("step", *names)]

    def _state_of(self, param: Tensor, group: dict[str, Any], names: list[str]) -> dict[str, Any]:
        state: dict[str, Any] = self.state[param]
        start = self._initial_value()
        for name in names:
            if name not in state:
                state[name] = torch.full_like(param, complex(start, start) if param.is_complex() else start)
        # torch's unfused classes keep the step on the CPU, and old ones kept it as a number.
        step = state.get("step", 0.0)
        if not isinstance(step, Tensor) or step.device != param.device or step.dtype != torch.float32:
            state["step"] = torch.tensor(float(step), dtype=torch.float32, device=param.device)
        return state

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Steps are put where torch's class would keep them under the same arguments."""
        saved = super().state_dict()
        for group in (group for group in saved["param_groups"] if not (group.get("fused") or group.get("capturable"))):
            for index in (
                index for index in group["params"] if isinstance(saved["state"].get(index, {}).get("step"), Tensor)
            ):
                saved["state"][index] = saved["state"][index] | {"step": saved["state"][index]["step"].cpu()}
        return saved


def _batches(group: dict[str, Any]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """A group's parameters that have gradients, and those gradients, by device and dtype, with DTensors apart."""
    if group.get("differentiable"):
        raise InvalidInput("differentiable=True needs torch.optim's own class: a fused step has no gradient.")
    params, grads = group["params"], list(map(_GRAD, group["params"]))
    if (alike := _alike(params)) and (alike_grads := _alike(grads)):
        return [(alike, alike_grads)]
    batches = defaultdict(list)
    for param, grad in zip(params, grads):
        if grad is not None:
            if grad.layout != torch.strided:
                raise InvalidInput(
                    "a gradient is sparse; fused steps need dense ones. Use torch.optim for that parameter."
                )
            batches[param.device, param.dtype, grad.dtype, _is_dtensor(param)].append(param)
    return [(members, list(map(_GRAD, members))) for members in batches.values()]


def _is_dtensor(x: Tensor) -> bool:
    """By its attributes, since not every build of torch has `torch.distributed`."""
    return hasattr(x, "device_mesh") and hasattr(x, "placements")


def _placed_like(x: Any, param: Any) -> Any:
    return x if x.placements == param.placements else x.redistribute(param.device_mesh, param.placements)


def _on_device(number: Any, device: torch.device) -> Tensor | None:
    """One of GradScaler's tensors of one element."""
    if number is None:
        return None
    whole: Tensor = number.full_tensor() if _is_dtensor(number) else number
    return whole.to(device, torch.float32, non_blocking=device.type != "cpu")


def _alike(members: list[Any]) -> Examined | None:
    """None unless they are dense tensors of one dtype and device, or when a compiler is to record the slow way."""
    if not torch.compiler.is_compiling():
        with contextlib.suppress(TypeError, RuntimeError):
            found = examined(members)
            return found if found.form.dtype and not found.form.has_wrappers else None
    return None


class _FusedAdam(_Fused):
    def _state_names(self, group: dict[str, Any]) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]

    def _update(self, group: dict[str, Any], lists: list[list[Tensor]], steps: list[Tensor], **options: Any) -> None:
        kernel = FUNCTIONS["fused_adamw" if group.get("decoupled_weight_decay") else "fused_adam"]
        beta1, beta2 = group["betas"]
        maxima = lists[4] if group["amsgrad"] else []
        kernel(*lists[:4], maxima, steps, beta1=beta1, beta2=beta2, amsgrad=group["amsgrad"], **options)


class Adam(_FusedAdam, torch.optim.Adam):
    """`torch.optim.Adam` on `accel.fused_adam`."""


class AdamW(_FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW` on `accel.fused_adamw`."""


class Adagrad(_Fused, torch.optim.Adagrad):
    """`torch.optim.Adagrad` on `accel.fused_adagrad`."""

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        return ["sum"]

    def _initial_value(self) -> float:
        """As in torch, a group's own `initial_accumulator_value` is not read."""
        return float(self.defaults["initial_accumulator_value"])

    def _update(self, group: dict[str, Any], lists: list[list[Tensor]], steps: list[Tensor], **options: Any) -> None:
        FUNCTIONS["fused_adagrad"](*lists, steps, lr_decay=group["lr_decay"], **options)
