"""Long lists of tensors, examined once for an optimizer, dispatch and a kernel together.

Reading one attribute of a model's every tensor takes Python as long as a GPU needs for a tenth of the step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.traced import DENSE, has_no_memory, is_lazy, is_wrapper

Guard = Callable[[list[Any]], bool]

_FEWEST_GUARDED = 4
_MOST_FORMS = 256
_MOST_ALIKE = 8  # guards that are tried in turn


class Member(NamedTuple):
    kind: Any
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_lazy: bool


class ListForm:
    """All about some tensors but their addresses and values. It is compared by identity, and shared where it can be."""

    def __init__(self, tensors: Sequence[Tensor], members: Sequence[tuple[Any, ...]]) -> None:
        self.members = list(map(Member._make, members))
        self.counts = [each.shape.numel() for each in self.members]
        self.is_contiguous = all(map(Tensor.is_contiguous, tensors))
        self.has_wrappers = any(map(is_wrapper, tensors))
        is_uniform = len({(each.dtype, each.device) for each in self.members}) == 1
        self.dtype = self.members[0].dtype if is_uniform else None
        self.device = self.members[0].device if is_uniform else None
        self.guard: Guard | None = None


class Examined(list[Tensor]):
    """It is true for one call, and is never changed or handed to outside code."""

    form: ListForm

    @functools.cached_property
    def addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self))


_FORMS: dict[tuple[Any, ...], ListForm] = {}
_GUARDED: dict[Any, list[Any]] = {}  # by a list's length and its first and last shapes


def examined(tensors: Sequence[Any]) -> Examined:
    """Raises TypeError or RuntimeError unless they are all strided tensors that have memory."""
    if type(tensors) is Examined:
        return tensors
    result = Examined(tensors)
    is_long = len(result) >= _FEWEST_GUARDED and type(result[0]) in DENSE and type(result[-1]) in DENSE
    hint = (len(result), result[0].shape, result[-1].shape) if is_long else None
    for form in _GUARDED.get(hint, ()):
        if form.guard(result):
            break
    else:
        form = _find_form(result, hint)
    result.form = form
    return result


def _find_form(tensors: list[Tensor], hint: Any) -> ListForm:
    members = tuple(map(_described, tensors))
    if (form := _FORMS.get(members)) is None:
        if len(_FORMS) >= _MOST_FORMS:
            _FORMS.clear()
            _GUARDED.clear()
        return _FORMS.setdefault(members, ListForm(tensors, members))
    # A guard is slow to make, so only a form that recurs gets one. It also holds modes, such as inference.
    if hint and not form.has_wrappers:
        if not (form.guard and form.guard(tensors)):
            form.guard = private_torch.list_guard(tensors) or form.guard
        if form.guard:
            _GUARDED[hint] = [form, *(each for each in _GUARDED.get(hint, ()) if each is not form)][:_MOST_ALIKE]
    return form


def _described(x: Any) -> tuple[Any, ...]:
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided or has_no_memory(x):
        raise TypeError("only a strided tensor that has memory has a form")
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad, is_lazy(x)
