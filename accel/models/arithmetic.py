"""Roughly how much arithmetic one call of a torch function does, so that an audit can say what share it has judged."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from accel.core import private_torch

# These copy, cast or make tensors, and compute nothing. Views are known by their memory.
_MOVES = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "clone", "contiguous", "copy"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "reshape", "flatten", "repeat", "repeat_interleave"),
    *("tile", "roll", "flip", "pad", "getitem", "setitem", "embedding", "gather", "index_select", "index_copy"),
    *("fill", "zero", "requires_grad", "detach", "get", "set", "deepcopy", "tril", "triu"),
}
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}
_PRODUCTS = re.compile(r"r?matmul|(b?add)?b?m[mv]|dot|linear")


def arithmetic_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """Two for each term of a product, and otherwise one for each element. 0 for a call that computes nothing."""
    word, operands, results = name.strip("_"), _floats((args, kwargs)), _floats(result)
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    if word in _MOVES or word.endswith("_like") or word.startswith("new_") or not operands:
        return 0
    if not is_in_place and all(
        any(private_torch.base_of(out) is private_torch.base_of(x) for x in operands) for out in results
    ):
        return 0
    elements = max(sum(x.numel() for x in results), *(x.numel() for x in operands))
    try:
        return _in_products(word, args, operands, results) or elements
    except (IndexError, RuntimeError):  # operands in another order, or nested ones
        return elements


def _in_products(word: str, args: Sequence[Any], operands: list[Tensor], results: list[Tensor]) -> int:
    if _PRODUCTS.fullmatch(word):
        left = operands[1] if word.startswith(("add", "badd")) or word == "rmatmul" else operands[0]
        return 2 * results[0].numel() * left.shape[-1]
    if word == "scaled_dot_product_attention":
        query, key, value = operands[:3]
        return 2 * results[0].shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if word.startswith("conv"):
        return 2 * (operands[0] if "transpose" in word else results[0]).numel() * operands[1].shape[1:].numel()
    if word == "einsum" and isinstance(args[0], str) and len(operands) > 1:
        subscripts = (each.strip().replace("...", "") for each in args[0].partition("->")[0].split(","))
        sizes = {axis: n for each, x in zip(subscripts, operands) for axis, n in zip(each[::-1], x.shape[::-1])}
        summed = (size for axis, size in sizes.items() if axis not in args[0].partition("->")[2])
        return 2 * results[0].numel() * math.prod(summed)
    return 0


def _floats(tree: Any) -> list[Tensor]:
    if isinstance(tree, list | tuple | dict):
        return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in _floats(part)]
    return [tree] if isinstance(tree, Tensor) and (tree.is_floating_point() or tree.is_complex()) else []
