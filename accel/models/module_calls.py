"""One real run of a model, with what each submodule was given and returned, and the gradient that came back to it."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accel.core import private_modules, private_torch
from accel.core.placement import is_inexact
from accel.models.gradients import reached
from accel.models.namesakes import Side
from accel.models.nests import Path, is_dense, map_tensors, snapshot, tensors_in
from refimpl.core.errors import InvalidInput

OUT = "out"
# A loss's upstream gradient. It is 1/2 when two steps are accumulated, and 1 would hide a kernel that ignores it.
_OF_LOSS = 0.5


@dataclass(eq=False)
class ModuleCall:
    name: str
    arguments: dict[str, Any]  # by name, those that were given by position first
    positional: int
    autocast: torch.dtype | None
    has_grad: bool
    result: Any = None
    upstream: dict[Path, Tensor] = field(default_factory=dict)
    inner: list["ModuleCall"] = field(default_factory=list)

    @functools.cached_property
    def inputs(self) -> dict[Path, Tensor]:
        return tensors_in(self.arguments)

    @functools.cached_property
    def outputs(self) -> dict[Path, Tensor]:
        return outputs_of(self.result)

    def split(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        items = list(arguments.items())
        return tuple(x for _, x in items[: self.positional]), dict(items[self.positional :])

    def within(self) -> Iterator["ModuleCall"]:
        """The calls that it made, at any depth, each after those that it made itself."""
        for call in self.inner:
            yield from call.within()
            yield call


def outputs_of(result: Any) -> dict[Path, Tensor]:
    """A tuple's first tensor is named as a lone tensor is, since a fused module often leaves out the others."""
    return {output_name(path): x for path, x in tensors_in(result, OUT).items()}


def output_name(path: Path) -> Path:
    return Path(OUT) if path == f"{OUT}.0" else path


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names that this module gives its parameters."""
    try:
        parameters = list(
            inspect.signature(getattr(module, private_modules.COMPILED_CHILD, module).forward).parameters.values()
        )
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    free = (names[i] if i < len(names) and names[i] not in (*kwargs, OUT) else f"argument{i}" for i in range(len(args)))
    return dict(zip(free, args)) | dict(kwargs)


class Recording:
    """It diverts the modules' calls, so it is made within a block that undoes that."""

    def __init__(self, side: Side, reference: Side, device: torch.device) -> None:
        self.side, self.reference, self.device = side, reference, device
        self._stack = [ModuleCall("", {}, 0, None, False)]
        self._snapshots: dict[tuple[int, int | None], tuple[Tensor, Tensor]] = {}
        self._result: Any = None
        for name, module in side.modules.items():
            private_modules.divert_calls(module, functools.partial(self._record, name))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModuleCall:
        self._result = self.side.root(*args, **kwargs)
        self._snapshots.clear()
        return self._stack.pop().inner[0]

    def _record(self, name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._stack:  # a checkpointed forward, repeated in the backward
            return run(*args, **kwargs)
        arguments = named_arguments(self.reference.modules.get(name, self.side.modules[name]), args, kwargs)
        kind = self.device.type
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        cast = torch.get_autocast_dtype(kind) if is_cast else None
        call = ModuleCall(name, map_tensors(arguments, self._snapshot), len(args), cast, torch.is_grad_enabled())
        self._stack.append(call)
        try:
            result = run(*args, **kwargs)
        finally:
            self._stack.pop()
        self._stack[-1].inner.append(call)
        call.result = map_tensors(result, self._snapshot)
        if sum(y.grad_fn is not None for y in without_caches(outputs_of(result)).values()) > 1:
            # One output may be computed from another, as a loss is from logits. A view gets only the caller's gradient.
            result = map_tensors(result, lambda _, y: y.view_as(y) if y.grad_fn and is_dense(y) else y, objects=False)
        for path, y in without_caches(outputs_of(result)).items():
            if y.grad_fn is not None:
                y.register_hook(functools.partial(_keep, call, path))
        return result

    def _snapshot(self, path: Path, x: Tensor) -> Tensor:
        """A cache goes to every layer, so a tensor that is as it was is copied only once."""
        key = id(x), None if x.is_inference() else private_torch.version_of(x)
        if key not in self._snapshots:
            self._snapshots[key] = x, snapshot(x)
        return self._snapshots[key][1]

    def backward(self, upstream: Mapping[Path, Tensor]) -> None:
        """No `.grad` is written."""
        outputs = outputs_of(self._result)
        roots = [path for path in upstream if outputs[path].requires_grad]
        leaves = [node.variable for node in reached([outputs[path] for path in roots]) if hasattr(node, "variable")]
        if leaves:
            gradients = [upstream[path].clone() for path in roots]
            torch.autograd.grad([outputs[path] for path in roots], leaves, gradients, allow_unused=True)

    def custom_functions(self) -> set[str]:
        """The names of the `autograd.Function`s that it ran, other than torch's."""
        nodes = reached(list(outputs_of(self._result).values()))
        kinds = {type(node) for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)}
        names = {kind.__name__.removesuffix("Backward") for kind in kinds}
        if "CheckpointFunction" in names:
            raise InvalidInput(
                f"the {self.side.role} has a reentrant checkpoint, whose gradients can only be had in `.grad`. "
                "Give it use_reentrant=False, or turn checkpointing off."
            )
        return names - {"BackwardHookFunction"}


def without_caches(outputs: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """Tensors in an object are taken for a cache, unless they are all that there is."""
    return {path: y for path, y in outputs.items() if not path.is_in_object} or outputs


def _keep(call: ModuleCall, path: Path, gradient: Tensor | None) -> None:
    if gradient is not None:
        call.upstream[path] = snapshot(gradient)


def first_upstream(ours: ModuleCall, theirs: ModuleCall) -> dict[Path, Tensor]:
    """For a loss, if the models return one. Else a random gradient for each output that both have."""
    common = {path: y for path, y in without_caches(theirs.outputs).items() if path in ours.outputs and y.requires_grad}
    for path in common:
        if common[path].numel() == 1 and (path == next(iter(common)) or path == f"{OUT}.loss"):
            return {path: torch.full_like(common[path].detach(), _OF_LOSS)}
    return {path: random_like(y, seed) for seed, (path, y) in enumerate(common.items()) if is_inexact(y)}


def random_like(y: Tensor, seed: int) -> Tensor:
    dtype = torch.complex64 if y.is_complex() else torch.float32
    values = torch.randn(y.shape, dtype=dtype, device="cpu", generator=torch.Generator().manual_seed(seed))
    return values.to(y.device, y.dtype)
