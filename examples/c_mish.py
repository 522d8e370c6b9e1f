"""A C function, called through ctypes on the tensors' own memory, so that a stray write or a crash is a finding.

accel validate examples/c_mish.py
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

import accel


@functools.cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "mish.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built, "-lm"], check=True)
        return ctypes.CDLL(str(built))


@accel.register("mish", backend="c", devices=["cpu"], dtypes=["float32"], layouts=["contiguous"], grad=False)
def mish(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    library().mish(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr()), ctypes.c_int64(x.numel()))
    return out
