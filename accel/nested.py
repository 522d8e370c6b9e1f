"""Calls on nested tensors, rewritten as calls on dense ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel.dispatch import dispatch
from refimpl.errors import InvalidInput
from refimpl.operators import find_operator

_TOKENS = ("query", "key", "value")


def attention_by_sequence(arguments: dict[str, Any], backend: str | None) -> Any:
    """(B, H, ragged, E) operands: attention within each sequence."""
    operator = find_operator("sdpa")
    _require_nested(operator.name, arguments, _TOKENS, 4, "attn_mask")
    query = arguments["query"]
    results = [
        dispatch(operator, arguments | dict(zip(_TOKENS, sequence)), backend)
        for sequence in zip(*(arguments[name].unbind() for name in _TOKENS))
    ]
    if arguments["return_lse"]:
        return tuple(_nested_like(query, parts, ragged=1) for parts in zip(*results))
    return _nested_like(query, results, ragged=1)


def layer_on_padded(arguments: dict[str, Any], backend: str | None) -> tuple[Tensor, Tensor | None]:
    """(B, ragged, D) tokens. The output is nested; the weights are dense, with zeros in the padding."""
    operator = find_operator("multi_head_attention")
    _require_nested(operator.name, arguments, _TOKENS, 3, "mask", "lengths")
    padded = {name: _padded(arguments[name]) for name in _TOKENS}
    lengths = padded["query"][1]
    if any(each != lengths for _, each in padded.values()):
        seen = ", ".join(f"{name} has lengths {each}" for name, (_, each) in padded.items())
        raise InvalidInput(f"{operator.name}: {seen}; they must be equal.")
    dense = {name: tokens for name, (tokens, _) in padded.items()}
    counts = torch.tensor(lengths, device=dense["query"].device)
    out, weights = dispatch(operator, arguments | dense | {"lengths": counts}, backend)
    if weights is not None:
        real = torch.arange(out.shape[1], device=out.device) < counts[:, None]
        both = real[:, :, None] & real[:, None, :]
        weights = weights.masked_fill(~(both if weights.ndim == 3 else both[:, None]), 0)
    return _nested_like(arguments["query"], [rows[:length] for rows, length in zip(out, lengths)], ragged=0), weights


def transform_on_padded(arguments: dict[str, Any], backend: str | None) -> Any:
    """(B, ragged, 3·D) tokens. As in PyTorch the results are dense, and their padding means nothing."""
    operator = find_operator("transform_bias_rescale_qkv")
    _require_nested(operator.name, arguments, ("qkv",), 3, "lengths")
    qkv, lengths = _padded(arguments["qkv"])
    return dispatch(operator, arguments | {"qkv": qkv, "lengths": torch.tensor(lengths, device=qkv.device)}, backend)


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


def _padded(nested: Tensor) -> tuple[Tensor, list[int]]:
    sequences = list(nested.unbind())
    return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True), [len(each) for each in sequences]


def _nested_like(like: Any, sequences: Sequence[Tensor], ragged: int) -> Tensor:
    """Sequences whose lengths lie along `ragged`. Sharing `like`'s offsets lets the two be added."""
    if like.layout != torch.jagged:
        return torch.nested.as_nested_tensor(list(sequences))
    values = torch.cat([each.transpose(0, ragged) for each in sequences])
    offsets = like.offsets()
    if like.lengths() is not None:  # a view with holes
        offsets = torch.nn.functional.pad(like.lengths().cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, ragged + 1)
