"""The paths of the Triton attention that a short validation does not reach.

Each check runs on the GPU, or else in Triton's interpreter.
"""

import itertools
import sys
from unittest import mock

import pytest
import torch
from support import run_here, run_on_triton
from torch.utils.flop_counter import FlopCounterMode

import accel
import refimpl
from refimpl.core.calls import inspect_call
from refimpl.core.operators import find_operator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")


def randn(*shape):
    return torch.randn(shape).half().requires_grad_()


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_right(op, *args, **options):
    result = getattr(accel, op)(*args, **options, backend="triton")
    refimpl.assert_correct(result, op, *args, **options)
    out, leaves = (
        result[0] if isinstance(result, tuple) else result,
        [x for x in args if getattr(x, "requires_grad", 0)],
    )
    if leaves:
        upstream = torch.randn_like(out)
        refimpl.assert_correct(torch.autograd.grad(out, leaves, upstream), f"{op}_backward", upstream, *args, **options)


def keys_shared_among_programs():
    q, k, v = randn(1, 4, 2, 16), randn(1, 2, 1100, 16), randn(1, 2, 1100, 24)
    assert_right("sdpa", q, k, v, enable_gqa=True, return_lse=True, is_causal=True, causal_align="bottom_right")
    mask = torch.randn(2, 1100).half()
    mask[0], mask[1, :600] = -torch.inf, -torch.inf  # a row that sees nothing, and a share that holds nothing
    assert_right("sdpa", q, k, v, mask.requires_grad_(), enable_gqa=True, return_lse=True)


def a_remembered_call():
    """Dispatch keeps the plan, which must hold nothing of the first call's tensors, and still let a mode see."""
    for _ in range(3):
        q, k, v = (randn(1, 2, 20, 16) for _ in "qkv")
        assert_right("sdpa", q, k, v, is_causal=True)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.accel.attention: lambda *_, **__: 7}) as counter:
        accel.sdpa(q, k, v, is_causal=True, backend="triton")
    assert counter.get_total_flops() == 7


def a_scale_that_is_a_tensor():
    q, scale, starts = randn(20, 2, 16).detach(), torch.ones(()), int32([0, 20])
    for value in (0.5, 0.25, 0.125):
        scale.fill_(value)
        out = accel.sdpa(q[None], q[None], q[None], scale=scale, backend="triton")
        refimpl.assert_correct(out, "sdpa", *[q[None]] * 3, scale=value)
        out = accel.varlen_attention(q, q, q, starts, starts, 20, 20, scale=scale, backend="triton")
        refimpl.assert_correct(out, "varlen_attention", q, q, q, starts, starts, 20, 20, scale=value)


def remembered_sequences():
    for starts in ([0, 3, 20], [0, 17, 20], [0, 0, 20]):
        q, k, v = randn(20, 2, 16).detach(), randn(20, 1, 16).detach(), randn(20, 1, 16).detach()
        assert_right("varlen_attention", q, k, v, int32(starts), int32(starts), 20, 20, enable_gqa=True)


def packed_and_paged_sequences():
    q, starts = randn(70, 2, 16), int32([0, 3, 3, 70])
    options = {"window_size": (40, 0), "enable_gqa": True, "return_lse": True, "seqused_k": int32([2, 4, 66])}
    assert_right(
        "varlen_attention", q, randn(80, 1, 16), randn(80, 1, 16), starts, int32([0, 5, 9, 80]), 67, 71, **options
    )
    pages, table = (randn(15, 5, 1, 16), randn(15, 5, 1, 16)), int32([[3] * 14, [3] * 14, list(range(14, 0, -1))])
    assert_right("varlen_attention", q, *pages, starts, None, 67, 70, block_table=table, **options)
    decoded = [x.detach() for x in (q[:2], *pages)]
    options = {"enable_gqa": True, "seqused_k": int32([600, 3]), "block_table": torch.randint(15, (2, 120)).int()}
    assert_right("varlen_attention", *decoded, int32([0, 1, 2]), None, 1, 600, **options)


def a_layer_with_its_weights():
    tokens = [randn(2, 19, 8) for _ in "qkv"]
    layer = [(x / 3).detach().requires_grad_() for x in (randn(24, 8), randn(24), randn(8, 8), randn(8))]
    assert_right("multi_head_attention", *tokens, 8, 2, *layer, mask=torch.rand(2, 19) < 0.3, mask_type=1)
    assert_right("multi_head_attention", *tokens, 8, 2, *layer, average_attn_weights=False, lengths=int32([19, 4]))


def a_remembered_layer():
    """Without gradients: masks read in place or copied, a call of that form on other keys, and a float mask."""
    layer = [(x / 4).detach() for x in (randn(48, 16), randn(48), randn(16, 16), randn(16))]
    for T, mask_type in itertools.product((16, 19), (None, 0, 1, 2)):
        shape = {0: (T, T), 1: (2, T), 2: (2, 2, T, T)}.get(mask_type)
        options = {"mask_type": mask_type, "need_weights": mask_type != 0, "average_attn_weights": mask_type != 2}
        for is_self in (True, True, False):
            x, mask = randn(2, T, 16).detach(), shape and torch.rand(shape) < 0.3
            key = x if is_self else randn(2, T, 16).detach()
            assert_right("multi_head_attention", x, key, x, 16, 2, *layer, mask=mask, **options)
        if shape:
            assert_right("multi_head_attention", x, x, x, 16, 2, *layer, mask=mask.half() * -3, **options)


def every_head_size():
    """With the Hopper kernels, several blocks for each program, and later tiles that have to be done again.

    Then decoding, whose tiles depend on the size too.
    """
    for size in (8, 32, 64, 96, 256):
        q, k, v = randn(1, 2, 150, size), randn(1, 1, 300, size), randn(1, 1, 300, size)
        k.data[..., :20, :] *= 9
        assert_right("sdpa", q, k, v, enable_gqa=True, window_size=(200, 170))
        q, k, v = randn(2, 4, 3, size), randn(2, 2, 2500, size), randn(2, 2, 2500, size)
        assert_right("sdpa", q, k, v, enable_gqa=True, causal_align="bottom_right", window_size=(1900, 0))
        assert_right("sdpa", q, k, v, torch.rand(3, 2500) < 0.5, enable_gqa=True)


def dropout_and_sinks():
    """Values cut from an identity matrix show what was kept, and the oracle is then told that."""
    q, k, v, sinks = randn(1, 4, 40, 16), randn(1, 2, 16, 16), randn(1, 2, 16, 16), randn(4)
    options = {"dropout_p": 0.25, "enable_gqa": True, "sinks": sinks}

    def attend(*operands):
        torch.manual_seed(1)
        return accel.sdpa(*operands, **options, backend="triton")

    kept = attend(0 * q, k, torch.eye(16).half().expand_as(v)) != 0
    assert 0.7 < kept.float().mean() < 0.8 and len(kept.flatten(0, 2).unique(dim=0)) > 100
    out, upstream = attend(q, k, v), randn(1, 4, 40, 16).detach()
    refimpl.assert_correct(out, "sdpa", q, k, v, **options, dropout_mask=kept)
    for is_followed in (False, True):  # by the kernels, and by the formula that a second derivative takes
        *gradients, of_sinks = torch.autograd.grad(out, (q, k, v, sinks), upstream, True, is_followed)
        found = (*gradients, None, of_sinks)
        refimpl.assert_correct(found, "sdpa_backward", upstream, q, k, v, **options, dropout_mask=kept)


def masks_at_every_head_size():
    for size, shape in itertools.product((8, 32, 64, 96), [(150, 300), (2, 1, 1, 300), (1, 2, 150, 1)]):
        q, k, v = randn(2, 2, 150, size), randn(2, 1, 300, size), randn(2, 1, 300, size)
        mask = torch.randn(shape).half().masked_fill_(torch.rand(shape) < 0.3, torch.finfo(torch.float16).min)
        assert_right("sdpa", q, k, v, mask, enable_gqa=True)
        assert_right("sdpa", q, k, v, mask > 0, enable_gqa=True, window_size=(100, 170))


def adding_up_dq():
    """The five-product form, at lengths that end inside a tile. It must give way when results have to repeat."""
    wide = [(size, 2100, None) for size in (80, 96, 104, 128)]
    for size, length, mask in [(64, 900, None), (64, 800, torch.rand(870) < 0.7), *wide, (256, 200, None)]:
        q, k, v = randn(1, 2, length, size), randn(1, 1, length + 70, size), randn(1, 1, length + 70, size)
        q.data -= 4
        k.data += 4  # scores so low that a key past the end would have an infinite weight
        assert_right("sdpa", q, k, v, mask, enable_gqa=True, is_causal=size in (96, 128))
        out, upstream = accel.sdpa(q, k, v, mask, enable_gqa=True, backend="triton"), torch.randn_like(q)
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
            assert torch.equal(*(torch.autograd.grad(out, (q, k), upstream, True)[0] for _ in range(2)))


def test_a_pipeline_that_does_not_fit_is_shortened():
    from triton.runtime.errors import OutOfResources

    from accel.backends.triton.launching import Launch

    def run(x, num_stages, **settings):
        if num_stages > x:
            raise OutOfResources(num_stages, int(x), "shared memory")
        x.fill_(-num_stages)

    Launch({(1,): run}, 1, num_stages=4)(room := torch.tensor(2))
    assert room == -2
    with pytest.raises(OutOfResources):
        Launch({(1,): run}, 1, num_stages=4)(torch.tensor(0))


@pytest.mark.parametrize(
    ("length", "size", "options", "needs_grad", "gives_way"),
    [
        (4096, 128, {}, False, False),
        (4096, 256, {}, True, False),
        (1024, 128, {"dropout_p": 0.1}, True, False),
        (4096, 256, {"dropout_p": 0.1, "softcap": 30.0}, True, False),
        (4096, 256, {"dropout_p": 0.1, "window_size": (128, 0)}, True, False),
        (64, 256, {"dropout_p": 0.1}, False, True),
    ],
)
def test_torch_is_preferred_only_where_it_is_faster_and_may_vary(length, size, options, needs_grad, gives_way):
    from accel.backends.triton import heuristics

    operator, q = find_operator("sdpa"), torch.empty(1, 1, length, size, dtype=torch.bfloat16)
    call = inspect_call(operator, operator.bind((q, q, q), options))
    with mock.patch.object(heuristics, "hopper_kernels", return_value=True):
        assert heuristics.fused_attention_is_faster(call, needs_grad) == gives_way
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
            assert not heuristics.fused_attention_is_faster(call, True)


CHECKS = [
    keys_shared_among_programs,
    a_remembered_call,
    a_scale_that_is_a_tensor,
    remembered_sequences,
    packed_and_paged_sequences,
    a_layer_with_its_weights,
    a_remembered_layer,
    dropout_and_sinks,
]
if torch.cuda.is_available():
    CHECKS += [every_head_size, masks_at_every_head_size, adding_up_dq]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
@pytest.mark.parametrize("check", CHECKS)
def test_the_kernels(check):
    run_on_triton(check)


if __name__ == "__main__":
    run_here(*CHECKS)
