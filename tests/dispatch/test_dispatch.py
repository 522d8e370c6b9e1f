import pytest
import torch
import torch.nn.functional as F
from support import python

import accel
import refimpl
from accel.core.traced import is_transformed
from accel.dispatch import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    accel.gelu(torch.ones(1))  # loads the built-in backends
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())
    torch.manual_seed(0)
    yield
    registry.CACHE.clear()


def test_a_refusal_lists_every_reason_and_who_would_accept():
    def square(L, S):
        return L == S

    @accel.register("sdpa", backend="mine", dtypes=["half"], axes={"E": [64]}, layouts=[], where=square, grad=False)
    def attention(q, k, v, is_causal=False):
        return "ran"

    q, k = torch.ones(1, 2, 8, 3).mT, torch.ones(1, 2, 5, 8, requires_grad=True)
    with pytest.raises(accel.UnsupportedCall) as refusal:
        accel.sdpa(q, k, k, scale=0.5, backend="mine")
    assert str(refusal.value).splitlines()[2:] == [
        "  - dtype is float32; it takes float16",
        "  - scale is 0.5; it takes None",
        "  - E is 8; it takes 64",
        "  - square does not hold (L=3, S=5)",
        "  - query is transposed; it takes contiguous",
        "  - the call needs gradients; it has none",
        'Backend "torch" accepts it. Leave out backend= to choose automatically.',
    ]
    q = torch.ones(1, 2, 3, 64).half()
    assert accel.sdpa(q, q, q, is_causal=True, backend="mine") == "ran"


def test_an_outside_kernel_runs_unasked_only_with_a_priority():
    x = torch.ones(3)
    accel.register("mish", backend="shy")(lambda x: "shy")
    assert torch.equal(accel.mish(x), F.mish(x))
    accel.register("mish", backend="eager", priority=50, grad=False, axes={"N": [3]})(lambda x: "eager")
    assert (accel.mish(x), accel.mish(x, backend="shy")) == ("eager", "shy")
    assert isinstance(accel.mish(torch.ones(4)), torch.Tensor)
    assert accel.mish(x.requires_grad_()).requires_grad
    with torch.no_grad():
        assert accel.mish(x) == "eager"


def test_options_are_sent_by_the_signature():
    class Layer(torch.nn.Module):
        def forward(self, x, approximate):
            return approximate

    accel.register("gelu", backend="module")(Layer())
    accel.register("sdpa", backend="all")(lambda *args, **options: list(options))
    accel.register("gelu", backend="pinned", options={"approximate": "tanh"})(lambda x: "assumed")
    x = torch.ones(2, 2)
    assert accel.gelu(x, backend="module") == "none"
    assert accel.sdpa(x, x, x, backend="all") == ["attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"]
    assert accel.gelu(x, "tanh", backend="pinned") == "assumed"
    with pytest.raises(accel.UnsupportedCall, match="approximate is 'none'; it takes 'tanh'"):
        accel.gelu(x, backend="pinned")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accel.register("gelu", axes={"E": [1]}), "unknown axis 'E' for gelu.* ndim, M, N, numel"),
        (lambda: accel.register("gelu", axes={"N": []}), "must be a list or range"),
        (lambda: accel.register("gelu", dtypes=["int32"]), "gelu takes float32"),
        (lambda: accel.register("gelu", layouts=["tiled"]), "unknown layout 'tiled'"),
        (lambda: accel.register("gelu", devices=["gpu"]), "unknown device 'gpu'"),
        (lambda: accel.register("gelu", options={"approximate": ["fast"]}), "must be 'none' or 'tanh'"),
        (lambda: accel.register("gelu", backend="torch")(F.gelu), "is built in"),
        (lambda: accel.register("sdpa")(lambda q, k: q), "takes 2 by position"),
        (lambda: accel.register("sdpa")(lambda q, k, v, causal: q), "needs an argument 'causal'"),
        (lambda: accel.register("sdpa", where=lambda L, Z: True), "unknown axis or option 'Z'"),
        (lambda: accel.register("sdpa", options={"is_causal": [0, 1]})(lambda q, k, v: q), "no parameter of that"),
        (lambda: accel.gelu(torch.ones(1), backend="troch"), "Did you mean 'torch'"),
        (lambda: accel.gelu(torch.ones(1).numpy()), "must be a dense torch tensor"),
        (lambda: accel.gelu(torch.ones(1).int()), "input has dtype int32"),
        (lambda: accel.binary_cross_entropy(torch.ones(1), torch.ones(1, device="meta")), "target is on meta"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        call()


def test_a_backend_that_cannot_run_says_why():
    code = "import accel, torch; accel.gelu(torch.ones(1), backend='triton')"
    error = python("-c", code, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0").stderr
    assert 'BackendUnavailable: backend "triton" cannot run here: there is no GPU' in error


def test_autocast_follows_torch():
    x, half = torch.rand(1, 2, 4, 8), torch.rand(4).bfloat16()
    calls = [("scaled_dot_product_attention", [x] * 3), ("binary_cross_entropy", [half] * 2), ("gelu", [x])]
    for name, args in [*calls, ("scaled_dot_product_attention", [x.double()] * 3)]:
        getattr(accel, name)(*args)  # a remembered decision must not skip the cast
        with torch.autocast("cpu"):
            assert getattr(accel, name)(*args).dtype == getattr(F, name)(*args).dtype


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_attention_is_attention_within_each_sequence(layout):
    parts = [[torch.randn(n, 2, 8, requires_grad=True) for n in lengths] for lengths in ((3, 5), (4, 2), (4, 2))]
    q, k, v = (torch.nested.as_nested_tensor(each, layout=layout).transpose(1, 2) for each in parts)
    out = accel.sdpa(q, k, v, is_causal=True)
    assert (out.layout, (out + q).is_nested if layout == torch.jagged else True) == (layout, True)
    for result, *leaves in zip(out.unbind(), *parts):
        operands = [x.transpose(0, 1) for x in leaves]
        refimpl.assert_correct(result, "sdpa", *operands, is_causal=True)
        gradients = [x.transpose(0, 1) for x in torch.autograd.grad(result.sum(), leaves, retain_graph=True)]
        refimpl.assert_correct(gradients, "sdpa_backward", torch.ones_like(result), *operands, is_causal=True)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_self_attention_is_one_packed_call(layout):
    sequences = [torch.randn(n, 2, 8) for n in (3, 0, 5)]
    x = torch.nested.as_nested_tensor(sequences, layout=layout).transpose(1, 2)
    for result, tokens in zip(accel.sdpa(x, x, x, is_causal=True, window_size=(2, 7)).unbind(), sequences):
        refimpl.assert_correct(result, "sdpa", *[tokens.transpose(0, 1)] * 3, is_causal=True, window_size=(2, 7))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_multi_head_attention_matches_each_sequence_alone(layout, need_weights):
    sequences = [torch.randn(n, 8, requires_grad=True) for n in (3, 5, 1)]
    layer = (8, 2, torch.randn(24, 8) / 3, torch.randn(24), torch.randn(8, 8) / 3, torch.randn(8))
    x = torch.nested.as_nested_tensor(sequences, layout=layout)
    out, weights = accel.multi_head_attention(x, x, x, *layer, need_weights=need_weights)
    assert (weights is not None) == need_weights
    for i, (tokens, result) in enumerate(zip(sequences, out.unbind())):
        n, alone = len(tokens), [tokens[None]] * 3
        square = weights[i, None, :n, :n] if need_weights else None
        refimpl.assert_correct((result[None], square), "multi_head_attention", *alone, *layer)
        assert not need_weights or weights[i].count_nonzero() == n * n
        (gradient,) = torch.autograd.grad(result.sum(), tokens, retain_graph=True)
        expected = refimpl.expect("multi_head_attention_backward", torch.ones(1, n, 8), *alone, *layer)
        assert (abs(gradient.numpy() - sum(expected.value[:3])) <= sum(expected.bound[:3])).all()


@pytest.mark.parametrize("above", [True, False])
def test_a_kernel_gives_way_unless_it_is_named_or_alone(above):
    def slower(call, needs_grad):
        return call.facts["N"] > 3 or needs_grad or torch.are_deterministic_algorithms_enabled()

    def kernel(x):
        return "mine"

    decorators = [accel.register("mish", backend="mine", priority=50), registry.gives_way(slower)]
    for decorate in decorators if above else reversed(decorators):
        assert decorate(kernel) is kernel
    accel.register("mish", backend="other", priority=40)(lambda x: "other")
    small, large = torch.ones(3), torch.ones(4)
    assert [accel.mish(small), accel.mish(large), accel.mish(large, backend="mine")] == ["mine", "other", "mine"]
    assert accel.mish(small.clone().requires_grad_()) == "other"
    torch.use_deterministic_algorithms(True)
    try:
        assert accel.mish(small) == "other"
    finally:
        torch.use_deterministic_algorithms(False)
    assert accel.mish(small) == "mine"
    registry._KERNELS[:] = registry.kernels_of("mine")
    registry.CACHE.clear()
    assert accel.mish(large) == "mine"


def test_a_remembered_call_is_sent_its_own_tensors_and_plain_options():
    @accel.register("sdpa", backend="echo")
    def echo(q, k, v, attn_mask=None, is_causal=False, scale=None, window_size=(-1, -1)):
        return q, k, v, attn_mask, is_causal, scale, window_size, torch.is_autocast_enabled("cpu")

    for _ in range(3):
        q, k, v, mask = (torch.rand(2, 2).bfloat16() for _ in range(4))
        scale = torch.rand(())
        sent = accel.sdpa(q, value=v, scale=scale, key=k, attn_mask=mask, backend="echo")
        assert list(map(id, sent[:6])) == list(map(id, (q, k, v, mask, False, scale)))
        assert repr(accel.sdpa(q, k, v, None, 0, 1, scale=1, backend="echo")[4:6]) == "(True, 1.0)"
        assert accel.sdpa(q, k, v, window_size=[1, 0], backend="echo")[6] == (1, 0)
        assert accel.sdpa(q, k, v, window_size=(1, 0), backend="echo")[6] == (1, 0)
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                sent = accel.sdpa(q, k, v, backend="echo")
                assert (sent[0].dtype, sent[-1], torch.is_autocast_enabled("cpu")) == (dtype, False, True)
    for equal in ({"scale": True}, {"window_size": (1.0, 0)}):
        accel.sdpa(q, k, v, **{name: (1, 0) if name == "window_size" else 1 for name in equal}, backend="echo")
        with pytest.raises(refimpl.InvalidInput):
            accel.sdpa(q, k, v, **equal, backend="echo")


@pytest.mark.parametrize(
    ("intruder", "message"),
    [
        (torch.ones(3, 2), "at position 3"),
        (torch.ones(2, 3).double(), "mixes float32 and float64"),
        (torch.ones(2, 3, device="meta"), "is on meta"),
        (torch.ones(2, 3).to_sparse(), "nested or sparse"),
        (torch._nested_tensor_from_tensor_list([torch.ones(2), torch.ones(3)]), "nested or sparse"),
        (torch.ones(3, 2).T, "is transposed"),
        (torch.ones(7)[1:].view(2, 3), "is unaligned"),
        (1.0, "is a float"),
    ],
)
def test_a_change_inside_a_long_list_is_noticed(intruder, message):
    accel.register("fused_adagrad", backend="dense", layouts=[])(lambda *lists: lists[1])
    params, grads, sums = ([torch.ones(2, 3) for _ in range(6)] for _ in range(3))
    steps = [torch.ones(()) for _ in range(6)]
    for each in (grads, sums, tuple(grads), [grads[0]] * 6):
        assert accel.fused_adagrad(params, each, sums, steps, backend="dense") == list(each)
    grads[3] = intruder
    with pytest.raises((refimpl.InvalidInput, accel.UnsupportedCall), match=message):
        accel.fused_adagrad(params, grads, sums, steps, backend="dense")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_not_taken_for_a_dense_one_of_its_size():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    for _ in range(3):
        accel.gelu(torch.ones(5))
    with pytest.raises(refimpl.InvalidInput, match="input is a nested or sparse tensor"):
        accel.gelu(nested)


def test_a_call_that_was_often_repeated_is_told_from_its_neighbours():
    accel.register("sdpa", backend="picky", layouts=[], grad=False, dtypes=["float32"], options={"scale": [1]})(
        lambda q, k, v, scale: k
    )
    x, leaf = torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
    others = [x.T, x.double(), x[:3], leaf, x.to("meta"), x.to_sparse(), torch.ones(17)[1:].view(4, 4), None]
    for usual in (x, x.clone()):
        for key, scale in [*((each, 1) for each in others), (usual, 2), (usual, True)]:
            for _ in range(3):
                assert accel.sdpa(x, usual, x, scale=1, backend="picky") is usual
                with torch.no_grad():
                    assert accel.sdpa(x, leaf, x, scale=1, backend="picky") is leaf
            with pytest.raises((refimpl.InvalidInput, accel.UnsupportedCall)):
                accel.sdpa(x, key, x, scale=scale, backend="picky")


def test_a_changing_learning_rate_is_checked_and_sent():
    accel.register("fused_adagrad", backend="echo")(lambda *lists, lr: lr)
    lists = [[torch.ones(()) for _ in range(5)] for _ in range(4)]
    assert [accel.fused_adagrad(*lists, lr=lr, backend="echo") for lr in (0.5, 0.25, 0.5)] == [0.5, 0.25, 0.5]
    with pytest.raises(refimpl.InvalidInput, match="lr=nan"):
        accel.fused_adagrad(*lists, lr=torch.nan, backend="echo")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_refusing_a_member_of_a_familiar_list_leaves_torch_s_modes_on():
    lists = [[torch.ones(()) for _ in range(5)] for _ in range(4)]
    for _ in range(3):
        accel.fused_adagrad(*lists)
    lists[1][2] = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises(refimpl.InvalidInput, match="nested or sparse"):
        accel.fused_adagrad(*lists)
    with torch.device("meta"):
        assert torch.ones(1).is_meta


def test_a_kernel_may_change_its_lists_and_pass_them_on():
    @accel.register("fused_adagrad", backend="clipping")
    def clipping(params, grads, sums, steps):
        grads[2] = torch.zeros(2, 3).T
        accel.fused_adagrad(params, grads, sums, steps)

    for _ in range(3):
        params, grads, sums = ([torch.ones(3, 2) for _ in range(5)] for _ in range(3))
        accel.fused_adagrad(params, grads, sums, [torch.ones(()) for _ in range(5)], backend="clipping")
        assert [each.sum().item() for each in sums] == [12, 12, 6, 12, 12]


def test_a_member_of_a_familiar_list_may_be_given_other_memory():
    params, grads, sums = ([torch.ones(2, 3) for _ in range(5)] for _ in range(3))
    steps = [torch.ones(()) for _ in range(5)]
    for data in (None, None, None, torch.zeros(2, 3), torch.arange(6.0).view(3, 2).T):
        sums[2].data = sums[2].data if data is None else data
        expected = sums[2] + 1
        accel.fused_adagrad(params, grads, sums, steps)
        assert torch.equal(sums[2], expected)


def test_the_question_whether_a_call_is_transformed_compiles():
    """Kernels ask it on CUDA only, where a graph break would go unseen by the other tests on the CPU."""
    function = torch.compile(lambda x: x + is_transformed(), fullgraph=True, backend="eager")
    assert function(torch.ones(1)).item() == 1
