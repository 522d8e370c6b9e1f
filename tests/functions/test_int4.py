import pytest
import torch

import accel
import refimpl


def weights(N=32, groups=3, size=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.randint(16, (N, groups * size), dtype=torch.uint8), size, torch.randn(groups, N, 2).to(dtype)


@pytest.mark.parametrize(("N", "dtype"), [(32, torch.bfloat16), (19, torch.float16), (16, torch.float64)])
@pytest.mark.parametrize("M", [0, 3])
def test_packed_weights_are_a_copy_whichever_kernel_takes_them(M, N, dtype):
    codes, size, pairs = weights(N, dtype=dtype)
    given, x = (codes.clone(), size, pairs.clone()), torch.randn(codes.shape[1], M).to(dtype).T
    layer = accel.pack_int4(*given)
    given[0].zero_(), given[2].zero_()
    assert refimpl.check(layer(x), "int4_matmul", x, codes, size, pairs).ok or M == 0
    assert layer(x).shape == (M, N)


def test_torchs_adapter_is_right_or_says_why_not():
    x = torch.randn(2, 192).bfloat16()
    refimpl.assert_correct(accel.torch_int4_matmul(x, *weights()), "int4_matmul", x, *weights())
    with pytest.raises(NotImplementedError, match="multiple of 16"):
        accel.torch_int4_matmul(x, *weights(N=19))


def test_bad_weights_and_activations_are_named():
    codes, size, pairs = weights()
    for given, says in (
        ((codes + 1, size, pairs), "codes holds 16"),
        ((codes[0], size, pairs), r"codes has shape \(192,\)"),
        ((codes, size, pairs.tolist()), "scales_and_zeros is a list"),
        ((codes, 96, pairs[:2]), "32, 64, 128 or 256"),
    ):
        with pytest.raises(refimpl.InvalidInput, match=says):
            accel.pack_int4(*given)
    for x in (torch.ones(2, 192), torch.ones(2, 128).bfloat16(), [1.0]):
        with pytest.raises(refimpl.InvalidInput, match=r"take \(M, 192\), torch.bfloat16"):
            accel.pack_int4(codes, size, pairs)(x)
