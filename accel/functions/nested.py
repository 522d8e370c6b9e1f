"""Calls on nested tensors, rewritten as calls on their sequences end to end, without waiting for the device."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel.backends.custom_operators import needs_autograd
from accel.backends.multi_head_layer import linear, project
from accel.core import private_torch
from accel.core.devices import kept_on_device
from accel.dispatch.registry import BUILT_IN, load_all, registered
from accel.dispatch.routes import dispatch, dispatcher
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, find_operator

_TOKENS = ("query", "key", "value")
_WEIGHTS = ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias")
_VARLEN = dispatcher("varlen_attention")


class Packed(NamedTuple):
    """A nested tensor that is ragged along its second axis."""

    values: Tensor  # (all tokens, …)
    starts: Tensor  # B + 1 boundaries, on the values' device
    longest: int
    sizes: Tensor | None  # in the strided layout, each sequence's shape, on the CPU
    whole: Any = None  # and the contiguous nested tensor

    def has_lengths_of(self, other: "Packed") -> bool:
        if self.sizes is not None and other.sizes is not None:
            return torch.equal(self.sizes[:, 0], other.sizes[:, 0])
        return self.starts is other.starts or torch.equal(self.starts, other.starts)

    def nested(self, values: Tensor) -> Tensor:
        """Other values, in the same sequences. Sharing the boundaries lets the two be added."""
        if self.sizes is None:
            return torch.nested.nested_tensor_from_jagged(values, self.starts, max_seqlen=self.longest)
        if values.shape == self.values.shape:
            return private_torch.strided_nested(values, self.sizes, self.whole)
        sizes = torch.cat([self.sizes[:, :1], torch.tensor(values.shape[1:]).expand(len(self.sizes), -1)], 1)
        return private_torch.strided_nested(values, sizes, None)

    def places(self) -> Tensor:
        """Each token's row among the B · longest of a padded batch."""
        tokens = torch.arange(len(self.values), device=self.values.device)
        sequence = torch.searchsorted(self.starts[1:], tokens, right=True)
        return tokens - self.starts[sequence] + sequence * self.longest

    def padded(self, places: Tensor) -> Tensor:
        batch = len(self.starts) - 1
        zeros = self.values.new_zeros(batch * self.longest, *self.values.shape[1:])
        return zeros.index_copy_(0, places, self.values).view(batch, self.longest, *zeros.shape[1:])


def ragged_axis(jagged: Tensor) -> int:
    return next(
        axis for axis, size in enumerate(jagged.shape) if isinstance(size, torch.SymInt) and size.node.is_nested_int()
    )


def packed(nested: Any) -> Packed | None:
    """None if it is ragged along some other axis, or holds no sequence."""
    if nested.layout == torch.jagged:
        if ragged_axis(nested) != 1:
            return None
        if nested.lengths() is not None:  # a view with holes
            nested = torch.nested.as_nested_tensor(list(nested.unbind()), layout=torch.jagged)
        return (
            Packed(nested.values(), nested.offsets(), private_torch.longest_sequence(nested), None)
            if nested.size(0)
            else None
        )
    sizes = private_torch.nested_sizes(nested)
    lengths, *others = sizes.T.tolist() if nested.size(0) else [[]]
    if not lengths or any(min(axis) != max(axis) for axis in others):
        return None
    dense, starts = nested.contiguous(), (0, *itertools.accumulate(lengths))
    flat, shape = dense.values(), torch.Size([starts[-1], *(axis[0] for axis in others)])
    values = (flat if flat.numel() == shape.numel() else flat[: shape.numel()]).view(shape)
    return Packed(values, _boundaries(starts, flat.device), max(lengths), sizes, dense)


@kept_on_device
def _boundaries(starts: tuple[int, ...], device: torch.device) -> Tensor:
    """Every layer of a model meets the same ones."""
    return torch.from_numpy(np.array(starts, np.int32)).to(device, non_blocking=True)


def attention_by_sequence(arguments: dict[str, Any], backend: str | None) -> Any:
    """(B, H, ragged, E) operands: attention within each sequence. Self-attention is one packed call."""
    operator = find_operator("sdpa")
    _require_nested(operator.name, arguments, _TOKENS, 4, "attn_mask")
    q, k, v = (_packed(operator.name, name, arguments[name].transpose(1, 2), "third") for name in _TOKENS)
    left, right = arguments["window_size"]
    if (
        _is_built_in(operator, backend)
        and (arguments["dropout_p"], arguments["softcap"], arguments["return_lse"]) == (0, None, False)
        and k.values.shape == v.values.shape
        and (q.values.shape == k.values.shape or arguments["enable_gqa"])
        and all(map(q.has_lengths_of, (k, v)))
    ):
        options = {name: arguments[name] for name in ("scale", "enable_gqa")}
        options["window_size"] = left, 0 if arguments["is_causal"] else right
        return q.nested(_attend_packed((q.values, k.values, v.values), q, backend, **options)).transpose(1, 2)
    results = [
        dispatch(operator, arguments | dict(zip(_TOKENS, sequence)), backend)
        for sequence in zip(*(arguments[name].unbind() for name in _TOKENS))
    ]
    outputs = zip(*results) if arguments["return_lse"] else [results]
    joined = [_joined(q, parts) for parts in outputs]
    return tuple(joined) if arguments["return_lse"] else joined[0]


def _joined(like: Packed, sequences: Sequence[Tensor]) -> Tensor:
    """(H, length, …) results as one nested tensor."""
    return like.nested(torch.cat([each.transpose(0, 1) for each in sequences])).transpose(1, 2)


def layer_on_padded(arguments: dict[str, Any], backend: str | None) -> tuple[Tensor, Tensor | None]:
    """(B, ragged, D) tokens. The output is nested; the weights are dense, with zeros in the padding.

    Without weights the built-in backends need no padding.
    """
    operator = find_operator("multi_head_attention")
    _require_nested(operator.name, arguments, _TOKENS, 3, "mask", "lengths")
    names = _TOKENS[:1] if arguments["query"] is arguments["key"] is arguments["value"] else _TOKENS
    first, *others = tokens = [_packed(operator.name, name, arguments[name], "second") for name in names]
    if not all(map(first.has_lengths_of, others)):
        seen = ", ".join(f"{name} has lengths {each.starts.diff().tolist()}" for name, each in zip(names, tokens))
        raise InvalidInput(f"{operator.name}: {seen}; they must be equal.")
    if arguments["need_weights"] is False and _is_built_in(operator, backend) and _is_plain(tokens, arguments):
        weight, bias, *output = (arguments[name] for name in _WEIGHTS)
        heads = _attend_packed(project([x.values for x in tokens], weight, bias, arguments["num_head"]), first, backend)
        return _projected(first, heads.flatten(1), *output), None
    places, counts = first.places(), first.starts.diff()
    dense = dict(zip(_TOKENS, [each.padded(places) for each in tokens] * 3))
    out, weights = dispatch(operator, arguments | dense | {"lengths": counts}, backend)
    if weights is not None:
        padding = torch.arange(first.longest, device=out.device) >= counts[:, None]
        either = padding[:, :, None] | padding[:, None, :]
        weights = weights.masked_fill(either if weights.ndim == 3 else either[:, None], 0)
    return first.nested(out.flatten(0, 1).index_select(0, places)), weights


def _projected(like: Packed, heads: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Making values into a strided nested tensor takes longer than a small layer runs. Writing into one does not."""
    if like.whole is None or heads.is_cpu or needs_autograd(heads, weight, bias):
        return like.nested(linear(heads, weight, bias))
    out = torch.empty_like(like.whole)
    torch.addmm(bias, heads, weight.T, out=out.values()[: heads.numel()].view(heads.shape))
    return out


def _is_plain(tokens: Sequence[Packed], arguments: dict[str, Any]) -> bool:
    """Whether the call is valid, and needs no cast. The padded one says what is wrong with any other."""
    x, size, heads = tokens[0].values, arguments["embed_dim"], arguments["num_head"]
    if type(size) is not int or type(heads) is not int or min(size, heads) < 1 or size % heads:
        return False
    tensors = [*(each.values for each in tokens), *(arguments[name] for name in _WEIGHTS)]
    shapes = [*[(len(x), size)] * len(tokens), (3 * size, size), (3 * size,), (size, size), (size,)]
    return (
        x.is_floating_point()
        and not (torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type))
        and all(
            isinstance(each, Tensor) and (each.shape, each.dtype, each.device) == (shape, x.dtype, x.device)
            for each, shape in zip(tensors, shapes)
        )
    )


def transform_on_padded(arguments: dict[str, Any], backend: str | None) -> Any:
    """(B, ragged, 3·D) tokens. As in PyTorch the results are dense, and their padding means nothing."""
    operator = find_operator("transform_bias_rescale_qkv")
    _require_nested(operator.name, arguments, ("qkv",), 3, "lengths")
    qkv = _packed(operator.name, "qkv", arguments["qkv"], "second")
    return dispatch(operator, arguments | {"qkv": qkv.padded(qkv.places()), "lengths": qkv.starts.diff()}, backend)


def _attend_packed(operands: Sequence[Tensor], like: Packed, backend: str | None, **options: Any) -> Any:
    return _VARLEN(*operands, like.starts, like.starts, like.longest, like.longest, backend=backend, **options)


def _is_built_in(operator: Operator, backend: str | None) -> bool:
    """Whether a built-in backend gets the call, and so may make it from its other kernels."""
    if backend is not None:
        return backend in BUILT_IN
    load_all()
    return all(each.backend in BUILT_IN or each.priority is None for each in registered() if each.operator is operator)


def _require_nested(op: str, arguments: dict[str, Any], names: Sequence[str], ndim: int, *absent: str) -> None:
    for name in names:
        tensor = arguments[name]
        if (
            not getattr(tensor, "is_nested", False)
            or tensor.dim() != ndim
            or tensor.size(0) != arguments[names[0]].size(0)
        ):
            raise InvalidInput(
                f"{op}: {name} must be a nested tensor of {ndim} dimensions, with {names[0]}'s batch size."
            )
    for name in absent:
        if arguments[name] is not None:
            raise InvalidInput(f"{op}: {name} must be None when {names[0]} is nested.")


def _packed(op: str, name: str, nested: Tensor, axis: str) -> Packed:
    if (result := packed(nested)) is None:
        raise InvalidInput(f"{op}: {name} must hold at least one sequence, and be ragged along its {axis} axis alone.")
    return result
