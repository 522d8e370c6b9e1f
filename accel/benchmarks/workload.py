"""What a benchmark is made of: workloads, the contenders that run them, and their random inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accel.benchmarks.results import Timing
from accel.benchmarks.running import Arguments, Part, Run, by_spec
from accel.core import private_torch
from accel.core.discovery import torch_function
from refimpl.core.calls import Call
from refimpl.core.operators import find_operator

Sampler = Callable[[Run], Iterator[Part]]
COMPILE = "compile"


@dataclass(frozen=True)
class Contender:
    """`prepare` takes the operator's arguments, does what is not to be timed, and returns what is."""

    prepare: Callable[..., Callable[[], Any]]
    within: Callable[[], Any] = contextlib.nullcontext  # a context manager that is entered once


def calling(function: Callable[..., Any], within: Callable[[], Any] = contextlib.nullcontext) -> Contender:
    return Contender(functools.partial(functools.partial, function), within)


def compiling(function: Callable[..., Any]) -> Contender:
    def prepare(*args: Any, **kwargs: Any) -> Callable[[], Any]:
        torch.compiler.reset()  # or after a few shapes it would stop compiling
        return functools.partial(torch.compile(lambda *given: function(*given, **kwargs), dynamic=False), *args)

    return Contender(prepare, private_torch.keeping_saved_buffers)


def torch_peers(op: str, *, compiled: bool = True, **options: Any) -> dict[str, Contender]:
    """The function that the operator's spec names, as it is and compiled. `options` are defaults for it."""
    if (own := torch_function(find_operator(op))) is None:
        return {}
    function = functools.partial(own, **options) if options else own
    return {"eager": calling(function), **({COMPILE: compiling(function)} if compiled else {})}


def _fewest_bytes(run: Run) -> tuple[int, int]:
    """Forward and backward, with each input read once and each result written once."""
    inputs = run.bytes_of(run.operands.arguments)
    return inputs + run.bytes_of(run.outputs), inputs + run.bytes_of(run.operands.upstream, run.operands.leaves)


@dataclass(frozen=True)
class Method:
    """How an operator is benchmarked. The defaults need only its spec."""

    peers: Mapping[str, Contender] = field(default_factory=dict)
    sample: Sampler | None = by_spec  # None for what is not judged
    flops: Callable[[Call], tuple[float, float]] = lambda call: (0, 0)  # in matrix products, forward and backward
    traffic: Callable[[Run], tuple[int, int]] = _fewest_bytes
    ready: Callable[..., Callable[[], Any]] | None = None  # a `prepare` for built-in kernels, that takes `backend`


class Inputs:
    """Random tensors, made on the device. The same seed gives the same ones."""

    def __init__(self, device: torch.device, dtype: str, seed: int) -> None:
        self.device, self.dtype, self.seed = device, dtype, seed
        torch.manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0, layout: str = "dense") -> Tensor:
        return self.empty(*shape, layout=layout).normal_(0, std)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0, layout: str = "dense") -> Tensor:
        return self.empty(*shape, layout=layout).uniform_(low, high)

    def empty(self, *shape: int, layout: str = "dense") -> Tensor:
        """A sliced tensor is the first half of each row, and a permuted one is BSHD memory."""
        new = functools.partial(torch.empty, dtype=getattr(torch, self.dtype), device=self.device)
        if layout == "dense":
            return new(shape)
        if layout == "sliced":
            return new(*shape[:-1], 2 * shape[-1])[..., : shape[-1]].detach()
        a, b = {"transposed": (-2, -1), "permuted": (-3, -2)}[layout]
        swapped = list(shape)
        swapped[a], swapped[b] = shape[b], shape[a]
        return new(swapped).transpose(a, b).detach()

    def lengths(self, count: int, longest: int) -> Tensor:
        """From a quarter of the longest to all of it, shuffled. Their sum does not depend on the seed."""
        return torch.linspace(longest, max(longest // 4, 1), count).long()[torch.randperm(count)].to(self.device)


@dataclass(frozen=True)
class Workload:
    group: str
    label: str
    op: str
    make: Callable[[Inputs], Arguments]  # the arguments that are set, and perhaps the upstream gradient
    method: Method
    dtypes: tuple[str, ...] = ("bfloat16",)
    leaves: tuple[str, ...] = ()  # the operands that require a gradient; with none, only the forward is timed
    feed: Callable[[Arguments], Arguments] = dict  # what public functions and peers are sent in their place
    own: Contender | None = None  # what is on trial, if that is not a call of the kernel
    timer: Callable[[Callable[[], Any], float], Timing] | None = None  # if the device's clock does not serve
    is_long: bool = False  # it runs only when asked for by name, and has no time limit
