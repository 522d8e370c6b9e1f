import sys

import pytest
from support import accel_command

import accel
from accel.validation.selection import gather
from refimpl import InvalidInput
from refimpl.core.operators import all_operators

DTYPES = ["bfloat16", "float32", "float16", "float64"]
IN_TURN = [(op.name, op.spec.dtypes[i % len(op.spec.dtypes)]) for i, op in enumerate(all_operators())]


@pytest.mark.parametrize(
    ("op", "dtype"), [pytest.param(op, x, marks=[pytest.mark.slow] * op.endswith("_attention")) for op, x in IN_TURN]
)
def test_the_torch_backend_passes_strictly(op, dtype):
    report = accel.validate("torch", op, device="cpu", dtypes=[dtype], seed=0, strict=True, quick=True, isolate=False)
    assert report.ok, str(report)


@pytest.mark.parametrize(("op", "dtype"), list(zip(["fused_adam", "fused_adamw", "fused_adagrad"], DTYPES)))
def test_the_numba_backend_passes_strictly(op, dtype):
    report = accel.validate("numba", op, dtypes=[dtype], seed=0, strict=True, quick=True)
    assert report.ok, str(report)


def test_no_operator_is_left_out_for_a_dtype_that_it_lacks_or_in_silence():
    kernels, _ = gather("torch", [], {"dtypes": ["float32", "bfloat16"]})
    dtypes = {each.operator.name: each.dtypes for each in kernels}
    assert dtypes.keys() == {each.name for each in all_operators() if "float32" in each.spec.dtypes}
    assert (dtypes["fft"], dtypes["gelu"]) == (["float32"], ["float32", "bfloat16"])
    with pytest.raises(InvalidInput, match="fft takes float32"):
        gather("torch", ["gelu", "fft"], {"dtypes": ["bfloat16"]})


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--op gelu,mish,leaky_relu --dtype float32 --axis N=1,37,1025 --axis M=0,1,3",
        "--op sdpa --dtype float16 --axis L=0,3,70 --axis S=0,19,40 --axis E=5,16 --axis Ev=16 --axis B=1 "
        "--axis Hkv=1 --axis G=1,2 --layout transposed --option scale=none,-0.25 --option softcap=none,2 "
        "--option return_lse=true --option window_size=(-1,-1),(35,3) --option attn_mask=none,float16",
    ],
    ids=["activations", "attention"],
)
def test_the_triton_backend_passes_in_the_interpreter(flags):
    """The interpreter is slow, so sizes are few. They still span more than one tile."""
    settings = ["--device", "cpu", "--seed", "0", "--quick", "--strict"]
    done = accel_command("validate", "triton", *flags.split(), *settings, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
