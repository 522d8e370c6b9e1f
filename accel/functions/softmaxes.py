"""What torch's softmaxes take beyond the operator itself: a `dtype` to cast to, and nested tensors."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.dispatch.routes import dispatch, dispatcher
from accel.functions.nested import packed, ragged_axis
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import find_operator


def softmax_dispatcher(op: str) -> Callable[..., Any]:
    """The public function. As in torch, `dtype` casts the input first, and autocast then leaves it alone."""
    dispatched = dispatcher(op, nested=functools.partial(_on_nested, op))

    @functools.wraps(dispatched)
    def call(input: Any, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        if dtype is None or not isinstance(input, Tensor):
            return dispatched(input, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            from accel.dispatch.compile import call_in_graph

            return call_in_graph(op, input, *args, dtype=dtype, **kwargs)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidInput(f"{op}: dtype={dtype!r} must be None or one of torch's floating-point dtypes.")
        if dtype.itemsize >= torch.float32.itemsize or not torch.amp.is_autocast_available(input.device.type):
            return dispatched(input.to(dtype), *args, **kwargs)
        with torch.autocast(input.device.type, enabled=False):
            return dispatched(input.to(dtype), *args, **kwargs)

    *parameters, backend = inspect.signature(dispatched).parameters.values()
    vars(call)["__signature__"] = inspect.Signature([*parameters, backend.replace(name="dtype"), backend])
    return call


def _on_nested(op: str, arguments: dict[str, Any], backend: str | None) -> Tensor:
    """Rows lie within one sequence. With a single ragged axis, one call serves them all."""
    x, dim = arguments["input"], arguments["dim"]
    if type(dim) is not int or not 0 < abs(dim) < x.dim():
        raise InvalidInput(
            f"{op}: dim={dim!r} must be one of the nested input's dimensions but its batch: 1 to {x.dim() - 1}, "
            "counted from either end."
        )
    dim %= x.dim()

    def along(dense: Tensor, axis: int) -> Tensor:
        return dispatch(find_operator(op), {"input": dense, "dim": axis}, backend)  # type: ignore[no-any-return]

    if x.layout == torch.jagged and (ragged := ragged_axis(x)) != 1:
        swapped = {"input": x.transpose(1, ragged), "dim": {1: ragged, ragged: 1}.get(dim, dim)}
        return _on_nested(op, swapped, backend).transpose(1, ragged)
    if not x.size(0):
        return x.clone()  # type: ignore[no-any-return]
    if (sequences := packed(x)) is None:
        return torch.nested.as_nested_tensor([along(each, dim - 1) for each in x.unbind()])
    if dim > 1:
        return sequences.nested(along(sequences.values, dim - 1))
    places, values = sequences.places(), sequences.values
    padded = values.new_full((x.size(0) * sequences.longest, *values.shape[1:]), -math.inf).index_copy(
        0, places, values
    )
    rows = along(padded.unflatten(0, (x.size(0), sequences.longest)), 1)
    return sequences.nested(rows.flatten(0, 1).index_select(0, places))
