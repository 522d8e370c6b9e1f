"""Dispatch under torch's compiler, graphs and modes.

With a GPU these test the triton backend there. Without one they test the default backends, and then themselves again
with Triton's interpreter.
"""

import os
import sys

import pytest
import torch
from support import python
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import accel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_INTERPRETED = "TRITON_INTERPRET" in os.environ
BACKENDS = ["triton", "torch"] if DEVICE == "cuda" else ["triton"] if IS_INTERPRETED else [None]
COMPILER = "inductor" if DEVICE == "cuda" else "aot_eager"
HALF = torch.float16

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def rand(*shape, grad=True, dtype=HALF):
    return torch.rand(shape, device=DEVICE, dtype=dtype).requires_grad_(grad)


def starts(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def codes(*shape):
    return torch.randint(16, shape, dtype=torch.uint8, device=DEVICE)


def lists(count):
    return [[rand(n, grad=False, dtype=torch.float32) + 1 for n in (5, 3)] for _ in range(count)]


def steps():
    return [torch.ones((), device=DEVICE) for _ in range(2)]


def layer(x):
    return x, x, x, 16, 2, rand(48, 16), rand(48), rand(16, 16), rand(16)


CALLS = {
    "gelu": lambda: ("gelu", (rand(5, 7).t(),), {"approximate": "tanh"}),
    "signs": lambda: ("leaky_relu", (rand(72, 64).sub(0.5).detach().requires_grad_(),), {}),
    "softmax": lambda: ("log_softmax", (rand(5, 7),), {"dim": 0}),
    "int4": lambda: ("int4_matmul", (rand(3, 64, grad=False), codes(16, 64), 32, rand(2, 16, 2, grad=False)), {}),
    "loss": lambda: ("binary_cross_entropy_with_logits", (rand(5, 7), rand(5, 7)), {"pos_weight": rand(7, grad=False)}),
    "attention": lambda: ("sdpa", [rand(1, 35, 2, 16).transpose(1, 2) for _ in "qkv"], {"is_causal": True}),
    "masked": lambda: ("sdpa", (*(rand(1, 2, 7, 5) for _ in "qkv"), rand(7, 7)), {"return_lse": True}),
    "varlen": lambda: ("varlen_attention", (*(rand(7, 2, 16) for _ in "qkv"), *[starts(0, 3, 7)] * 2, 4, 4), {}),
    "transform": lambda: ("transform_bias_rescale_qkv", (rand(2, 3, 48), rand(48), 2), {}),
    "layer": lambda: ("multi_head_attention", layer(rand(2, 5, 16)), {}),
    "adam": lambda: ("fused_adamw", (*lists(4), [], steps()), {"grad_scale": torch.full((), 2.0, device=DEVICE)}),
}


def made(name, backend):
    torch.manual_seed(0)
    op, args, options = CALLS[name]()
    function = getattr(accel, op)
    return (lambda *args: function(*args, **options, backend=backend)), args


def effects(function, args):
    """The results, the gradients, and the arguments afterwards."""
    results, tensors = (
        [x for x in tree_leaves(each) if isinstance(x, torch.Tensor)] for each in (function(*args), args)
    )
    leaves = [x for x in dict.fromkeys(tensors) if x.requires_grad]
    outputs = [x for x in results if x.requires_grad]
    upstream = [torch.linspace(-1, 2, x.numel(), device=DEVICE).view(x.shape).to(x.dtype) for x in outputs]
    return [*results, *(torch.autograd.grad(outputs, leaves, upstream) if outputs else ()), *tensors]


def assert_same(first, second):
    """A compiler may fuse torch's own operators, and so round less often."""
    torch.testing.assert_close(first, second, rtol=4e-3, atol=4e-2 if DEVICE == "cuda" else 1e-3)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_compiles_whole_and_does_the_same(name, backend):
    torch.compiler.reset()
    function, args = made(name, backend)
    assert_same(effects(torch.compile(function, fullgraph=True, backend=COMPILER), args), effects(*made(name, backend)))


def test_a_new_length_is_not_compiled_again_but_an_invalid_call_is_refused(backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(COMPILER)

    def attend(q, k, v):
        return accel.sdpa(q, k, v, is_causal=True, backend=backend)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    for length in (40, 49, 67):
        operands = [rand(1, 2, length, 16) for _ in "qkv"]
        assert_same(effects(compiled, operands), effects(attend, operands))
    assert counter.frame_count == 1
    with pytest.raises(Exception, match="value has shape"):
        compiled(*operands[:2], rand(1, 2, 50, 16))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "accel":
            self.calls.append((operator, tree_map_only(torch.Tensor, kept, args)))
        return operator(*args, **kwargs or {})


def kept(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x.detach())


@pytest.mark.parametrize("name", CALLS)
def test_each_triton_kernel_is_an_operator_that_passes_opcheck(name, backend):
    if backend != "triton":
        pytest.skip("only the triton backend is made of custom operators")
    with Recorder() as recorder:
        effects(*made(name, backend))
    assert recorder.calls
    for operator, args in recorder.calls:
        if operator.name().partition("::")[2] in ("activation", "softmax", "attention", "loss", "qkv_transform"):
            args[0].requires_grad_()
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_inference_mode_changes_nothing(name, backend):
    with torch.inference_mode():
        inferred = effects(*made(name, backend))
    with torch.no_grad():
        assert_same(inferred, effects(*made(name, backend)))


def test_autocast_is_followed_when_compiled_too(backend):
    torch.compiler.reset()
    operands = [rand(1, 2, 35, 16, dtype=torch.float32) for _ in "qkv"]

    def attend(*operands):
        return accel.sdpa(*operands, backend=backend)

    with torch.autocast(DEVICE, HALF):
        results = attend(*operands), torch.compile(attend, fullgraph=True, backend=COMPILER)(*operands)
    assert [each.dtype for each in results] == [HALF, HALF]
    assert_same(results, [attend(*(x.to(HALF) for x in operands))] * 2)


def test_a_step_bumps_the_version_of_what_it_changes(backend):
    params, grads, sums = lists(3)
    accel.fused_adagrad(params, grads, sums, steps(), backend=backend)
    assert [[x._version > 0 for x in each] for each in (params, grads, sums)] == [[True] * 2, [False] * 2, [True] * 2]


def test_a_step_on_wrapper_tensors_updates_what_they_wrap(backend):
    """They have no memory of their own, as with DTensor."""
    plain = lists(3)
    wrapped = [[TwoTensor(x.clone(), x.clone()) for x in each] for each in plain]
    for each in (plain, wrapped):
        accel.fused_adagrad(*each, steps(), lr=0.5, backend=backend)
    assert_same([x.b for x in wrapped[0]], plain[0])


def test_an_argument_that_no_graph_can_hold_only_breaks_the_graph(backend):
    class Tensors(list):
        pass

    torch.compiler.reset()
    eager = lists(3)
    compiled = [Tensors(x.clone() for x in each) for each in eager]
    accel.fused_adagrad(*eager, steps(), lr=0.5, backend=backend)
    torch.compile(lambda *args: accel.fused_adagrad(*args, lr=0.5, backend=backend), backend="eager")(
        *compiled, steps()
    )
    assert_same(list(compiled[0]), eager[0])


def test_saved_tensors_may_be_moved(backend):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.clone(memory_format=torch.contiguous_format), lambda x: x
    ):
        moved = effects(*made("attention", backend))
    assert_same(moved, effects(*made("attention", backend)))


@pytest.mark.parametrize("name", CALLS)
def test_a_cuda_graph_replays_on_new_values(name, backend):
    if (DEVICE, backend) != ("cuda", "triton"):
        pytest.skip("it needs a GPU, and kernels that never wait for it")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        effects(*made(name, backend))
        function, args = made(name, backend)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        captured = effects(function, args)
    again, others = made(name, backend)
    with torch.no_grad():
        for x in dict.fromkeys(x for x in tree_leaves((args, others)) if isinstance(x, torch.Tensor)):
            if x.is_floating_point():
                x.mul_(2)
    graph.replay()
    assert_same(captured, effects(again, others))


@pytest.mark.slow
def test_all_this_holds_in_the_interpreter(backend):
    if DEVICE == "cuda" or IS_INTERPRETED or sys.platform != "linux":
        pytest.skip("Triton has been tested already, or is not published for this system")
    done = python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
