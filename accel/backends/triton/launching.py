"""Launching kernels with little work on the host.

Triton takes longer to work out which compiled variant a call needs than a short kernel runs. So a *planner* turns the
form of a call (shapes, strides, dtypes, options) into a `Launch` once, and later calls of that form only pass tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources

from accel.backends.triton import compat
from accel.core.private_torch import current_gpu, raw_stream

Planner = TypeVar("Planner", bound=Callable[..., Any])

ALIGNED = 16  # Triton compiles one kernel for all the numbers and addresses that are multiples of this
_MOST_PLANS = 512


class Launch:
    """A kernel whose grid and trailing arguments are fixed. Call it with the leading ones, a tensor first.

    The leading arguments must have the same types, dtypes and alignment every time.
    """

    def __init__(self, kernel: Any, programs: int, *fixed: Any, **settings: Any) -> None:
        self._kernel, self._programs, self._fixed = kernel, programs, fixed
        self._settings = {"enable_fp_fusion": True, **settings}  # its default differs between releases
        self._direct: compat.Launcher | None = None

    def __call__(self, *arguments: Any) -> None:
        first, device = arguments[0], arguments[0].get_device()
        if self._direct is not None and device == current_gpu():
            self._direct(raw_stream(device), self._for_launcher(arguments))
        elif self._programs:
            with _on_device_of(first):
                compiled = self._through_triton(*self._for_triton(arguments), *self._fixed)
            if first.is_cuda and compat.decide(compat.LAUNCHER, device).is_used:
                self._direct = self._launcher(compiled)

    def _for_triton(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def _for_launcher(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def _through_triton(self, *arguments: Any) -> Any:
        """A kernel whose pipeline does not fit in the device's shared memory gets a shorter one."""
        while True:
            try:
                return self._kernel[(self._programs,)](*arguments, **self._settings)
            except OutOfResources:
                if self._settings.get("num_stages", 1) == 1:
                    raise
                self._settings["num_stages"] -= 1

    def _launcher(self, compiled: Any) -> compat.Launcher | None:
        return compat.direct_launcher(compiled, self._programs, self._fixed)


def planned(planner: Planner) -> Planner:
    """Remember a planner's results by the form of its positional arguments. They must hold none of the tensors."""
    plans: dict[Any, Any] = {}

    @functools.wraps(planner)
    def remembered(*arguments: Any) -> Any:
        key = tuple(
            [
                (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % ALIGNED) if isinstance(x, Tensor) else x
                for x in arguments
            ]
        )
        plan = plans.get(key)
        if plan is None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plan = plans[key] = planner(*arguments)
        return plan

    return cast(Planner, remembered)


def multiprocessors(tensor: Tensor) -> int:
    """How many programs the tensor's device runs side by side, at one for each."""
    if tensor.is_cpu:  # the interpreter: few, so that small inputs already share work out
        return 4
    properties = torch.get_device_module(tensor.device).get_device_properties(tensor.device)
    return int(getattr(properties, "multi_processor_count", None) or properties.gpu_subslice_count)


def capability(tensor: Tensor) -> int:
    """An NVIDIA GPU's major version, 9 for Hopper. 0 for any other device."""
    return torch.cuda.get_device_capability(tensor.device)[0] if tensor.is_cuda and torch.version.cuda else 0


def _on_device_of(tensor: Tensor) -> Any:
    """Triton launches on the current device, whichever holds the tensors."""
    return contextlib.nullcontext() if tensor.is_cpu else torch.get_device_module(tensor.device).device(tensor.device)


@triton.jit  # type: ignore[untyped-decorator]
def _affine(
    OUT: tl.tensor, X: tl.tensor, ABSENT: tl.tensor, steps: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + at, tl.load(X + at * steps[0]) * scale + steps[1] + (steps[2] >> 32))


def check() -> None:
    """Raise unless the direct launcher passes each kind of argument that our kernels take. `compat` calls this."""
    launch = Launch(_affine, 3, (1, 7, 5 << 32), 0.5, 64)
    for start in (0, 1000):  # through Triton, then directly
        x = torch.arange(start, start + 3 * 64, dtype=torch.float32, device="cuda")
        launch(out := torch.zeros_like(x), x, None)
        if not torch.equal(out, x * 0.5 + 12):
            raise ArithmeticError("a kernel got the wrong arguments")
