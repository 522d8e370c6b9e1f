"""The host's time in dispatch: public functions that lead to a kernel which does nothing."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from accel.benchmarks.families import activations, attention, optimizers
from accel.benchmarks.timing import on_host
from accel.benchmarks.workload import Contender, Method, Workload
from accel.dispatch.registry import register
from accel.functions import FUNCTIONS


def workloads(large: bool) -> Iterator[Workload]:
    lists = functools.partial(optimizers.arguments, "fused_adam", [(8,) * len(each) for each in optimizers.GPT2])
    calls: dict[str, Any] = {
        "gelu": functools.partial(activations.arguments, 8, "dense", {}),
        "scaled_dot_product_attention": attention.Shape(2, 4, 16, 64, causal=True).arguments,
        "fused_adam": lists,
    }
    for op, make in calls.items():
        own = Contender(functools.partial(_to_idle_kernel, op))
        yield Workload("dispatch", op, op, make, Method(sample=None), ("float32",), own=own, timer=on_host)


def _to_idle_kernel(op: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    register(op, backend="idle")(_idle)
    return functools.partial(FUNCTIONS[op], *args, backend="idle", **kwargs)


def _idle(*args: Any, is_causal: bool = False) -> None:
    pass
