"""No bound grows unnoticed. A test that moves a result by twice its bound passes however wide that is."""

import numpy as np
import pytest

from refimpl.cases.build import build
from refimpl.cases.constraints import settle
from refimpl.cases.space import Space
from refimpl.core.dtypes import format_of, round_to
from refimpl.core.limits import Limits
from refimpl.core.operators import all_operators, find_operator
from refimpl.verdict.answer_key import AnswerKey

# On the operator's plain case: the mean bound over the mean magnitude, in units of the dtype's roundoff. Each pair is
# for the widest output and the widest gradient, first in float32 and then in the 16-bit types. Storing a result costs
# 0.7. Lower an entry when a bound gets sharper. Raise one only for an honest kernel that needs it.
WIDTHS = {
    "add_rms_norm": [(34, 52), (2.7, 2.3)],
    "addmm": [(191, 170), (0.7, 0.8)],
    "baddbmm": [(205, 173), (0.7, 0.8)],
    "binary_cross_entropy": [(16, 22), (0.7, 0.7)],
    "binary_cross_entropy_with_logits": [(20, 25), (0.7, 0.7)],
    "cross_entropy": [(20, 73), (0.82, 0.75)],
    "embedding": [(0, 10), (0, 0.77)],
    "fft": [(8900, 17500)],
    "fused_adagrad": [(7.6, 0), (0.7, 0)],
    "fused_adam": [(82, 0), (0.7, 0)],
    "fused_adamw": [(83, 0), (0.7, 0)],
    "geglu": [(15, 18), (0.71, 0.74)],
    "gelu": [(16, 19), (0.7, 0.7)],
    "grouped_mm": [(209, 173), (0.74, 0.75)],
    "int4_matmul": [(5240, 0), (32, 0)],
    "layer_norm": [(98, 208), (0.72, 0.75)],
    "leaky_relu": [(0.7, 0.7), (0.7, 0.7)],
    "linear": [(199, 165), (0.75, 0.75)],
    "linear_cross_entropy": [(39, 323), (1.2, 5.1)],
    "log_softmax": [(23, 232), (0.7, 1.2)],
    "matmul": [(193, 175), (0.75, 0.74)],
    "merge_attention_states": [(69, 494), (0.73, 4.3)],
    "mish": [(54, 148), (0.7, 0.7)],
    "moe_route": [(183, 845), (0.022, 0.86)],
    "multi_head_attention": [(1580, 6600), (71, 315)],
    "quantize": [(5.6, 0), (0.00068, 0)],
    "rfft": [(8980, 13500)],
    "rms_norm": [(32, 86), (0.7, 0.74)],
    "rope": [(2.8, 2.9), (0.71, 0.73)],
    "scaled_dot_product_attention": [(906, 4190), (4.8, 23)],
    "silu": [(8.2, 19), (0.72, 0.72)],
    "softmax": [(138, 552), (0.7, 5.2)],
    "sort": [(0, 0.73), (0, 0.74)],
    "sparsify_2_4": [(0, 0), (0, 0)],
    "stft": [(5150, 24100)],
    "swiglu": [(10, 22), (0.72, 0.73)],
    "topk": [(0, 0.74), (0, 0.74)],
    "transform_bias_rescale_qkv": [(11, 57), (0.8, 4)],
    "varlen_attention": [(524, 4400), (3.7, 29)],
}
UNLISTED = [(500, 1000), (1, 6)]  # what an operator may have without an entry
MARGIN = 1.2
DTYPES = ("float32", "bfloat16", "float16")


def widths(op, dtype, allow=frozenset()):
    space = Space(find_operator(op), Limits(), dtype)
    key = AnswerKey(build(space, settle(space, space.plain | {"seed": 0}, {})))
    own = key.expectations[0].values  # where several answers are right, the bounds are those of one of them
    key = key.knowing({slot: round_to(x, key.dtypes[slot]) for slot, x in own.items()})
    gradients = {operand.gradient for operand in space.spec.operands.values()}
    widest = [0.0, 0.0]
    for slot, truth in key.truths(allow).items():
        if truth.choice:
            continue
        share = np.mean(truth.bound(format_of(key.dtypes[slot]))) / np.mean(np.abs(truth.value))
        widest[slot in gradients] = max(widest[slot in gradients], share / format_of(dtype).unit)
    return np.array(widest)


def ceilings(op, dtype):
    return MARGIN * np.array(WIDTHS.get(op, UNLISTED)[dtype != "float32"])


@pytest.mark.parametrize(
    ("op", "dtype"), [(each.name, dtype) for each in all_operators() for dtype in DTYPES if dtype in each.spec.dtypes]
)
def test_bounds_are_no_wider_than_listed(op, dtype):
    measured = widths(op, dtype)
    assert (measured <= ceilings(op, dtype)).all(), measured


@pytest.mark.parametrize(("op", "allowance"), [("mish", "narrow_intermediates"), ("addmm", "narrow_accumulator")])
def test_a_bound_that_an_allowance_widens_is_over_the_list(op, allowance):
    assert (widths(op, "bfloat16", frozenset([allowance])) > ceilings(op, "bfloat16")).all()
