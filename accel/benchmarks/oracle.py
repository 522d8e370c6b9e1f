"""The oracle's own speed, on the CPU, beside plain numpy and torch in float64."""

import functools
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import refimpl
from accel.benchmarks.families import activations, attention, losses, optimizers
from accel.benchmarks.results import Timing
from accel.benchmarks.workload import Contender, Method, Workload
from refimpl.core.case import Case
from refimpl.core.operators import UPSTREAM
from refimpl.verdict.answer_key import AnswerKey

_SDPA = "scaled_dot_product_attention"
_FLOAT64 = ("float64",)


def workloads(length: int = 1024, side: int = 2048, longest: int = 32768) -> Iterator[Workload]:
    shape = attention.Shape(1, 12, length, 64)
    peers = {"numpy": _on_arrays(_numpy_attention), **{name: attention.PEERS[name] for name in ("flash", "math")}}
    method = Method(peers, None, attention.flops)
    yield Workload("oracle-attention", shape.label, _SDPA, shape.arguments, method, _FLOAT64, own=_reference(_SDPA))
    method = Method({"math": replace(attention.PEERS["math"], prepare=_values_and_gradients)}, None)
    for label, prepare in ((shape.label, _bounds), (f"{shape.label}-spread", _bounds_and_variances)):
        yield Workload("oracle-bounds", label, _SDPA, shape.arguments, method, _FLOAT64, own=Contender(prepare))
    for family in (activations, losses):
        for label, (op, options) in family.VARIANTS.items():
            make: Any = functools.partial(family.arguments, side, "dense", options)
            make = functools.partial(make, op=op) if family is losses else make
            method = Method({"eager": family.METHODS[op].peers["eager"]}, None)
            yield Workload("oracle-elementwise", label, op, make, method, _FLOAT64, own=_reference(op))
    yield optimizers.step_workload("oracle-adam", "fused_adam", "10x1M", [(length * length,)] * 10, loop=True)
    own = Contender(lambda *operands: functools.partial(_in_fresh_process, longest))
    make, label = attention.Shape(1, 1, 1, 64).arguments, attention.Shape(1, 1, longest, 64).label
    row = Workload("oracle-memory", label, _SDPA, make, Method(sample=None), ("float32",), own=own)
    yield replace(row, timer=lambda call, seconds: call(), is_long=True)


def _on_arrays(function: Callable[..., Any]) -> Contender:
    return Contender(lambda *args, **kwargs: functools.partial(function, *(x.numpy() for x in args), **kwargs))


def _reference(op: str) -> Contender:
    return _on_arrays(getattr(refimpl, op))


def _numpy_attention(q: Any, k: Any, v: Any) -> Any:
    s = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    p = np.exp(s - s.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True) @ v


def _with_upstream(operands: tuple[Tensor, ...]) -> list[Any]:
    return [x.float().numpy() for x in (*operands, torch.randn_like(operands[0]))]


def _bounds(*operands: Tensor) -> Callable[[], Any]:
    """The truth and bounds, forward and backward, for a float32 kernel."""
    *arrays, upstream = _with_upstream(operands)
    return lambda: (refimpl.expect(_SDPA, *arrays), refimpl.expect(f"{_SDPA}_backward", upstream, *arrays))


def _bounds_and_variances(*operands: Tensor) -> Callable[[], Any]:
    """As the validator needs them, for the test of the spread too."""
    arrays = _with_upstream(operands)
    case = Case(_SDPA, dict(zip((*attention.LEAVES, UPSTREAM), arrays)), requires_grad=attention.LEAVES)
    return lambda: AnswerKey(case).truths(frozenset())


def _values_and_gradients(*operands: Tensor) -> Callable[[], Any]:
    q, k, v = (x.detach().requires_grad_() for x in operands)
    upstream = torch.randn_like(q)
    return lambda: torch.autograd.grad(F.scaled_dot_product_attention(q, k, v), (q, k, v), upstream)


def _in_fresh_process(length: int) -> Timing:
    """A process's peak memory cannot be reset, and would include torch."""
    command = [sys.executable, "-m", "accel.benchmarks.oracle_memory", str(length)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    if done.returncode:
        raise RuntimeError(f"the oracle's process ended with status {done.returncode}: {done.stderr[-300:]}")
    seconds, peak = json.loads(done.stdout)
    return Timing(seconds, seconds, seconds, 1, seconds, peak_bytes=peak)
