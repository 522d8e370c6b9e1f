"""Reading an example call into named operands, and trying the reference on variations of it."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from accel.core.devices import absent_dtypes
from accel.core.placement import is_inexact
from accel.core.private_modes import QuickDispatchMode
from accel.reference.forms import Caller, Code, Form, Slot, state_of
from accel.reference.sampling import undisturbed
from accel.reference.tape import Tensors, UnusableReference, as_numbers, guarded, is_fp8, name_of_operator, written_by
from accel.reference.trees import leaves, map_leaves
from refimpl.core.dtypes import NAMES, name_of
from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.defining.drafting import check_name

_USAGE = "inputs=(x, w), or a function that returns them"


@dataclass(frozen=True)
class Example:
    code: Code
    form: Form
    tensors: dict[str, Tensor]  # by operand, on the device where the reference is tried
    results: dict[str, Tensor]

    @property
    def inputs(self) -> list[str]:
        """The operands that are arguments, and no part of a module."""
        return [name for name in self.form.operands if name not in self.form.state]

    def tried(self, changes: Tensors, *, on_meta: bool = False) -> "Trial | None":
        """None if the reference raises."""
        device = torch.device("meta") if on_meta else self.tensors[self.form.operands[0]].device
        tensors = {
            name: x.to(device, copy=name in self.form.updated) for name, x in {**self.tensors, **changes}.items()
        }
        caller = Caller(Code(self.code.on(self.tensors[self.form.operands[0]].device)), replace(self.form, strides={}))
        try:
            with torch.no_grad(), _Watching() as watching:
                return Trial(dict(guarded(caller.results, tensors)), watching.sizes)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None


@dataclass(frozen=True)
class Trial:
    results: dict[str, Tensor]
    sizes: list[int]  # of what each operator made


class _Watching(QuickDispatchMode):
    """A bad index or probability is fatal on a GPU, so operators that check those are first tried on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.written: list[Tensor] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors, name = list(leaves((args, kwargs), Tensor)), name_of_operator(operator)
        has_indices = any(x.dtype in (torch.int32, torch.int64) for x in tensors) and len(tensors) > 1
        is_checked = (has_indices and torch.Tag.pointwise not in operator.tags) or name == "binary_cross_entropy"
        if is_checked and operator.namespace == "aten" and tensors[0].device.type not in ("cpu", "meta"):
            on_host, options = map_leaves((args, kwargs or {}), Tensor, lambda x: x.cpu())
            operator(*on_host, **options)
        result = operator(*args, **kwargs or {})
        self.written += written_by(operator, args, kwargs or {})
        if not operator.is_view:
            self.sizes.append(sum(x.numel() for x in leaves(result, Tensor)))
        return result


def read_example(code: Code, inputs: Any, options: Mapping[str, Any], device: torch.device) -> Example:
    """`inputs` are the arguments in a tuple, a list or a dict, or one tensor, or a function that gives them.

    `options` lists the values that some other arguments are to take.
    """
    with undisturbed(device):
        return example_of(code, *_arguments(inputs, device), device, options)


def example_of(
    code: Code,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    device: torch.device,
    options: Mapping[str, Any] | None = None,
) -> Example:
    with undisturbed(device):
        function = code.on(device)
        slots, tensors = _named(function, args, kwargs)
        held = state_of(function)
        state = {_free_name(dotted, tensors, held[dotted]): dotted for dotted in held}
        floats = [name for name, x in tensors.items() if is_inexact(x) and not is_fp8(x.dtype)]
        floats = floats or [name for name, x in tensors.items() if x.itemsize == 1 and x.dtype != torch.bool]
        if not floats:
            raise InvalidInput("the inputs hold no floats and no 8-bit codes. accel.check takes such a call.")
        first = min(floats, key=lambda name: (name in state, not tensors[name].ndim))
        args, kwargs = map_leaves((args, kwargs), Tensor, lambda x: slots[id(x)])
        form = Form(
            (first, *(name for name in tensors if name != first)), args, kwargs, name_of(tensors[first].dtype), state
        )
        form = _with_options(function, form, options or {})
        wanted = [name for name, x in tensors.items() if x.requires_grad]
        return _completed(code, form, {name: _on(x, device) for name, x in tensors.items()}, wanted)


def _with_options(function: Callable[..., Any], form: Form, options: Mapping[str, Any]) -> Form:
    parameters = _signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    positions = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    args, kwargs, listed = list(form.args), dict(form.kwargs), {}
    for name, values in options.items():
        if name in form.operands or not (name in parameters or takes_any):
            raise unknown(
                "option", name, [each for each in parameters if each not in form.operands], "of the reference"
            )
        check_name(name, "an option")
        values = values if isinstance(values, list | tuple | range) else [values]
        if not values:
            raise InvalidInput(f"options[{name!r}] is empty; list the values that the kernel takes.")
        listed[name] = tuple(
            sorted((tuple(x) if isinstance(x, list) else x for x in values), key=lambda x: x is not None)
        )
        if name in positions[: len(args)]:
            args[positions.index(name)] = Slot(name)
        else:
            kwargs[name] = Slot(name)
    return replace(form, args=tuple(args), kwargs=kwargs, options=listed)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # one of torch's own
        return inspect.signature(lambda *input, **options: None)


def _on(x: Tensor, device: torch.device) -> Tensor:
    dtype = torch.float32 if name_of(x.dtype) in absent_dtypes(device) else x.dtype
    return x.detach().to(device, dtype, copy=x.is_inference())  # one made in inference mode can have no gradient


def _arguments(inputs: Any, device: torch.device) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if inputs is None:
        raise InvalidInput(f"a reference needs example arguments: {_USAGE}, as in --inputs file.py:name.")
    if callable(inputs):
        torch.manual_seed(0)
        try:
            with device:
                inputs = inputs()
        except Exception as error:
            raise InvalidInput(f"the function that gives the inputs raised {error!r}.") from error
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if not isinstance(inputs, Tensor | list | tuple):
        raise InvalidInput(f"the inputs are a {type(inputs).__name__}; give {_USAGE}.")
    return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}


def _named(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[int, Slot], dict[str, Tensor]]:
    """Each tensor takes its parameter's name. One that is passed twice is one operand."""
    signature = _signature(function)
    try:
        bound = signature.bind_partial(*args, **kwargs).arguments
    except TypeError as error:
        raise InvalidInput(f"the inputs do not fit the reference's parameters {signature}: {error}.") from None
    slots: dict[int, Slot] = {}
    tensors: dict[str, Tensor] = {}
    for name, value in bound.items():
        for x in (x for x in leaves(value, Tensor) if id(x) not in slots):
            own = next((key for key, each in kwargs.items() if each is x), name)
            slots[id(x)] = Slot(_free_name(own, tensors, x))
    return slots, tensors


def _free_name(wish: str, taken: dict[str, Tensor], tensor: Tensor) -> str:
    """An identifier that no other operand has and that cases do not use. The tensor is entered under it."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or name_of(tensor.dtype) not in NAMES:
        raise InvalidInput(f"{wish} must be a dense tensor that holds values, in {listing(NAMES, 'or')}.")
    stem = re.sub(r"\W", "_", wish).lstrip("_") or "input"
    stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else f"module_{stem}"
    try:
        check_name(stem, "an operand")
    except InvalidInput:
        stem += "_"
    stem += "_" * bool(re.fullmatch(r"out\d*|ndim", stem))  # the outputs' names, and an axis's
    name = next(each for i in range(1, len(taken) + 2) if (each := stem + str(i) * (i > 1)) not in taken)
    taken[name] = tensor
    return name


def _completed(code: Code, form: Form, tensors: dict[str, Tensor], wanted: list[str]) -> Example:
    """With what a run shows: the outputs, the updates in place, and which operands have gradients."""
    copies = {name: x.clone() for name, x in tensors.items()}
    seen = dict(copies)
    with torch.no_grad(), _Watching() as watching:
        outputs = Caller(code, form).outputs(seen)
    storages = {id(x.untyped_storage()) for x in watching.written}
    updated = [name for name, x in copies.items() if id(x.untyped_storage()) in storages or seen[name] is not x]
    held = state_of(code.on(copies[form.operands[0]].device))
    # Other buffers, such as masks and tables, are the module's own affair. So are counters.
    state = {
        name: dotted
        for name, dotted in form.state.items()
        if isinstance(held[dotted], nn.Parameter)
        or (held[dotted].is_floating_point() and (name in updated or dotted.endswith(("running_mean", "running_var"))))
    }
    operands = tuple(name for name in form.operands if name in state or name not in form.state)
    form = replace(form, operands=operands, state=state, outputs=tuple(outputs))
    form = replace(form, updated=tuple(name for name in updated if name in operands))
    if not form.results:
        raise UnusableReference("it returns no tensor, and updates none.")
    for name, y in outputs.items():
        if name_of(y.dtype) not in NAMES:
            raise UnusableReference(f"its {name} has dtype {y.dtype}, which cannot be judged.")
    tensors = {name: tensors[name] for name in operands}
    results = Caller(code, form).results({n: x.clone() if n in form.updated else x for n, x in tensors.items()})
    if not all(_is_alike(results[name], y) for name, y in outputs.items()):
        results = {}
    floats = [name for name in operands if is_inexact(tensors[name]) and not is_fp8(tensors[name].dtype)]
    arguments = [name for name in floats if name not in state]
    candidates = [name for name in wanted if name in state] + ([n for n in wanted if n in arguments] or arguments)
    form = _with_gradients(code, form, tensors, candidates)
    _refuse_kept_graph(code, form, tensors)
    return Example(code, form, tensors, results)


def _refuse_kept_graph(code: Code, form: Form, tensors: Tensors) -> None:
    """After a call with gradients, no result of the next may lead back to that one through an attribute."""
    module = code.on(tensors[form.operands[0]].device)
    attributes = (pair for each in getattr(module, "modules", tuple)() for pair in vars(each).items())
    if kept := [name for name, x in attributes if isinstance(x, Tensor) and x.grad_fn]:
        with torch.enable_grad():
            results = Caller(code, form).results({name: x.clone() for name, x in tensors.items()})
        if any(y.requires_grad for y in results.values()):
            raise UnusableReference(f"it keeps state from call to call in {listing(kept)}. Register it as a buffer.")


def _is_alike(first: Tensor, second: Tensor) -> bool:
    """Up to the order of a sum, which atomic additions change."""
    if first.shape != second.shape or not is_inexact(first):
        return first.shape == second.shape and bool((first != second).sum() <= first.numel() // 100)
    a, b = (as_numbers(x.flatten()[: 1 << 20]).nan_to_num(0.0, 0.0, 0.0) for x in (first, second))
    return not a.numel() or bool((a - b).abs().max() <= torch.finfo(a.dtype).eps ** 0.5 * a.abs().max())


def _with_gradients(code: Code, form: Form, tensors: Tensors, candidates: list[str]) -> Form:
    wanted = {name: tensors[name].detach().requires_grad_() for name in candidates}
    try:
        with torch.enable_grad():
            operands = {**tensors, **wanted}
            results = Caller(code, form).results(operands | {name: operands[name].clone() for name in form.updated})
        roots = {name: y for name, y in results.items() if y.requires_grad and not is_fp8(y.dtype)}
        ones = [torch.ones_like(y) for y in roots.values()]
        gradients = torch.autograd.grad(list(roots.values()), list(wanted.values()), ones, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):  # it has no backward, or none for some of its arguments
        arguments = [name for name in candidates if name not in form.state] if len(candidates) > 1 else []
        lacking = [name for name in arguments if not _with_gradients(code, form, tensors, [name]).gradients]
        kept = [name for name in candidates if name not in lacking]
        return _with_gradients(code, form, tensors, kept) if lacking and kept else form
    reached = {name for name, gradient in zip(wanted, gradients) if gradient is not None}
    return replace(form, gradients=tuple(name for name in form.operands if name in reached), upstream=tuple(roots))
