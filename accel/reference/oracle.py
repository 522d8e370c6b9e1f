"""A reference's answers to the validator's cases."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.core.placement import from_numpy, tensors
from accel.reference.forms import AFTER, Caller, Code, Form
from accel.reference.sampling import Sampled, storage_type, undisturbed
from accel.reference.tape import Program, UnusableReference, as_numbers, guarded
from refimpl.cases.probing import Untestable
from refimpl.core.arrays import slots
from refimpl.core.calls import Call
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import UPSTREAM
from refimpl.verdict.expected import Expectation, Truth
from refimpl.verdict.verdict import Verdict

REFUSED = "cases that the reference does not take"
TOO_LARGE = "cases whose truth does not fit in memory"
_NO_DEPENDENCE = 1e-9  # a result that moves less when a NaN is replaced by a number need not be NaN
_LARGEST_PLACED = 1 << 28  # elements that an operand's strides may span, for the reference to be given those strides


@dataclass(frozen=True, eq=False)
class Oracle:
    code: Code
    form: Form
    device: str
    target: str | None = None  # how the command line finds the reference again
    remarks: tuple[str, ...] = ()  # what its cases leave out
    preparation: float = 0.0  # seconds that trying the reference out has taken

    def expectation(self, call: Call) -> Expectation:
        return _SampledExpectation(call, self)

    def program(self, is_backward: bool, values: Mapping[str, Any], *, is_short: bool = False) -> Program:
        """With the options that are among the `values`."""
        options = {name: values[name] for name in self.form.options if name in values}
        caller = Caller(self.code, self.form, is_short, options)
        return functools.partial(guarded, caller.gradients if is_backward else caller.outputs_and_updates)

    def sampled(self, arguments: Mapping[str, Any], is_backward: bool) -> Sampled:
        inputs, repeats = self.on_device(dict(slots(arguments))), self.form.folding.repeats
        dtype = storage_type(inputs.values())
        shortcut = self.program(is_backward, arguments, is_short=True)
        with _untestable():
            return Sampled(self.program(is_backward, arguments), inputs, dtype, shortcut, repeats)

    def on_device(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        return {slot: from_numpy(x).to(self.device) for slot, x in arrays.items()}

    def placed(self, case: Case) -> dict[str, Tensor] | None:
        """A case's tensors as the kernel gets them, unless their strides span too much memory."""
        if any(case.view(slot, x.shape).span(x.shape) > _LARGEST_PLACED for slot, x in slots(case.values)):
            return None
        upstream = self.on_device(dict(slots({UPSTREAM: case.values.get(UPSTREAM)})))
        placed = dict(zip(self.form.operands, tensors(case, self.device)[0]))
        return (
            placed | {name: placed[name].requires_grad_() for name in case.requires_grad if not case.no_grad} | upstream
        )

    def why_not(self, case: Case, *, has_raised: bool) -> str | None:
        """A kernel need not take what its reference does not: strides that `view` refuses, or values that give NaN."""
        try:
            with _untestable(), undisturbed(torch.device(self.device)):
                if (placed := self.placed(case)) is None:
                    return None
                are_finite = all(as_numbers(x).isfinite().all() for x in placed.values())
                results = self.program(bool(case.requires_grad) and not case.no_grad, case.values)(placed)
        except Untestable as error:
            return str(error)
        return REFUSED if has_raised and are_finite and any(y.isnan().any() for y in results.values()) else None


@contextlib.contextmanager
def _untestable() -> Iterator[None]:
    """Whatever goes wrong with the reference is no finding against the kernel."""
    try:
        yield
    except Untestable:
        raise
    except (torch.OutOfMemoryError, MemoryError):
        raise Untestable(TOO_LARGE) from None
    except torch.AcceleratorError as error:
        reason = str(error).partition("\n")[0]
        raise InvalidInput(
            f"the reference raised {reason!r}, after which this process cannot use the device."
        ) from None
    except UnusableReference as error:
        raise Untestable(f"cases in which the reference gives no truth, since {str(error).rstrip('.')}") from None
    except Exception:
        raise Untestable(REFUSED) from None


class _SampledExpectation(Expectation):
    def __init__(self, call: Call, oracle: Oracle) -> None:
        super().__init__(call)
        self._oracle, self._arrays = oracle, dict(slots(call.arguments))
        self._found: dict[frozenset[str], dict[str, Truth]] = {}
        self._looked_at: list[tuple[Any, ...]] = []

    @functools.cached_property
    def _sampled(self) -> Sampled:
        return self._oracle.sampled(self.call.arguments, self.operator.is_backward)

    def _evaluate(self, arguments: Mapping[str, Any]) -> Any:
        with _untestable():
            is_own = arguments is self.arguments
            inputs = {} if is_own else {slot: from_numpy(x) for slot, x in slots(arguments)}
            inputs = {s: x if x.is_floating_point() else from_numpy(self._arrays[s]) for s, x in inputs.items()}
            values = self._sampled.values if is_own else self._sampled.values_at(inputs)
        return tuple(values.get(slot) for slot in self.operator.outputs)

    def _not_finite(self, slot: str, x: Array) -> Array:
        odd = super()._not_finite(slot, x)
        return odd & (x != -np.inf) if odd.any() and self._sampled.tape.feeds_softmax(slot) else odd

    def dtype_of(self, slot: str) -> str:
        return self._sampled.dtypes[slot]

    def is_beyond_doubt(self, case: Case, verdict: Verdict) -> bool:
        return not (case.views or case.lazy) and self._sampled.is_beyond_doubt(verdict)

    def look_closer(self, case: Case) -> bool:
        if (layout := (case.lazy, case.requires_grad, *case.views.items())) in self._looked_at:
            return False
        self._looked_at.append(layout)
        with _untestable():
            if is_new := self._sampled.look_closer(self._oracle.placed(case)):
                self._found.clear()
        return is_new

    def truths(self, dtype: str, allow: frozenset[str], *, spread: bool = True) -> dict[str, Truth]:
        if allow not in self._found:
            with _untestable(), np.errstate(all="ignore"):
                self._found[allow] = {slot: self._truth(slot, x) for slot, x in self._sampled.truths(allow).items()}
        return self._found[allow]

    def _truth(self, slot: str, truth: Truth) -> Truth:
        if slot.endswith(AFTER) and (before := self.arguments.get(slot.removesuffix(AFTER))) is not None:
            truth = replace(truth, before=before if before.shape == truth.value.shape else None)
        is_nan = np.isnan(truth.value)
        if self._odd and truth.value.dtype.kind in "fc":
            return self._near_odd_inputs(slot, replace(truth, error=np.where(is_nan, _NO_DEPENDENCE, truth.error)))
        # NaN from finite inputs, as of 0 / 0, means that they are outside what the reference takes.
        return replace(truth, undefined=truth.undefined | is_nan)
