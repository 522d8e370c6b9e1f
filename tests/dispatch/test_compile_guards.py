"""Under torch.compile, a kernel gets only the calls that are within its limits."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import accel
from accel.dispatch import registry
from accel.dispatch.cache import CACHE


@pytest.fixture
def own_registry(monkeypatch):
    registry.load_all()
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())
    yield
    CACHE.clear()


@pytest.mark.parametrize("limits", [{"axes": {"L": range(2, 51)}}, {"where": lambda L: L <= 50}], ids=["axes", "where"])
@pytest.mark.parametrize("built_in", [False, True])
def test_a_compiled_call_leaves_a_kernel_when_any_axis_passes_its_limit(limits, built_in, own_registry):
    def marked(query, key, value):
        return torch.full_like(query, 7)

    marked.__module__ = "accel.backends.marked"
    accel.register("sdpa", backend="numba" if built_in else "marked", priority=99, **limits)(marked)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *operands: accel.sdpa(*operands), fullgraph=True, dynamic=True, backend=counter)
    taken = [bool((compiled(*(torch.rand(3, 2, length, 16) for _ in "qkv")) == 7).all()) for length in (40, 49, 67)]
    assert taken == [True, True, False]
    assert counter.frame_count == (2 if built_in and "where" in limits else 3)
