"""What kind of arithmetic one step of a tape does, and how much."""

import math

import torch

from accel.reference import rules
from accel.reference.tape import Place, Step
from accel.reference.trees import leaves


def is_unordered(step: Step) -> bool:
    """Whether it is a `topk` that need not sort."""
    return step.name == "topk" and step.args[4:] == (False,)


def addend_of(step: Step) -> int | None:
    position = rules.PRODUCTS.get(step.name, ((), None))[1]
    return position if position is not None and step.args[position] is not None else None


def is_exact(step: Step) -> bool:
    """A scalar that it writes, such as a clamp's limit, must fit the type."""
    if step.name in ("abs", "sgn") and step.operands[0].dtype.is_complex:  # these take a square root
        return False
    if torch.Tag.inplace_view in step.operator.tags:
        return True
    if step.name == "mul" and type(factor := step.args[-1]) in (int, float) and abs(math.frexp(factor)[0]) == 0.5:
        return True
    dtype = next(x.dtype for x in step.results if x.is_real)
    scalars = leaves((step.args, step.kwargs), float)
    is_sum = "reduce" in step.kwargs
    return step.name in rules.EXACT and not is_sum and all(torch.tensor(x, dtype=dtype).item() == x for x in scalars)


def is_summing(step: Step) -> bool:
    return torch.Tag.pointwise not in step.operator.tags


def terms_of(step: Step) -> int:
    """At most how many numbers go into one element of a result."""
    if not is_summing(step):
        return 1
    operands, results = [x for x in step.operands if x.is_real], [x for x in step.results if x.is_real]
    if step.name.startswith("convolution"):
        first: Place = step.args[0]
        weight: Place = step.args[2 if step.name.endswith("backward") else 1]
        across = weight.size // max(min(weight.shape[:2]), 1)
        return max(across, first.size // max(first.shape[1], 1) * step.name.endswith("backward"))
    if step.name in rules.PRODUCTS:
        return int(step.args[rules.PRODUCTS[step.name][0][0]].shape[-1])
    largest = max((x.size for x in operands), default=1)
    fewest = min((x.size for x in results if x.size), default=1)
    return max(largest // fewest, *(size for x in operands for size in x.shape), 1)
