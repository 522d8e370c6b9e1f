"""Calling a kernel on a case, and watching what else it does. This runs in the worker."""

import contextlib
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.backends.native import Native
from accel.core import private_torch
from accel.core.devices import make_current, synchronize
from accel.core.placement import from_numpy, to_numpy
from accel.runtime.interpreter import watching_interpreter
from accel.runtime.memory import FreshMemory, Guarded
from accel.runtime.messages import Poison, Problem, Request, Response, Setup
from accel.runtime.tracing import Tracer
from refimpl.core.arrays import map_slots, owner, slots
from refimpl.core.case import Case
from refimpl.core.dtypes import FLOAT8, NAMES, Array, name_of
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import UPSTREAM
from refimpl.core.results import flatten
from refimpl.verdict.answer_key import NO_BACKWARD, NO_GRADIENT

_LONGEST_MESSAGE = 600


class _Found(Exception):
    """Carries a Problem out of a call."""


class _Entering(torch.autograd.Function):
    """Gives a kernel that may overwrite its input a tensor that is not a leaf, but has the input's memory."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Executor:
    def __init__(self, function: Callable[..., Any], setup: Setup) -> None:
        self.function, self.setup, self.device = function, setup, torch.device(setup.device)
        self._operands: dict[tuple[Any, ...], Guarded] = {}
        self._fresh, self._tracer = FreshMemory(), Tracer()
        make_current(self.device)

    def run(self, request: Request, on_interpreting: Callable[[], None] = lambda: None) -> Response:
        response, case = Response(), request.case
        try:
            with watching_interpreter(response.interpretation, on_interpreting):
                for earlier in case.earlier:
                    with contextlib.suppress(Exception):  # only the last call is on trial
                        for poison in request.poisons:
                            self._call(earlier, poison, request.saved, Response())
                for poison in request.poisons:
                    self._call(
                        case, poison, request.saved, response, is_traced=request.is_traced and not response.results
                    )
        except _Found as found:
            response.problem = found.args[0]
        except (Exception, SystemExit) as error:
            response.problem = self._unsupported(error) or describe_error(error)
            response.needs_restart = response.problem.symptom == "out of memory" or not self._device_works()
        finally:
            self._operands.clear()
            self._fresh.guards.clear()
        return response

    def _unsupported(self, error: BaseException, *, in_backward: bool = False) -> Problem | None:
        """torch's own kernels refuse with errors of several types, and may have a forward without a backward."""
        if not (isinstance(self.function, Native) and self.function.is_refusal(error)):
            return None
        first_sentence = re.split(r"(?<=[a-z')])\.\s", str(error), maxsplit=1)[0]
        text = f"{type(error).__name__}: {' '.join(first_sentence.split())[:_LONGEST_MESSAGE]}"
        if in_backward:
            return Problem("refusal", f"in the backward, {text}", "backward", signature=_signature(text))
        return Problem("refusal", text, signature=_signature(text))

    def _device_works(self) -> bool:
        try:
            synchronize(self.device)
        except RuntimeError:
            return False
        return True

    def _call(
        self, case: Case, poison: Poison, saved: Mapping[str, Array], response: Response, *, is_traced: bool = False
    ) -> None:
        operator, fresh = case.operator, self._fresh
        fresh.poison, fresh.guards = poison.fresh, []
        operands = self._load(case, poison.guards)
        values = map_slots(case.values, lambda slot, _: operands[slot].given)
        for name in case.requires_grad:
            values[name].requires_grad_()
        arguments = operator.bind(*case.split(values)) | {
            name: from_numpy(x).to(self.device) for name, x in saved.items()
        }
        if any(name in case.values for name in operator.random_options):
            torch.manual_seed(case.seed)
        with torch.set_grad_enabled(not case.no_grad), self._watching_torch(), self._noting(response, is_traced):
            arguments |= {
                name: _Entering.apply(values[name]) for name in self.setup.clobbers if name in case.requires_grad
            }
            overwritable = (name for name in self.setup.clobbers if name in case.requires_grad and not case.no_grad)
            versions = {name: private_torch.version_of(arguments[name]) for name in overwritable}
            synchronize(self.device)
            with self._poisoning(case):
                result = self.setup.convention.call(self.function, operator, arguments)
            if case.invalid:
                synchronize(self.device)
                response.results.append({})
                return
            outputs = self._outputs(case, result, values)
            results = self._read(case, outputs)
            if case.requires_grad and not case.no_grad:
                try:
                    with self._poisoning(case):
                        gradients = self._gradients(case, outputs, values)
                except Exception as error:
                    unsupported = self._unsupported(error, in_backward=True)
                    response.backward_problem = unsupported or _in_backward(describe_error(error))
                    if response.backward_problem.symptom == "out of memory" or not self._device_works():
                        raise
                else:
                    results = [a | b for a, b in zip(results, self._read(case, gradients))]
        for name, version in versions.items():
            if (
                version is not None
                and version == private_torch.version_of(arguments[name])
                and operands[name].is_changed
            ):
                response.unrecorded_write = name
        may_change = {*operator.spec.in_place, *self.setup.clobbers}
        damage = (each.damage(slot, may_change=owner(slot) in may_change) for slot, each in operands.items())
        if problem := next(filter(None, damage), None) or fresh.damage():
            raise _Found(problem)
        response.results += results

    def _poisoning(self, case: Case) -> Any:
        return self._fresh.active() if self.setup.poisons_fresh_memory and not case.tiling else contextlib.nullcontext()

    @contextlib.contextmanager
    def _noting(self, response: Response, is_traced: bool) -> Iterator[None]:
        started = time.monotonic()
        try:
            with self._tracer.tracing(response.activity) if is_traced else contextlib.nullcontext():
                yield
        finally:
            response.activity.seconds.append(time.monotonic() - started)

    def _load(self, case: Case, poison: float) -> dict[str, Guarded]:
        """Within a request, an operand keeps its address for as long as it keeps its shape and strides."""
        operands = {}
        for slot, array in slots(case.values):
            if slot in case.same[1:]:
                continue
            view, tiling = case.view(slot, array.shape), case.tiling
            key = (slot, array.shape, array.dtype, view, case.offset)
            if key not in self._operands:
                times = tiling.times if tiling and owner(slot) in tiling.operands else 1
                self._operands[key] = Guarded(array, view, self.device, offset=case.offset, times=times)
            operands[slot] = self._operands[key]
            operands[slot].load(array, poison, is_lazy=slot == case.lazy)
        return case.aliased(operands)

    def _outputs(self, case: Case, result: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        if in_place := case.operator.spec.in_place:
            return dict(slots({name: values[name] for name in in_place}))
        try:
            return flatten(case.operator, tuple(result) if isinstance(result, list) else result)
        except InvalidInput as error:
            raise _Found(Problem("bad result", str(error).rstrip("."))) from None

    def _gradients(self, case: Case, outputs: Mapping[str, Tensor], values: Mapping[str, Any]) -> dict[str, Any]:
        operator, upstream = case.operator, values[UPSTREAM]
        pairs = zip(operator.upstream, upstream if isinstance(upstream, list) else [upstream])
        usable = [(outputs[name], g) for name, g in pairs if name in outputs and outputs[name].requires_grad]
        if usable := [(output, g) for output, g in usable if output.shape == g.shape]:
            torch.autograd.backward(*zip(*usable))
        names = [name for name in case.requires_grad if name not in case.same[1:] and values[name].grad is not None]
        return {str(operator.spec.operands[name].gradient): values[name].grad for name in names}

    def _read(self, case: Case, tensors: Mapping[str, Any]) -> list[dict[str, Array]]:
        """Copies on the host. Of a repeated case, each element's least and greatest value over the repeats."""
        synchronize(self.device)
        for slot, tensor in tensors.items():
            if wrong := self._why_not_plain(tensor):
                raise _Found(Problem("bad result", f"{slot} {wrong}"))
        if case.tiling is None:
            return [{slot: to_numpy(tensor) for slot, tensor in tensors.items()}]
        times, low, high = case.tiling.times, {}, {}
        for slot, tensor in tensors.items():
            repeats = (
                tensor.detach().unflatten(0, (times, -1)) if tensor.ndim and len(tensor) % times == 0 else tensor[None]
            )
            low[slot], high[slot] = (to_numpy(_by_parts(extreme, repeats)) for extreme in (torch.amin, torch.amax))
        return [low, high]

    def _why_not_plain(self, tensor: Any) -> str | None:
        """A subclass could put off its work until it is read, or answer a comparison as it likes."""
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return f"is a {type(tensor).__name__}; it must be a plain, dense torch.Tensor"
        if tensor.device.type != self.device.type:
            return f"is on {tensor.device}; it must be on {self.device}, with the inputs"
        return None if name_of(tensor.dtype) in NAMES else f"has dtype {name_of(tensor.dtype)}"

    @contextlib.contextmanager
    def _watching_torch(self) -> Iterator[None]:
        if not self.setup.forbidden:
            yield
            return
        with torch.autograd.profiler.profile() as profile:
            yield
        for name in (event.name for event in profile.function_events):
            if name.startswith(("aten::", "torch_attn::")) and any(part in name for part in self.setup.forbidden):
                raise _Found(Problem("fallback", f"the kernel called torch's own {name}", "fallback"))


def _by_parts(extreme: Callable[[Tensor, int], Tensor], repeats: Tensor) -> Tensor:
    """Complex numbers have no order, but their parts do. Of 8-bit floats, torch compares only the bits."""
    if name_of(repeats.dtype) in FLOAT8:
        return extreme(repeats.view(torch.uint8), 0).view(repeats.dtype)
    if not repeats.is_complex():
        return extreme(repeats, 0)
    return torch.complex(extreme(repeats.real, 0), extreme(repeats.imag, 0))


def _in_backward(problem: Problem) -> Problem:
    """Once the forward has taken a call that needs gradients, it is too late to refuse it."""
    if problem.symptom != "refusal":
        return problem
    return Problem(NO_GRADIENT, f"{NO_GRADIENT}, since the backward raised {problem.text.rstrip('.')}. {NO_BACKWARD}")


def describe_error(error: BaseException) -> Problem:
    message = " ".join(
        str(error).partition("\nSearch for `cuda")[0].split()
    )  # the rest is the same for every CUDA error
    message = message if len(message) <= _LONGEST_MESSAGE else f"{message[:200]} … {message[200 - _LONGEST_MESSAGE :]}"
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    if isinstance(error, NotImplementedError):
        return Problem("refusal", text, signature=_signature(text))
    libraries = (str(Path(torch.__file__).parent.parent), str(Path(__file__).parent.parent))
    # Triton's interpreter wraps an error, and only that has the line within the kernel.
    inner = error.__cause__ if type(error).__name__ == "InterpreterError" and error.__cause__ else error
    stack = [*traceback.extract_tb(error.__traceback__), *traceback.extract_tb(inner.__traceback__)]
    frames = [each for each in stack if not each.filename.startswith(libraries)]
    place = f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in message
    advice = ". Triton found no GPU; set TRITON_INTERPRET=1 to run on the CPU" if "0 active drivers" in message else ""
    text = f"raised {text}{advice}{place}"
    return Problem("out of memory", text) if is_memory else Problem("exception", text, signature=_signature(text))


def _signature(text: str) -> str:
    """Other people's exceptions are nothing but words, so two are taken to be one if only sizes and dtypes differ."""
    return re.sub(r"[\d\s,()\[\]-]+|b?float|double|half", "", text.lower())[:60]
