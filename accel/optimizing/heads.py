"""A language model's last layer, and the module that takes a loss from it."""

import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from accel.core import private_modules, private_torch
from accel.core.devices import FEW_ELEMENTS
from accel.core.private_modules import has_hooks
from accel.optimizing.logits import Logits, made_unless_spent, unmade_logits
from accel.optimizing.replacement import Replacement, lone_input, suits_kernels

_MAY_WAIT: contextvars.ContextVar[bool] = contextvars.ContextVar("logits may wait", default=False)
FEWEST_LOGITS = 16 * FEW_ELEMENTS


class Head(Replacement):
    what = "linear_cross_entropy, when the model takes that loss in training"

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x, layer = lone_input(args, kwargs, 0), self.module
        if (
            x is None
            or not (_MAY_WAIT.get() and torch.is_grad_enabled())
            or has_hooks(layer)
            or not private_torch.tensor_without_memory
        ):
            return NotImplemented
        operands: list[Any] = [each for each in (x, layer.weight, layer.bias) if each is not None]
        if not suits_kernels(*operands) or x.shape[:-1].numel() * len(operands[1]) < FEWEST_LOGITS:
            return NotImplemented
        if torch.is_autocast_enabled(x.device.type):
            operands = [each.to(torch.get_autocast_dtype(x.device.type)) for each in operands]
        if len({each.dtype for each in operands}) > 1 or x.shape[-1:] != operands[1].shape[1:]:
            return NotImplemented
        return unmade_logits(*operands)


class Owner(Replacement):
    """While it runs, its head's logits may wait. No sharding wrapper lies between the two, so the weights are whole."""

    what = ""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return NotImplemented
        token = _MAY_WAIT.set(True)
        try:
            result = self.original(*args, **kwargs)
        finally:
            _MAY_WAIT.reset(token)
        found = (x for x in private_modules.leaves_of_containers(result) if isinstance(x, Logits))
        if all(made_unless_spent(x) is x for x in found):  # the containers then stay the very ones
            return result
        return private_modules.map_containers(Logits, made_unless_spent, result)


def heads_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Each linear layer that has a result for every word of an embedding: its name, itself and its owner.

    Positions have an embedding too. So only the largest counts, except for the model's own or last linear layers.
    """
    words = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    layers = [(name, x) for name, x in model.named_modules() if name and type(x).forward is nn.Linear.forward]
    for name, module in layers:
        if module.out_features in (words if "." not in name or module is layers[-1][1] else [max(words, default=None)]):
            yield name, module, model.get_submodule(name.rpartition(".")[0])
