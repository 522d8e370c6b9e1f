"""A finding as a script for a bug report. It needs only torch and the kernel.

Whatever comes from outside, names and messages alike, enters the script through `repr` or as a one-line comment.
"""

import cmath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from accel.backends.native import Native
from accel.core.placement import with_torch_dtypes
from accel.core.text import printable
from accel.dispatch.registry import BUILT_IN, Kernel
from accel.reference.forms import Caller, Slot
from accel.reference.trees import map_leaves
from refimpl.core.arrays import as_pairs, is_complex, is_float, map_slots, owner, slots
from refimpl.core.case import Case
from refimpl.core.dtypes import Array, name_of
from refimpl.core.layouts import View, dense_strides
from refimpl.core.operators import UPSTREAM
from refimpl.verdict.answer_key import saved_outputs

if TYPE_CHECKING:
    from accel.validation.outcome import Outcome

_MOST_INLINE = 600  # numbers; a larger case is read from its file
# The script's own names, which an operator of a user's may have given to an operand.
_TAKEN = {"kernel", "device", "result", "outputs", "inputs", "before", "pairs", "place", "load", "torch", "json", "nan"}
_TAKEN |= {"inf", "CASE", "zip", "list", "tuple", "isinstance", "open", "int", "sum", "abs", "slice", "print"}
_TAKEN |= {"code", "tensors_in", "getattr"}
_TAKEN |= {"updated"}

_PLACE = '''
def place(values, strides, offset, fill=nan):
    """The values in a buffer whose other elements are `fill`, or have every bit set."""
    span = offset + sum((size - 1) * stride for size, stride in zip(values.shape, strides) if size) + 1
    gap = complex(fill, fill) if values.is_complex() else fill if values.is_floating_point() else -1
    buffer = torch.tensor(gap, device=device).to(values.dtype).repeat(span + 1024)
    once = tuple(slice(None if stride else 1) for stride in strides)
    buffer.as_strided(values.shape, strides, offset)[once] = values[once]
    return buffer.as_strided(values.shape, strides, offset).detach()
'''
_TENSORS_IN = """
def tensors_in(x):
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, (tuple, list)) else ()
    return [x] if torch.is_tensor(x) else [each for part in parts for each in tensors_in(part)]
"""
_LOAD = '''
def load(name, dtype):
    """A tensor from the saved case, which is a safetensors file."""
    with open(CASE, "rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, stop = entry["data_offsets"]
        data = bytearray(file.read(stop)[start:])
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.zeros(0, dtype=dtype)
    return flat.reshape(entry["shape"][: -1 if dtype.is_complex else None]).to(device)
'''


class _Code(str):
    """Text that stands in a script as it is."""

    def __repr__(self) -> str:
        return str(self)


def standalone_script(kernel: Kernel, device: str, outcome: "Outcome", path: Path) -> str:
    case = outcome.case
    calls = [*((f"earlier.{i}.", each) for i, each in enumerate(case.earlier)), ("", case)]
    inline = sum(array.size for _, each in calls for _, array in slots(each.values)) <= _MOST_INLINE
    body: list[str] = []
    seen: dict[str, Any] = {}
    for prefix, each in calls:
        body += ["", *_call(kernel, each, None if inline else prefix, "" if prefix else outcome.symptom, seen)]
    body += ["torch.get_device_module(device).synchronize()"] * (not device.startswith("cpu")) + _check(case, outcome)
    text = "\n".join(body)
    head = [f"# {printable(f'{case.op} · {kernel.name}: {outcome.text}')}", *["import json"] * (not inline)]
    head += ["from math import inf, nan", "", "import torch", *_import(kernel), f"device = {device!r}"]
    head += _calling(kernel.function, case) if isinstance(kernel.function, Caller) else []
    head += [f"CASE = {str(path.resolve())!r}", "", _LOAD] * (not inline) + ["", _PLACE] * ("place(" in text)
    return "\n".join([*head, text, ""])


def _import(kernel: Kernel) -> list[str]:
    if isinstance(kernel.function, Native):
        return kernel.function.source()
    if kernel.backend in BUILT_IN:
        return [
            "import accel, functools",
            "",
            f"kernel = functools.partial(accel.{kernel.operator.name}, backend={kernel.backend!r})",
        ]
    place, colon, name = (kernel.target or "").rpartition(":")
    if not colon or not all(part.isidentifier() for part in name.split(".")):
        return ["", f"kernel = ...  # define or import {printable(kernel.name)} here"]
    if place.endswith(".py"):
        file = Path(place).resolve()
        first, dot, rest = name.partition(".")
        lines = [
            "import runpy, sys",
            "",
            f"sys.path.append({str(file.parent)!r})",
            f"kernel = runpy.run_path({str(file)!r})[{first!r}]{dot}{rest}",
        ]
    else:
        lines = ["import importlib", "", f"kernel = importlib.import_module({place!r}).{name}"]
    return lines + ["kernel = kernel() if isinstance(kernel, type) else kernel"] * hasattr(kernel.function, "forward")


def _calling(caller: Caller, case: Case) -> list[str]:
    """For a kernel with a torch reference: from the case's operands to the arguments and the module's own tensors."""
    form, init = caller.form, caller.code.init
    if form.folding.shapes or form.as_text() is None:
        return ['raise SystemExit("This call is too large or too odd to write out. Use `accel replay` on its case.")']
    names = {name: _Code(_variable(name)) for name in form.operands}
    names |= {name: _Code(name) for name in form.options}
    args, kwargs = map_leaves((form.args, form.kwargs), Slot, names.__getitem__)
    lines = [
        "",
        f"code = kernel(*{init or ()!r}) if isinstance(kernel, type) else kernel",
        "code = getattr(code, 'apply', code) if isinstance(code, torch.autograd.Function) else code",
    ]
    lines += ["", "", f"def kernel({', '.join(names.values())}):"]
    lines += [f"    {names[n]} = {names[n]}.clone()" for n in form.updated if n in case.requires_grad]
    lines += [
        f"    {names[n]} = {names[n]}.new_empty_strided({names[n]}.shape, {x}).copy_({names[n]})"
        for n, x in form.strides.items()
        if all(x)
    ]
    if isinstance(caller.code.source, nn.Module) or init is not None:
        state = {dotted: names[name] for name, dotted in form.state.items()}
        module = f"getattr(code, '_orig_mod', code).to(device, {names[form.operands[0]]}.dtype)"
        lines += [f"    result = torch.func.functional_call({module}, {state!r}, {args!r}, {kwargs!r})"]
    else:
        lines += [f"    result = code(*{args!r}, **{kwargs!r})"]
    found = "*tensors_in(result), " * bool(form.outputs) + "".join(f"{names[name]}, " for name in form.updated)
    return [*lines, f"    return [{found.removesuffix(', ')}]", "", _TENSORS_IN]


def _call(kernel: Kernel, case: Case, prefix: str | None, symptom: str, seen: dict[str, Any]) -> list[str]:
    operator, lines, keep_copies = case.operator, [], symptom == "memory"
    for slot, array in slots(case.values):
        if slot in case.same[1:]:
            lines.append(f"{_variable(slot)} = {_variable(case.same[0])}")
            continue
        values = _literal(array) if prefix is None else f"load({prefix + slot!r}, torch.{name_of(array.dtype)})"
        if slot == case.lazy:
            values += ".conj().resolve_conj()" if is_complex(array) else ".neg()"
        if case.tiling and owner(slot) in case.tiling.operands:
            values += f".repeat({case.tiling.times}, *[1] * {array.ndim - 1})"
        view, name = case.view(slot, array.shape), _variable(slot)
        if (view != View(dense_strides(array.shape)) or case.offset or keep_copies) and not case.tiling:
            fill = ", fill=0.0" if keep_copies and operator.spec.in_place else ""  # an update leaves NaN as it is
            values = f"place({values}, {view.strides}, {view.offset + 256 * case.offset}{fill})"
        values += f".{'conj' if is_complex(array) else '_neg_view'}().detach()" if slot == case.lazy else ""
        form = (array.shape, array.dtype, view, slot == case.lazy)
        if seen.get(slot) == form and 0 not in view.strides and slot != case.lazy:  # new values at the same address
            lines += [f"{name}.grad = None", f"{name}.detach().copy_({values})"]
        else:
            lines.append(f"{name} = {values}{'.requires_grad_()' * (slot in case.requires_grad)}")
        seen[slot] = form
    names = ", ".join(_variable(slot) for slot, _ in slots(case.values))
    if symptom == "unrecorded write":
        lines.append(f"before = [(x, x.detach().clone(), x._version) for x in [{names}]]")
    if keep_copies:
        lines += [f"inputs = [{names}]", "before = [x.untyped_storage().clone().tolist() for x in inputs]"]
        if written := [_variable(slot) for slot, _ in slots(case.values) if owner(slot) in operator.spec.in_place]:
            lines.append(f"updated = [(x, x.clone()) for x in [{', '.join(written)}]]")
    saved = {} if case.invalid else saved_outputs(case, kernel.convention.saved)
    arguments = operator.bind(*case.split(map_slots(case.values, lambda slot, _: _Code(_variable(slot)))))
    arguments = with_torch_dtypes(operator, arguments)
    words = [repr(arguments[name]) for name in operator.required]
    words += [f"{name}={arguments[name]!r}" for name in kernel.convention.options]
    words += [f"{name}={_literal(array)}" for name, array in saved.items()]
    lines += [f"torch.manual_seed({case.seed})"] * any(name in case.values for name in operator.random_options)
    lines += [f"{'with torch.no_grad(): ' * case.no_grad}result = kernel({', '.join(words)})"]
    if not (operator.spec.in_place or case.invalid):
        lines.append("outputs = result if isinstance(result, (tuple, list)) else [result]")
    if case.requires_grad and not case.no_grad:
        upstream = ", ".join(_variable(slot) for slot, _ in slots({UPSTREAM: case.values[UPSTREAM]}))
        places = [list(operator.outputs).index(name) for name in operator.upstream]
        roots = "outputs" if places == list(range(len(places))) else f"[outputs[i] for i in {places}]"
        lines += [f"pairs = [(y, g) for y, g in zip({roots}, [{upstream}]) if y.requires_grad]"]
        lines += ['assert pairs, "the result has no gradient"', "torch.autograd.backward(*zip(*pairs))"]
    return lines


def _variable(slot: str) -> str:
    return slot.replace("[", "_").rstrip("]") + "_" * (slot in _TAKEN)


def _literal(array: Array) -> str:
    dtype = name_of(array.dtype)
    if is_complex(array):
        return f"torch.view_as_complex({_literal(as_pairs(array))})"
    values = (array.astype(np.float64) if is_float(array) else array).tolist()
    shaped = f".reshape({array.shape})" * (array.size == 0)
    return f"torch.tensor({values if array.size else []}, dtype=torch.{dtype}, device=device){shaped}"


def _number(value: complex) -> str:
    """Python does not read back its own spelling of a complex NaN or infinity."""
    return f"complex({value.real!r}, {value.imag!r})" if isinstance(value, complex) else repr(value)


def _check(case: Case, outcome: "Outcome") -> list[str]:
    """An assertion that fails for as long as the fault is there."""
    if case.invalid:
        return [f"raise AssertionError({f'the call should have raised: {case.invalid}'!r})"]
    if outcome.symptom == "memory":
        undo = ["for x, old in updated:  # these were meant to change", "    x.detach().copy_(old)"]
        return [
            *(undo if case.operator.spec.in_place else []),
            'assert before == [x.untyped_storage().tolist() for x in inputs], "an input, or memory around it, changed"',
        ]
    if outcome.symptom == "unrecorded write":
        return [
            "for x, old, version in before:",
            "    has_changed = ((x != old) & (old == old)).any()",
            '    assert x._version > version or not has_changed, "it changed, but not its version"',
        ]
    if not outcome.wrong:
        return []
    wrong, operator = outcome.wrong[0], case.operator
    if operator.spec.in_place:
        found = _variable(wrong.slot)
    elif wrong.slot in operator.outputs:
        found = f"outputs[{list(operator.outputs).index(wrong.slot)}]"
    else:
        found = f"{_variable(str(operator.backward.outputs[wrong.slot].like))}.grad"
    if wrong.worst is None or case.tiling or (outcome.key and outcome.key.case.values is not case.values):
        return [f"print({found})", f"assert {found} is not None", f"# {printable(wrong.text)}"]
    lines = ["", f"seen, truth, bound = {found}[{wrong.worst}].item(), {_number(wrong.truth)}, {wrong.bound!r}"]
    test = "seen != seen" if cmath.isnan(wrong.truth) else "seen == truth or abs(seen - truth) <= bound"
    return [*lines, f'assert {test}, f"{{seen}}, but the truth is {{truth}} ± {{bound}}"']
