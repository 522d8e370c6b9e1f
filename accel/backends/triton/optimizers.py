"""Adam, AdamW and Adagrad: one launch for whole lists of tensors, and no wait for the device."""

import functools
import itertools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from accel.backends.optimizer_kernels import GRADIENTS, register_steps
from accel.backends.triton import declaration
from accel.backends.triton.addressing import Axis, coalesced, hidden
from accel.backends.triton.launching import Launch
from accel.backends.triton.optimizer_kernel import LISTS, step_lists
from accel.backends.triton.tables import device_table
from accel.core.tensor_lists import Examined, ListForm
from refimpl.core.dtypes import name_of
from refimpl.core.errors import InvalidInput
from refimpl.ops.optimizers.reference import Settings

_BLOCK, _WARPS = 2048, 4
_PIECE = 256  # elements at a time, in a block that is partial, unaligned or strided


def _step(s: Settings, steps: Examined, *lists: Examined) -> None:
    device, is_scaled = lists[0][0].device, s.grad_scale is not None
    launch, layout = _plan(is_scaled, *[members.form for members in lists])
    given = (s.found_inf, s.grad_scale, s.lr, s.weight_decay, s.eps, s.beta1, s.beta2, s.lr_decay)
    settings = [_readable(each, device) for each in given]
    launch(
        device_table(tuple(sum([members.addresses for members in lists], steps.addresses)), device),
        device_table(layout, device),
        tuple([each if isinstance(each, float) else 0.0 for each in settings]),
        hidden([0 if isinstance(each, float) else each.data_ptr() for each in settings]),
        *map(int, (is_scaled, s.maximize, s.decoupled, steps.form.dtype == torch.float64)),
    )


def _readable(setting: Any, device: torch.device) -> float | Tensor:
    """A number, or a float32 tensor on the device if reading its number would wait for one."""
    if isinstance(setting, Tensor) and not setting.is_cpu:
        return setting.to(device, torch.float32)
    return 0.0 if setting is None else float(setting)


@functools.lru_cache(maxsize=64)
def _plan(is_scaled: bool, *forms: ListForm) -> tuple[Launch, tuple[int, ...]]:
    """The launch, and the table that `optimizer_kernel` calls LAYOUT."""
    counts, is_dense = forms[0].counts, all(form.is_contiguous for form in forms)
    *starts, programs = itertools.accumulate((cdiv(count, _BLOCK) for count in counts), initial=0)
    places, described = [3 * len(counts)] * len(counts), _described([Axis(0, (1,))])
    for i, members in enumerate(() if is_dense else zip(*(form.members for form in forms))):
        axes = coalesced(members[0].shape, [each.strides for each in members])
        if counts[i] and (len(axes) > 1 or set(axes[0].strides) != {1}):
            _refuse_overlap(i, axes, is_scaled)
            places[i] += len(described)
            described += _described(axes)
    types = tuple(getattr(tl, name_of(form.dtype)) for form in forms)
    launch = Launch(step_lists, programs, len(counts), types, len(forms), _BLOCK, _PIECE, num_warps=_WARPS)
    return launch, (*starts, *counts, *places, *described)


def _described(axes: list[Axis]) -> list[int]:
    """Lists that are not in use repeat the last one's strides."""
    rows = ((size, *strides, *strides[-1:] * (LISTS - len(strides))) for size, strides in axes)
    return [len(axes), *itertools.chain(*rows)]


def _refuse_overlap(position: int, axes: list[Axis], is_scaled: bool) -> None:
    if any(stride == 0 and (is_scaled or i != GRADIENTS) for axis in axes for i, stride in enumerate(axis.strides)):
        raise InvalidInput(f"a tensor at position {position} is updated in place but has a stride of 0. Clone it.")


register_steps(_step, _step, **declaration())
