"""The sizes and values that are drawn for a torch reference."""

import pytest
import torch
import torch.nn.functional as F
from reference.layers import BRIEF, shapes_of
from torch import nn

import accel
from accel.reference import operators
from accel.validation.references import Reference, reference_kernel


def test_dimensions_vary_together_only_where_they_must():
    def attention(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    q = torch.randn(2, 8, 8)
    shapes, _ = shapes_of(attention, (q, q + 1, q + 2, torch.rand(1, 8, 8) > 0.3))
    assert shapes == {"q": "(q_0, q_1, q_2)", "k": "(q_0, k_1, q_2)", "v": "(q_0, k_1, v_2)", "mask": "(1, q_1, k_1)"}


def test_listed_options_vary_and_are_named():
    def kernel(x, dim, scale=1.0):
        return (x * (scale if dim == -1 else 1.0)).softmax(dim)

    def reference(x, dim, scale=1.0):
        return (x * scale).softmax(dim)

    settings = BRIEF | {"inputs": (torch.randn(3, 5), -1), "options": {"dim": [-1, 0], "scale": [1.0, 0.5]}}
    (finding,) = accel.validate(kernel, reference=reference, **settings).findings
    assert finding.case.kwargs == {"dim": 0, "scale": 0.5} and "ignores `scale`" in str(finding), finding
    assert accel.validate(reference, reference=reference, **settings).ok


def test_a_dimension_that_is_split_varies_in_multiples():
    def gated(x, weight):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up * weight

    assert shapes_of(gated, (torch.randn(5, 24), torch.randn(12)))[0] == {"x": "(x_0, 2*x_1)", "weight": "(x_1)"}


def test_a_convolution_keeps_its_channels_and_its_least_size():
    shapes, spec = shapes_of(nn.Conv2d(3, 4, 5), torch.randn(2, 3, 9, 11))
    assert shapes["input"] == "(input_0, 3, input_2, input_3)" and spec.axes["input_2"].least == 5


def test_labels_stay_within_the_classes_and_reach_the_last():
    seen = []

    def kernel(logits, labels):
        seen.append((logits.shape[1], labels.clone()))
        return F.cross_entropy(logits, labels)

    labels = torch.tensor([0, 3, -100, 2, 1, 7, -100, 4])
    assert accel.validate(kernel, reference=F.cross_entropy, inputs=(torch.randn(8, 10), labels), **BRIEF).ok
    assert all((each < classes).all() for classes, each in seen if classes)
    assert any(classes > 100 and classes - 1 in each for classes, each in seen) and any(-100 in x for _, x in seen)


def test_probabilities_and_triangles_stay_what_they_are():
    seen = []

    def reference(p, target, triangle):
        return F.binary_cross_entropy(p, target) + triangle.sum()

    def kernel(p, target, triangle):
        seen.append(bool((p >= 0).all() and (p <= 1).all() and torch.equal(triangle, triangle.tril())))
        return reference(p, target, triangle)

    inputs = torch.rand(4, 6), torch.rand(4, 6), torch.randn(5, 5).tril()
    assert accel.validate(kernel, reference=reference, inputs=inputs, sizes="given", **BRIEF | {"budget": None}).ok
    assert len(seen) > 20 and all(seen)


def test_an_operand_that_is_read_a_slice_at_a_time_counts_towards_a_cases_size():
    def experts(x, w):
        return sum(x @ w[k] + x for k in range(len(w)))

    kernel, _ = reference_kernel(experts, Reference(experts, (torch.randn(6, 8), torch.randn(3, 8, 8))), "cpu", {})
    fits = kernel.operator.functions[operators._FITS]
    assert fits(x_0=1, x_1=256, w_0=3) and not fits(x_0=1, x_1=33000, w_0=3)


def test_gradients_are_judged_where_offsets_decide_the_results_shape():
    def plain(x, offsets):
        return x[: int(offsets[-1])].square()

    def halved(x, offsets):
        return plain((x + x.detach()) / 2, offsets)

    inputs = torch.randn(9, 4), torch.tensor([0, 2, 7])
    assert accel.validate(plain, reference=plain, inputs=inputs, **BRIEF).ok
    assert "x.grad" in accel.validate(halved, reference=plain, inputs=inputs, **BRIEF).findings[0].summary


def test_an_examples_unread_nan_is_not_moved_to_where_it_is_read():
    def plain(x):
        return x[:, :-1].relu()

    x = torch.randn(5, 7).index_fill(1, torch.tensor(6), torch.nan)
    report = accel.validate(lambda x: plain(x).nan_to_num(), reference=plain, inputs=x, **BRIEF)
    assert report.ok, report


def test_a_switch_that_lets_heads_be_grouped_gets_grouped_heads():
    def attend(q, k, v, enable_gqa=False):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=enable_gqa)

    def by_remainder(q, k, v, enable_gqa=False):
        return attend(q, *(x.tile(q.shape[1] // max(k.shape[1], 1), 1, 1) for x in (k, v)))

    inputs = (torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 8))
    run = BRIEF | {"reference": attend, "inputs": inputs, "options": {"enable_gqa": [False, True]}, "budget": 150}
    (finding, *_) = accel.validate(by_remainder, fail_fast=True, **run).findings
    assert "enable_gqa=True" in finding.case.describe()
    assert accel.validate(attend, **run).ok


@pytest.mark.parametrize(
    ("reference", "suite"), [(lambda x: x.float().softmax(-1), "core"), (lambda x: x.tanh().softmax(-1), "extreme")]
)
def test_minus_infinity_is_an_ordinary_input_of_a_softmax_alone(reference, suite):
    assert shapes_of(reference, torch.randn(4, 9).bfloat16())[1].values["hidden"].suite == suite


def test_a_softmax_that_trips_on_a_hidden_first_tile_fails():
    def kernel(x):
        return x.softmax(-1).masked_fill((x[:, :4] == -torch.inf).all(-1, keepdim=True), torch.nan)

    run = BRIEF | {"inputs": torch.randn(12, 37), "sizes": "given", "grad": False, "fail_fast": True}
    assert "is nan" in accel.validate(kernel, reference=lambda x: x.softmax(-1), **run).findings[0].summary


def test_the_ends_of_groups_stay_in_order():
    def sums(x, ends):
        return x.cumsum(0)[ends - 1]

    def kernel(x, ends):
        assert (ends.diff() >= 0).all()
        return sums(x, ends)

    inputs = torch.randn(20, 3), torch.tensor([2, 3, 7, 11, 12, 20])
    assert accel.validate(kernel, reference=sums, inputs=inputs, **BRIEF).ok


def test_the_ends_of_groups_keep_their_order():
    def by_groups(x, ends):
        return torch.cat([part * i for i, part in enumerate(x.tensor_split(ends.tolist()), 1)])

    def by_rows(x, ends):
        return x * (1 + torch.bucketize(torch.arange(len(x)), ends, right=True))[:, None]

    inputs = torch.randn(19, 8), torch.tensor([2, 3, 19])
    assert accel.validate(by_rows, reference=by_groups, inputs=inputs, **BRIEF).ok
