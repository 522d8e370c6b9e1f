"""Where an aten call's truth comes from, so that it never comes from the kernel that is on trial.

As a rule it is the same operator in float64 on the CPU. A fused operator is held to a built-in operator's formula, or
to torch's own unfused one.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from accel.reference.replaying import widest
from accel.reference.tape import name_of_operator, written_by
from accel.reference.trees import leaves, map_leaves
from refimpl.core.operators import UPSTREAM, Operator, find_operator, is_known

_ATTENTION = re.compile(
    r"scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_for_cpu|_overrideable)?(_backward)?"
)
_FUSED = re.compile(r"attention|rnn|lstm_mps|transformer_encoder|^(cudnn|miopen|mkldnn|mps)_")
_FACTORING = re.compile(r"linalg_(svd|eig\w*|qr|lu|\w+_factor_ex|lstsq|det|slogdet|solve_ex)|geqrf")
_LIBRARY_NORMS = ("cudnn_batch_norm", "miopen_batch_norm")
_RENAMED = {"grad_out": UPSTREAM, "attn_bias": "attn_mask"}
# These return values and their indices. Among ties any index is right, so the values at the indices are judged.
_CHOOSING = {"sort", "topk", "max", "min", "median", "nanmedian", "kthvalue", "mode", "cummax", "cummin"}

Results = list[Tensor | None]


def as_built_in(operator: Any, arguments: Mapping[str, Any]) -> tuple[Operator, dict[str, Any]] | None:
    """The built-in operator that this call is one of, and its arguments."""
    name = name_of_operator(operator)
    if found := _ATTENTION.fullmatch(name):
        built_in = find_operator("scaled_dot_product_attention")
        built_in = built_in.backward if found[3] else built_in
        given = {_RENAMED.get(key, key): x for key, x in arguments.items()}
        query, key = given["query"], given["key"]
        # CUDA's flash kernel, called directly, aligns a causal mask at the bottom right.
        is_other = given["is_causal"] and query.shape[-2] != key.shape[-2] and (found[1], found[2]) == ("flash", None)
        if given["dropout_p"] or is_other:
            return None
        given = {key: x for key, x in given.items() if key in built_in.signature.parameters}
        return built_in, built_in.bind((), given | {"enable_gqa": query.shape[-3] != key.shape[-3]})
    name = "matmul" if name in ("mm", "bmm") else name
    if not is_known(name) or (built_in := find_operator(name)).origin or private_torch.written_arguments(operator):
        return None
    renamed = {"self": built_in.spec.first} | ({"mat2": "other"} if name == "matmul" else {})
    given = {renamed.get(key, key): x for key, x in arguments.items()}
    given = {key: x for key, x in given.items() if key in built_in.signature.parameters or x is not False}
    is_whole = set(built_in.required) <= given.keys() <= built_in.signature.parameters.keys()
    return (built_in, built_in.bind((), given)) if is_whole and built_in.spec.torch_functions else None


def why_no_truth(operator: Any) -> str | None:
    name = name_of_operator(operator)
    if operator.namespace != "aten":
        return "it is no operator of torch's, and no kernel that is registered"
    if _FUSED.search(name) and not name.startswith(_LIBRARY_NORMS):
        return "it is fused, and has no truth but its own"
    if _FACTORING.fullmatch(name):
        return "it returns factors or pivots, which are not unique"
    return "it is random" if torch.Tag.nondeterministic_seeded in operator.tags else None


def call(operator: Any, arguments: Mapping[str, Any]) -> Any:
    return operator(*(split := private_torch.split_arguments(operator, arguments))[0], **split[1])


def unfused(operator: Any, arguments: Mapping[str, Any]) -> Results:
    """What the operator returns, without a vendor's library."""
    name, aten = name_of_operator(operator), torch.ops.aten
    if name in _LIBRARY_NORMS:
        return list(aten.native_batch_norm(*arguments.values()))
    if name.startswith(_LIBRARY_NORMS):
        x, upstream, *statistics, eps = list(arguments.values())[:8]
        return list(aten.native_batch_norm_backward(upstream, x, *statistics, True, eps, [True] * 3))
    if arguments.get("half_to_float"):
        arguments = {**arguments, "self": arguments["self"].float(), "half_to_float": False}
    returned = call(operator, arguments)
    return [
        x if isinstance(x, Tensor) else None for x in (returned if isinstance(returned, list | tuple) else [returned])
    ]


def with_stored_scalars(operator: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A comparison with a number is made in the tensor's dtype, so bfloat16's 0.1 equals 0.1."""
    first = next(leaves(arguments, Tensor))
    if name_of_operator(operator) not in ("eq", "ne", "lt", "le", "gt", "ge") or not first.is_floating_point():
        return dict(arguments)
    other = arguments["other"]
    if isinstance(other, Tensor):
        return {**arguments, "other": other.to(first.dtype) if first.ndim and not other.ndim else other}
    return {**arguments, "other": torch.tensor(other, dtype=first.dtype).item()}


def without_ties(operator: Any, arguments: Mapping[str, Any], results: Results) -> Results:
    name = name_of_operator(operator)
    if len(results) != 2 or (indices := results[1]) is None or (values := results[0]) is None or not indices.ndim:
        return results
    x = arguments.get("self")
    if name in _CHOOSING and x is not None and "dim" in arguments and not arguments.get("stable"):
        dim = arguments["dim"]
        places = (indices if indices.ndim == x.ndim else indices.unsqueeze(dim)).clamp(0, x.shape[dim] - 1)
        found = [values, x.gather(dim, places).view(indices.shape)]
        return [each.sort(dim)[0] for each in found] if arguments.get("sorted") is False else [*found]
    return results


class _Float64:
    """`in_float64.mm.default` is that operator as a reference, for `accel replay`."""

    def __init__(self, operator: Any) -> None:
        self._operator, self.__name__ = operator, str(operator)

    def __getattr__(self, name: str) -> "_Float64":
        if name.startswith("__") or name in ("forward", "_operator"):
            raise AttributeError(name)
        return _Float64(getattr(self._operator, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return reference_for, (str(self._operator),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The operator itself shows what dtypes the results have."""
        operator = self._operator
        copies = map_leaves((args, kwargs), Tensor, Tensor.clone)
        like = operator(*copies[0], **copies[1])
        wide = map_leaves(
            map_leaves((args, kwargs), torch.dtype, widest), Tensor, lambda x: x.to(widest(x.dtype), copy=True)
        )
        truths = unfused(operator, private_torch.named_arguments(operator, *wide))
        for x, truth in zip(written_by(operator, args, kwargs), written_by(operator, *wide)):
            x.copy_(truth)
        return _stored(truths, like) if isinstance(like, list | tuple) else _stored(truths, [like])[0]


def _stored(truths: Results, like: Sequence[Any]) -> tuple[Any, ...]:
    pairs = zip([*truths, *[None] * len(like)], like)
    return tuple(y if x is None or y is None or x.shape != y.shape else x.to(y.dtype) for x, y in pairs)


in_float64 = _Float64(torch.ops.aten)


def reference_for(name: str) -> Any:
    """`name` is such as `aten.mm.default`."""
    found = in_float64
    for part in name.split(".")[1:]:
        found = getattr(found, part)
    return found
