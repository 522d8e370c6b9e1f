"""Matching a module's calls in the model with its namesake's in the reference."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from accel.models.module_calls import ModuleCall, random_like, without_caches
from accel.models.namesakes import Side, some
from accel.models.nests import Path, is_dense, is_object

_PLAIN = bool | int | float | str | None


@dataclass(eq=False)
class Pair:
    """One call on both sides. The tensors that both are given take their values from the reference's run."""

    name: str
    model: nn.Module
    reference: nn.Module
    ours: ModuleCall
    theirs: ModuleCall
    gradients: dict[str, Tensor] | None = None  # of the inputs, once the reference has been run on them alone
    overwritten: list[str] = field(default_factory=list)  # what only the model's module writes to

    def __post_init__(self) -> None:
        ours, firsts = self.ours.inputs, dict[int, Path]()
        # For each path, the first at which the same tensor lies.
        self.shared = {
            path: firsts.setdefault(id(x), path) for path, x in self.theirs.inputs.items() if _fit(x, ours.get(path))
        }
        # A layer that starts at zero passes no gradient back, which would leave the backwards before it untried.
        self.upstream = {
            path: gradient if gradient.any() else random_like(gradient, 0)
            for path, gradient in self.theirs.upstream.items()
        }

    @property
    def unlike(self) -> list[str]:
        """The arguments that each side has in its own way, such as a mask that one attention takes and another not."""
        ours, theirs = self.ours.arguments, self.theirs.arguments
        tensors = [path for path in (*self.theirs.inputs, *self.ours.inputs) if path not in self.shared]
        options = [name for name in (*theirs, *ours) if _differ(ours.get(name), theirs.get(name))]
        return list(dict.fromkeys([*(path.partition(".")[0] for path in tensors), *options]))

    def why_not_alone(self) -> str | None:
        for call in (self.ours, self.theirs):
            for i, (path, x) in enumerate(call.inputs.items()):
                if path not in self.shared and not path.is_in_object and (x.requires_grad or not i):
                    return f"the two are not given the same kind of {path}"
        ours, theirs = self.ours.outputs, self.theirs.outputs
        needed = [*list(without_caches(theirs))[:1], *self.upstream]
        if lacking := [path for path in needed if path not in ours or ours[path].shape != theirs[path].shape]:
            return f"the two do not return the same kind of {some(dict.fromkeys(lacking))}"
        return None


def _fit(x: Tensor, other: Tensor | None) -> bool:
    if other is None or not (is_dense(x) and is_dense(other)):
        return False
    return (x.shape, x.dtype, x.device) == (other.shape, other.dtype, other.device)


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, _PLAIN) and isinstance(second, _PLAIN):
        return first != second
    return type(first) is not type(second) and (is_object(first) or is_object(second))


def match(model: Side, reference: Side, ours: ModuleCall, theirs: ModuleCall) -> tuple[list[Pair], dict[str, str]]:
    """The pairs, each after those of the calls that it makes. And for each other module, why it has none."""
    calls: list[dict[str, list[ModuleCall]]] = [defaultdict(list), defaultdict(list)]
    for found, root in zip(calls, (ours, theirs)):
        for call in root.within():
            found[call.name].append(call)
    pairs: dict[ModuleCall, Pair] = {}
    reasons = {}
    for name in filter(None, dict.fromkeys([*model.modules, *reference.modules])):
        mine, other = calls[0][name], calls[1][name]
        if not (mine or other):
            if name in model.modules and not next(model.modules[name].children(), None):
                reasons[name] = "never called"
        elif name not in reference.modules or name not in model.modules:
            reasons[name] = f"no namesake in the {'reference' if name in model.modules else 'model'}"
        elif len(mine) != len(other):
            reasons[name] = f"called {_times(len(mine))} by the model, and {_times(len(other))} by the reference"
        else:
            made = [Pair(name, model.modules[name], reference.modules[name], *each) for each in zip(mine, other)]
            if reason := next(filter(None, map(Pair.why_not_alone, made)), None):
                reasons[name] = reason
            else:
                pairs |= {pair.theirs: pair for pair in made}
    root_pair = Pair("", model.root, reference.root, ours, theirs)
    return [*(pairs[call] for call in theirs.within() if call in pairs), root_pair], reasons


def _times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count:,} times")
