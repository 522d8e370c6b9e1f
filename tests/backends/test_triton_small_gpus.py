"""Attention on a GPU with 64 KiB of shared memory, compiled for a T4 without one. Run as a script, this compiles."""

import sys
from unittest import mock

import pytest
import torch
from support import python

triton = pytest.importorskip("triton", reason="Triton is published for Linux only")

T4_SHARED_BYTES = 64 * 1024


def shared_bytes(dtype, size, *, grad):
    """What each kernel of a masked call and of a decoding call needs, with one stage, which a launch falls back to."""
    from accel.backends.triton.attention import pattern
    from accel.backends.triton.flash import passes
    from accel.backends.triton.launching import Launch

    needs = {}

    def compile_only(launch, *arguments):
        kernel = launch._kernel.warmup(*arguments, grid=(1,), **launch._settings | {"num_stages": 1})
        needs[kernel.name] = max(needs.get(kernel.name, 0), kernel.metadata.shared)

    with mock.patch.object(Launch, "_through_triton", compile_only):
        for queries in (64, 1):
            q, k, v = (torch.zeros(1, 2, n, size, dtype=dtype, requires_grad=grad) for n in (queries, 512, 512))
            out, sums = passes.attend(q, k, v, torch.zeros(1, 2, queries, 512), pattern(queries, 512, size))
            if grad:
                out.backward(torch.zeros_like(out))
        passes.weights(q.detach(), k.detach(), sums[-1:], None, 1.0, True)
    return needs


def check(dtype):
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    from accel.backends.triton.attention import backward_fits_shared_memory
    from accel.backends.triton.flash import portable

    target = GPUTarget("cuda", 75, 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: target))
    CUDABackend.make_cubin = lambda *_: b"the assembler is slow, and does not change the shared memory"
    portable.has_scant_shared_memory = lambda: True
    for size in (128, 256):
        needs = shared_bytes(dtype, size, grad=backward_fits_shared_memory(size, size, True))
        assert max(needs.values()) <= T4_SHARED_BYTES, needs
        assert ("key_gradients" in needs) == (size == 128)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.slow)])
def test_attention_fits_or_declines(dtype, tmp_path):
    done = python(__file__, dtype, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr


def test_dispatch_gives_a_declined_backward_to_torch():
    code = """if True:
        import torch, accel
        from accel.backends.triton.flash import portable
        portable.has_scant_shared_memory = lambda: True
        x = torch.ones(1, 1, 2, 256, requires_grad=True)
        assert accel.sdpa(*[x.detach()] * 3, backend="triton").eq(1).all()
        accel.sdpa(x, x, x, backend="triton")
    """
    error = python("-c", code, TRITON_INTERPRET="1").stderr
    assert "backward_fits_shared_memory does not hold" in error and 'Backend "torch" accepts it' in error


if __name__ == "__main__":
    check(getattr(torch, sys.argv[1]))
