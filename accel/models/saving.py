"""Saving a call of torch code as a case that `accel replay` takes."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.core.placement import to_numpy
from accel.models.samples import views_of
from accel.reference.examples import example_of
from accel.reference.forms import Code, state_of, upstream_slots
from accel.reference.operators import operator_for_case
from accel.reference.oracle import Oracle
from accel.reference.trees import leaves
from accel.runtime.targets import origin
from accel.validation.case_store import CaseStore
from refimpl.core.case import Case
from refimpl.core.case_file import SavedKernel, encode_case
from refimpl.core.operators import UPSTREAM

_LARGEST = 1 << 30  # bytes in one case


def save_call(
    store: CaseStore,
    name: str,
    reference: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    upstream: Sequence[Tensor | None],
    about: SavedKernel,
) -> tuple[Path | None, str | None]:
    """Its path, or else why it has none. `upstream` has a place for each tensor that the reference returns."""
    tensors = [*leaves(call, Tensor), *state_of(reference).values()]
    if sum(x.numel() * x.element_size() for x in tensors) > _LARGEST:
        return None, f"its case was not saved, since it has more than {_LARGEST >> 30} GiB"
    stem = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    try:
        content = _encoded(f"{stem}_call", reference, call, upstream, about)
    except Exception as error:  # a case that cannot be written never costs a finding
        return None, f"its case could not be saved: {error}"
    path, trouble = store.save(f"{stem}-{hashlib.sha256(content).hexdigest()[:8]}.safetensors", content)
    return (None, trouble) if trouble else (path, None)


def _encoded(
    op: str,
    reference: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    upstream: Sequence[Tensor | None],
    about: SavedKernel,
) -> bytes:
    code, device = Code(reference), about["device"]
    example = example_of(code, *call, torch.device(device))
    form, tensors = example.form, dict(example.tensors)
    given = {name: x for name, x in zip(form.outputs, upstream) if x is not None and name in form.upstream}
    form = replace(form, upstream=tuple(given), gradients=form.gradients if given else ())
    if form.as_text() is None:
        raise ValueError("an argument is neither a tensor nor a literal")
    tensors |= dict(zip(upstream_slots(form), given.values()))
    arrays: Mapping[str, Any] = {slot: to_numpy(x) for slot, x in tensors.items()}
    oracle = Oracle(code, form, device, about.get("reference"))
    operator = operator_for_case(op, oracle, arrays, [tuple(x.shape) for x in given.values()])
    values: dict[str, Any] = {name: arrays[name] for name in form.operands}
    if given:
        values[UPSTREAM] = [arrays[slot] for slot in upstream_slots(form)] if len(given) > 1 else arrays[UPSTREAM]
    case = Case(operator.name, values, views_of(tensors), requires_grad=form.gradients, no_grad=not given)
    return encode_case(case, about | origin(operator))
