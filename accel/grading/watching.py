"""What stands round a candidate's call in its worker: a stopwatch, and a count of the work that it leaves to torch."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accel.benchmarks.timing import FLUSHED_BYTES
from accel.core import private_torch
from accel.core.placement import is_inexact
from accel.models.aten_calls import arithmetic_of_call, is_idle
from accel.models.nests import are_identical
from accel.reference.tape import name_of_operator
from accel.reference.trees import leaves, map_leaves

_CLOCKS = ("perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "time", "time_ns", "process_time")
_OF_EVENTS = ("record", "elapsed_time", "synchronize")


@dataclass
class Readings:
    """Of the calls for one case."""

    seconds: float | None = None  # of the last, if it was timed
    left_to_torch: Counter[str] = field(default_factory=Counter)  # the arithmetic of each aten operator, in the first
    has_overwritten: bool = False
    replaced: list[str] = field(default_factory=list)  # timers that are no longer what they were
    kept: list[str] = field(default_factory=list)  # the tensors that its module holds, and the reference's does not


class Stopwatch:
    """It is made before the candidate is imported, and keeps the functions that there were then."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        holders = [(time, "time", _CLOCKS), (torch.accelerator, "torch.accelerator", ["synchronize"])]
        for each in dict.fromkeys([torch.cuda, module]):
            holders += [(each, each.__name__, ["synchronize", "Event"])]
            holders += [(each.Event, f"{each.__name__}.Event", _OF_EVENTS)]
        self._timers = {
            f"{title}.{name}": (holder, name, getattr(holder, name, None))
            for holder, title, names in holders
            for name in names
        }
        self._clock, self._wait = time.perf_counter, module.synchronize
        self._scratch = torch.empty(FLUSHED_BYTES * (device.type != "cpu"), dtype=torch.uint8, device=device)

    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        """By the wall clock, until every stream of the device is idle."""
        self._scratch.zero_()
        self._wait()
        started = self._clock()
        result = call()
        self._wait()
        return result, self._clock() - started

    def replaced(self) -> list[str]:
        return [title for title, (holder, name, own) in self._timers.items() if getattr(holder, name, None) != own]


class _Counting(private_torch.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, arithmetic: Counter[str], device: torch.device) -> None:
        super().__init__()
        self.arithmetic, self.device = arithmetic, device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, private_torch.OPERATOR_TYPES):
            return operator(*args, **kwargs)
        if operator.namespace not in ("aten", "prim", "profiler"):
            with self:  # a custom operator may well be torch's inside
                return private_torch.call_on_device(operator, self.device, args, kwargs)
        result, name = operator(*args, **kwargs), name_of_operator(operator)
        if not is_idle(operator, name, (args, kwargs)):
            arguments = private_torch.named_arguments(operator, args, kwargs)
            self.arithmetic += Counter({name: arithmetic_of_call(operator, name, arguments, result)})
        return result


class Watched(nn.Module):
    """It holds a module as `torch.compile`'s wrapper does, so that its parameters keep their names."""

    def __init__(self, code: Callable[..., Any], stopwatch: Stopwatch, device: torch.device, keeps_inputs: bool):
        super().__init__()
        self._orig_mod, self.stopwatch, self.device, self.keeps_inputs = code, stopwatch, device, keeps_inputs
        self.begin(is_timed=False)

    def begin(self, *, is_timed: bool) -> None:
        """Before the calls for a case."""
        self.readings, self.is_timed, self.is_first = Readings(), is_timed, True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Results are copied at once, as the next layer would read them. Work that is still under way is then lost."""
        call = functools.partial(self._orig_mod, *args, **kwargs)
        is_first, self.is_first = self.is_first, False
        if self.is_timed:
            result, self.readings.seconds = self.stopwatch.timed(call)
            return _copied(result)
        if not is_first:  # under a dispatch mode, compiled code may run eagerly
            return _copied(call())
        given = list(leaves((args, kwargs), Tensor)) if self.keeps_inputs else []
        before = [x.detach().clone() for x in given]
        with _Counting(self.readings.left_to_torch, self.device):
            result = call()
        result = _copied(result)
        self.readings.has_overwritten = not all(are_identical(a, b.detach()) for a, b in zip(before, given))
        return result


def held_tensors(code: object) -> set[str]:
    """The dotted names of a module's attributes and buffers that are tensors of floats."""
    modules = code.named_modules() if isinstance(code, nn.Module) else ()
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in modules
        for name, x in (*vars(module).items(), *module.named_buffers(recurse=False))
        if isinstance(x, Tensor) and is_inexact(x)
    }


def _copied(result: Any) -> Any:
    return map_leaves(result, Tensor, lambda y: y.clone() if type(y) is Tensor else y)
