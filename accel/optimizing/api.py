"""`accel.optimize`."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import nn

from accel.core.text import printable
from accel.optimizing import attention, feed_forward, norms
from accel.optimizing.heads import Head, Owner, heads_of
from accel.optimizing.replacement import Left, Replacement, is_on_gpu
from refimpl.core.errors import InvalidInput

Maker = Callable[[nn.Module], Replacement]

_RECOGNISERS = (attention.recognise, norms.recognise, feed_forward.recognise_gated, feed_forward.recognise_gelu)
# Our backwards overwrite nothing, which takes some room at a step's peak. So many gated layers win that back.
_SAVING_LAYERS = 4
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class Changes:
    """What `optimize` did, by the modules' dotted names.

    Attributes:
        replaced: The operator that each replaced module now runs.
        left: Why each module that looked like one of ours was left alone, wholly or in part.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _set: list[Replacement] = field(default_factory=list, repr=False)
    _note: str = field(default="", repr=False)

    def undo(self) -> None:
        """Give each module its own `forward` back."""
        for each in self._set:
            if vars(each.module).get("forward") is each:
                del each.module.forward
            else:  # another library has wrapped it since, and will go on calling it
                each.run = _declining  # type: ignore[method-assign]
        self._set.clear()
        self._note = "All this has been undone."

    def __str__(self) -> str:
        lines = [f"Replaced {len(self.replaced):,} modules, and left {len(self.left):,}."]
        for verb, table in (("replaced", self.replaced), ("left", self.left)):
            groups = defaultdict(list)
            for name, text in table.items():
                groups[text].append(name or "the model")
            for text, (first, *others) in groups.items():
                lines.append(printable(f"  {verb} {first}{f' and {len(others):,} more' if others else ''}: {text}"))
        return "\n".join(filter(None, [*lines, self._note]))

    def _replace(self, name: str, replacement: Replacement) -> None:
        replacement.module.forward = replacement
        self._set.append(replacement)
        if replacement.what:
            self.replaced[name] = replacement.what
        if replacement.left:
            self.left[name] = replacement.left


def _declining(*args: object, **kwargs: object) -> object:
    return NotImplemented


def optimize(model: nn.Module, *, loss: bool = True) -> Changes:
    """Make a model's norms, gated MLPs, rotary embeddings, attention and final loss run our kernels, in place.

    A layer is recognised by what it computes. On a CPU, and wherever ours is not faster, it runs as before.

    Args:
        model: Any module, on any device. Its parameters are neither read nor changed.
        loss: Whether the last layer and a cross-entropy may be fused, so that the logits are made only on demand.

    Returns:
        What was replaced and what was left. `undo()` restores the model.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")
    changes, verdicts, inside = Changes(), dict[Hashable, Maker | Left | None](), set[nn.Module]()
    for name, module in model.named_modules():
        if module in inside:
            continue
        if (key := _likeness(module)) not in verdicts:
            verdicts[key] = _recognised(module)
        if (verdict := verdicts[key]) and "forward" in vars(module):
            changes.left[name] = _why_taken(module)
        elif isinstance(verdict, Left):
            changes.left[name] = str(verdict)
        elif verdict:
            changes._replace(name, replacement := verdict(module))
            inside.update(getattr(module, child) for child in getattr(replacement, "skipped", ()))
    for layer in [each for each in changes._set if isinstance(each, feed_forward.GatedLayer)][:_SAVING_LAYERS]:
        layer.saves_memory = True
    for name, head, owner in heads_of(model) if loss else ():
        if isinstance(vars(owner).get("forward"), feed_forward.GatedLayer | attention.AttentionLayer):
            continue  # it is only as wide as the vocabulary by chance
        is_shared = isinstance(vars(owner).get("forward"), Owner)
        if taken := [each for each in (head, owner)[: 1 if is_shared else 2] if "forward" in vars(each)]:
            changes.left[name] = _why_taken(taken[0])
            continue
        changes._replace(name, Head(head))
        if not is_shared:
            changes._replace(name, Owner(owner))
    changes._note = _why_idle(model) if changes.replaced else ""
    return changes


def _why_idle(model: nn.Module) -> str:
    """Why no kernel of ours would run, as the model is now."""
    weights = list(model.parameters())
    if weights and not any(map(is_on_gpu, weights)):
        return f"The model is on {weights[0].device}, where each layer runs its own code. Ours need a GPU and Triton."
    if weights and all(x.dtype == torch.float64 for x in weights):
        return "The model is in float64, in which each layer runs its own code."
    return ""


def _recognised(module: nn.Module) -> Maker | Left | None:
    try:
        return next(filter(None, (recognise(module) for recognise in _RECOGNISERS)), None)
    except Left as left:
        return Left(attention.WRITTEN_OUT) if attention.may_be_written_out(module) else left


def _why_taken(module: nn.Module) -> str:
    is_ours = isinstance(module.forward, Replacement)
    return "it has been replaced already" if is_ours else f"something else has replaced {type(module).__name__}.forward"


def _likeness(module: nn.Module) -> Hashable:
    """Modules that have the same need to be tried only once."""
    own = vars(module).items()
    attributes = [(name, _value(x)) for name, x in own if name not in _MODULE_ATTRIBUTES]
    shapes = [
        (name, x.shape) for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    ]
    return type(module), *attributes, *shapes, *((name, _likeness(child)) for name, child in module.named_children())


def _value(x: object) -> Hashable:
    return (type(x), x) if type(x) in _PLAIN else tuple(map(_value, x)) if type(x) is tuple else id(x)


_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
