"""Calling a function or a module with named operands. A kernel and its reference are both called this way."""

import ast
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accel.reference.folding import Dims, Folding
from accel.reference.sampling import undisturbed
from accel.reference.tape import Tensors
from accel.reference.trees import leaves, map_leaves
from refimpl.core.errors import InvalidInput, listing
from refimpl.core.operators import UPSTREAM

AFTER = "_after"  # ends the name of the result that holds an operand which was updated in place
_MOST_NAMED = 6


class Slot(str):
    """Stands for an operand or an option among a call's arguments, and is written as its name."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Form:
    operands: tuple[str, ...]  # the first has the call's dtype
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: str  # of the example
    state: dict[str, str] = field(default_factory=dict)  # the operands that a module holds, with its names for them
    outputs: tuple[str, ...] = ()
    updated: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()  # the operands that have one
    upstream: tuple[str, ...] = ()  # and the outputs
    strides: dict[str, Dims] = field(default_factory=dict)  # those that every case keeps
    folding: Folding = field(default_factory=Folding)
    options: dict[str, tuple[Any, ...]] = field(
        default_factory=dict
    )  # other arguments that vary, the usual value first

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.outputs, *(name + AFTER for name in self.updated))

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.options.items()}

    def as_text(self) -> str | None:
        """For a saved case. None if an argument has no literal."""
        marked = map_leaves((self.args, self.kwargs), Slot, lambda slot: b"operand " + slot.encode())
        args, kwargs = map_leaves(marked, torch.dtype, lambda dtype: b"dtype " + str(dtype).encode())
        fields = vars(self) | {"args": args, "kwargs": kwargs, "folding": dataclasses.asdict(self.folding)}
        try:
            return repr(ast.literal_eval(repr(fields)))
        except (ValueError, SyntaxError):
            return None

    @classmethod
    def from_text(cls, text: str) -> "Form":
        def unmarked(mark: bytes) -> Any:
            kind, _, name = mark.decode().partition(" ")
            return Slot(name) if kind == "operand" else _DTYPES[name]

        try:
            fields = map_leaves(ast.literal_eval(text), bytes, unmarked)
            return cls(**fields | {"folding": Folding(**fields["folding"])})
        except (ValueError, SyntaxError, TypeError, KeyError) as error:
            raise InvalidInput(f"the case does not say how its reference is called ({error!r}).") from None


_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


@dataclass(eq=False)
class Code:
    """A function or a module; or a module's class with its arguments, which each process builds for itself."""

    source: Callable[..., Any]
    init: tuple[Any, ...] | None = None
    _built: dict[torch.device, Callable[..., Any]] = field(default_factory=dict, repr=False)

    def on(self, device: torch.device) -> Callable[..., Any]:
        if self.init is None:
            return self.source
        if device not in self._built:
            with undisturbed(device), device:
                torch.manual_seed(0)
                self._built[device] = self.source(*self.init)
        return self._built[device]

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.source, self.init)


def state_of(code: object) -> dict[str, Tensor]:
    """A module's parameters and buffers by name, as they are without `torch.compile`'s wrapper."""
    return {_plain(name): x for name, x in _named_state(code).items()}


def _named_state(code: object) -> dict[str, Tensor]:
    return dict((*code.named_parameters(), *code.named_buffers())) if isinstance(code, nn.Module) else {}


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def check_names(kernel: object, reference: object, needed: Sequence[str]) -> None:
    """`needed` are the names of the reference's tensors that the kernel is given."""
    ours, theirs = state_of(kernel), state_of(reference)
    lacking = [name for name in needed if name not in ours]
    extra = [name for name, x in ours.items() if isinstance(x, nn.Parameter) and name not in theirs]
    sides = [
        f"only the {side} has {_some(names)}" for side, names in (("reference", lacking), ("kernel", extra)) if names
    ]
    if sides:
        raise InvalidInput(f"parameters are copied to the kernel's module by name, but {', and '.join(sides)}.")
    for name in (name for name in needed if ours[name].shape != theirs[name].shape):
        shapes = tuple(ours[name].shape), tuple(theirs[name].shape)
        raise InvalidInput(f"{name} has shape {shapes[0]} in the kernel's module, and {shapes[1]} in the reference.")


def _some(names: Sequence[str]) -> str:
    return listing([*names[:_MOST_NAMED], *[f"{len(names) - _MOST_NAMED} more"] * (len(names) > _MOST_NAMED)])


def named_outputs(result: Any) -> dict[str, Tensor]:
    """Its tensors. A dict or a named tuple of tensors gives their names; else they are out, out2 and so on."""
    is_named = isinstance(result, tuple) and hasattr(result, "__match_args__")
    fields = dict(zip(result.__match_args__, result)) if is_named else result
    if isinstance(fields, Mapping) and all(isinstance(x, Tensor) and str(k).isidentifier() for k, x in fields.items()):
        return dict(fields)
    return {f"out{i + 1 if i else ''}": x for i, x in enumerate(leaves(result, Tensor))}


def matched(found: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    """A kernel's outputs under the reference's names: by name if it has the same, or else in order."""
    if len(found) > len(names):
        raise ValueError(f"the kernel returned {len(found)} tensors; the reference returns {len(names)}")
    return dict(found) if found.keys() <= set(names) else dict(zip(names, found.values()))


@dataclass(frozen=True, eq=False)
class Caller:
    """Takes a form's operands by position and its options by keyword, and returns its results."""

    code: Code
    form: Form
    is_short: bool = False  # whether it runs only the distinct rows of a repeated batch
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, *operands: Tensor, **options: Any) -> tuple[Tensor | None, ...]:
        found = dataclasses.replace(self, options=options).results(dict(zip(self.form.operands, operands)))
        return tuple(found.get(name) for name in self.form.results)

    def at_full_size(self, operands: Tensors, folding: Folding | None = None) -> dict[str, Tensor]:
        folding = folding or self.form.folding
        full = {name: folding.operand(name, x, is_short=self.is_short) for name, x in operands.items()}
        return (
            full if self.is_short else full | {name: _strided(full[name], x) for name, x in self.form.strides.items()}
        )

    def results(self, operands: Tensors) -> dict[str, Tensor]:
        form = self.form
        folding = form.folding if self.is_short else form.folding.shuffled_for(operands)
        full = self.at_full_size(operands, folding)
        found = self.outputs(full) | {name + AFTER: full[name].detach() for name in form.updated}
        return {name: folding.result(name, y, is_short=self.is_short) for name, y in found.items()}

    def outputs(self, operands: dict[str, Tensor]) -> dict[str, Tensor]:
        """For operands at full size. A buffer that the module replaces is replaced among them too."""
        found = named_outputs(self._call(operands))
        if self.form.outputs:
            return matched(found, self.form.outputs)
        if self.form.updated:  # a kernel that works in place may as well return what it has updated
            return {}
        return named_outputs(list(found.values())) if found.keys() & operands.keys() else found

    def _call(self, operands: dict[str, Tensor]) -> Any:
        form, first = self.form, operands[self.form.operands[0]]
        function = self.code.on(first.device)
        args, kwargs = map_leaves(
            (form.args, form.kwargs), Slot, {**form.defaults, **self.options, **operands}.__getitem__
        )
        if not (own := _named_state(function)):
            return function(*args, **kwargs)
        given = {dotted: name for name, dotted in form.state.items()}
        state = {
            name: operands[given[_plain(name)]] if _plain(name) in given else self._copy(x, first)
            for name, x in own.items()
        }
        result = torch.func.functional_call(function, state, args, kwargs)  # type: ignore[arg-type]
        operands |= {given[_plain(name)]: x for name, x in state.items() if _plain(name) in given}
        return result

    def _copy(self, buffer: Tensor, first: Tensor) -> Tensor:
        follows = buffer.dtype == getattr(torch, self.form.dtype)
        return buffer.detach().to(first.device, first.dtype if follows else buffer.dtype, copy=True)

    def outputs_and_updates(self, tensors: Tensors) -> dict[str, Tensor]:
        """With autograd recording only if an operand requires a gradient."""
        with torch.set_grad_enabled(any(x.requires_grad for x in tensors.values())):
            operands = {name: tensors[name] for name in self.form.operands}
            return self.results(operands | {name: operands[name].clone() for name in self.form.updated})

    def gradients(self, tensors: Tensors) -> dict[str, Tensor]:
        """`tensors` are the operands, and the upstream gradients under `upstream_slots`.

        If some operands require gradients, only those are taken.
        """
        form = self.form
        names = [name for name in form.gradients if tensors[name].requires_grad] or form.gradients
        wanted = {name: tensors[name].detach().requires_grad_() for name in names}
        operands = {name: wanted.get(name, tensors[name]) for name in form.operands}
        with torch.enable_grad():
            found = self.results(operands | {name: operands[name].clone() for name in form.updated})
        pairs = [(found[name], tensors[slot]) for name, slot in zip(form.upstream, upstream_slots(form))]
        pairs = [(y, g) for y, g in pairs if y.requires_grad and y.shape == g.shape]
        roots, upstream = zip(*pairs) if pairs else ((), ())
        computed = torch.autograd.grad(roots, list(wanted.values()), upstream, allow_unused=True) if pairs else ()
        gradients = dict(zip(wanted, computed))
        return {
            gradient_name(form, name): torch.zeros_like(x) if gradients.get(name) is None else gradients[name]
            for name, x in wanted.items()
        }


def upstream_slots(form: Form) -> list[str]:
    return [f"{UPSTREAM}[{i}]" for i in range(len(form.upstream))] if len(form.upstream) > 1 else [UPSTREAM]


def gradient_name(form: Form, operand: str) -> str:
    return f"{form.state.get(operand, operand)}.grad"


def _strided(x: Tensor, strides: Dims) -> Tensor:
    if 0 in strides:  # each element's gradient then goes to the first of those that share its memory
        once = x[tuple(slice(None if stride else 1) for stride in strides)]
        return _strided(once, tuple(stride or 1 for stride in strides)).expand(x.shape)
    return x.new_empty_strided(x.shape, strides).copy_(x)
