"""`check`, `assert_correct` and `expect`: the verdict on one result, with no tolerance to choose."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from refimpl.core.allowances import ALLOWANCES, parse_allowances
from refimpl.core.arrays import as_numpy, is_complex, is_float, map_slots, owner, slots, widen
from refimpl.core.calls import Call
from refimpl.core.dtypes import FLOATING, FORMATS, Array, format_of, name_of, parse_dtype, round_to
from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.core.host_calls import cast_dtype, read_call, widened
from refimpl.core.operators import find_operator
from refimpl.core.results import flatten, learned, refill
from refimpl.core.results import result_dtype as usual_dtype
from refimpl.defining.references import evaluate
from refimpl.verdict.expected import Expectation, Truth
from refimpl.verdict.judge import judge_all
from refimpl.verdict.verdict import Verdict

_ONE_ROUNDING, _MANY_ROUNDINGS = 2.0**-7, 2.0**-4  # one and eight units in the last place of bfloat16


@dataclass(frozen=True)
class Expected:
    """What `expect` gives.

    Attributes:
        value: What the reference returns, in float64.
        bound: The error that each element may have, arranged like `value`. It is infinite where nothing is judged.
    """

    value: Any
    bound: Any


def check(result: Any, op: str, /, *args: Any, allow: Iterable[str] = (), **kwargs: Any) -> Verdict:
    """Judge what a kernel returned for `op(*args, **kwargs)`.

    Args:
        result: What the kernel returned: an array, or several in the operator's order. Its dtype says how finely it was
            stored. Parts that are None, or left off the end, are not judged. If the kernel works in place, pass what it
            left here, and copies from before the call as the arguments.
        op: An operator's name. For its gradients, add `_backward` and pass the upstream gradient first.
        *args: The values that the kernel saw, as numpy, torch or JAX arrays, or lists. They are never changed.
        allow: The names of further roundings that the kernel makes, such as `"tf32"`. See docs/verdict.md#allowances.
        **kwargs: The operator's other arguments.

    Raises:
        InvalidInput: The call is not valid, or the result shares memory with an argument, which the kernel may then
            have overwritten. An argument that the operator hands on unchanged is exempt if torch has seen no write to
            it.

    Examples:
        >>> import numpy as np
        >>> x = np.float32([-2.0, 3.0])
        >>> check(np.maximum(x, x / 100), "leaky_relu", x).status, check(np.maximum(x, 0), "leaky_relu", x).status
        ('pass', 'fail')
    """
    operator, allowed = find_operator(op), parse_allowances(allow)
    parts = flatten(operator, result)
    call = read_call(operator, args, kwargs)
    results = {slot: as_numpy(part, f"the result's {slot}") for slot, part in parts.items()}
    refuse_overwritten_inputs(call, dict(zip(operator.signature.parameters, args)) | kwargs, parts)
    if operator.is_backward and (cast := cast_dtype(operator, kwargs)):
        results = {slot: _before_widening(result, cast) for slot, result in results.items()}
    expectation = Expectation(_taught(call, results))
    dtype = _storage_of(results, call)
    truths = expectation.truths(dtype, allowed) if parts else expectation.values
    if not parts and truths:
        raise InvalidInput(f"the result holds nothing to judge; {operator.name} returns {listing(operator.outputs)}.")
    for slot in parts.keys() - truths.keys():
        raise InvalidInput(f"the result holds {slot}, but this call returns only {listing(truths)}.")
    verdict = judge_all(results, expectation.truths(dtype, allowed)) if results else Verdict((), "")
    if verdict.status != "fail":
        absent = dict.fromkeys(owner(slot) for slot in truths if slot not in parts)
        return (
            Verdict(verdict.outputs, f"not judged, as the result lacks them: {listing(absent)}") if absent else verdict
        )
    if not all(hasattr(part, "dtype") for part in parts.values()):
        return Verdict(verdict.outputs, "Python numbers are judged as float64; pass an array of the kernel's dtype")
    cure = curing_allowance(lambda more: judge_all(results, expectation.truths(dtype, more)), allowed)
    wrong = {each.slot: results[each.slot] for each in verdict.outputs if each.status == "fail"}
    is_offered = cure and is_of_roundings_size(cure, expectation, wrong, expectation.truths(dtype, allowed))
    notes = _notes_on_casts(call, wrong)
    if cure and is_offered:
        cured = judge_all(wrong, expectation.truths(dtype, allowed | {cure}))
        notes.append(allowance_note(cure) + ("" if cured.ok else ", and here it leaves the verdict inconclusive"))
    return Verdict(verdict.outputs, ". Or it ".join(notes)) if notes else verdict


def _notes_on_casts(call: Call, wrong: Mapping[str, Array]) -> list[str]:
    """A result in another float type than the call gives may have been cast afterwards, or its inputs before."""
    dtypes = {name: dtype if dtype in FLOATING else "float64" for name, dtype in call.dtypes.items()}
    for slot, result in wrong.items():
        own, usual = name_of(result.dtype), usual_dtype(call.operator, slot, dtypes, call.facts)
        if own != usual and {own, usual} <= set(FLOATING) and call.facts["dtype"] in FLOATING:
            advice = "Pass the result in the dtype that the kernel gave it, and the inputs as the kernel saw them"
            return [f"{slot} is {own}, where these inputs give {usual}. {advice}"]
    return []


def assert_correct(result: Any, op: str, /, *args: Any, allow: Iterable[str] = (), **kwargs: Any) -> None:
    """Raise AssertionError if `check` fails the result, and warn if it is inconclusive.

    It also warns of a gradient that is None, if its operand requires one.

    Args:
        result: What the kernel returned, as for `check`.
        op: An operator's name.
        *args: The values that the kernel saw.
        allow: The names of further roundings that the kernel makes.
        **kwargs: The operator's other arguments.
    """
    __tracebackhide__ = True
    verdict = check(result, op, *args, allow=allow, **kwargs)
    if verdict.status == "fail":
        raise AssertionError(f"{op}: {verdict}")
    if verdict.status == "inconclusive":
        warnings.warn(f"{op}: {verdict}", stacklevel=2)
    if lost := _lost_gradients(result, op, args, kwargs):
        text = f"{op}: {listing(lost)} requires a gradient, but the result has None for it, which is not judged"
        warnings.warn(text, stacklevel=2)


def _lost_gradients(result: Any, op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
    """A kernel that detaches an operand leaves None in its `.grad`."""
    operator = find_operator(op)
    if not (operator.is_backward and isinstance(result, tuple | list)):
        return []
    given = dict(zip(operator.signature.parameters, args)) | dict(kwargs)
    absent = (output.like for output, part in zip(operator.outputs.values(), result) if part is None)
    return [f"`{name}`" for name in absent if name and getattr(given.get(name), "requires_grad", False)]


def expect(op: str, /, *args: Any, allow: Iterable[str] = (), result_dtype: object = None, **kwargs: Any) -> Expected:
    """The truth of `op(*args, **kwargs)`, and how far from it each element of a correct result may lie.

    Args:
        op: An operator's name, as for `check`.
        *args: The values that the kernel will see.
        allow: The names of further roundings that the kernel makes.
        result_dtype: The dtype in which the result is stored. By default it is the inputs'.
        **kwargs: The operator's other arguments.

    Examples:
        >>> import numpy as np
        >>> expected = expect("leaky_relu", np.float16([3.0]))
        >>> expected.value, expected.bound
        (array([3.]), array([0.00097656]))
    """
    operator, allowed = find_operator(op), parse_allowances(allow)
    expectation = Expectation(read_call(operator, args, kwargs))
    dtypes = {name: dtype if dtype in FLOATING else "float64" for name, dtype in expectation.call.dtypes.items()}
    if result_dtype is not None:
        dtypes = dict.fromkeys(dtypes, parse_dtype(result_dtype))
        if parse_dtype(result_dtype) not in FLOATING:
            raise unknown("result_dtype", str(result_dtype), FLOATING)
    truths = expectation.truths(dtypes.get(operator.spec.first, "float64"), allowed, spread=False)
    stored_as = {slot: usual_dtype(operator, slot, dtypes, expectation.call.facts) for slot in truths}
    bounds = {slot: truth.bound(format_of(stored_as[slot])) for slot, truth in truths.items()}
    return Expected(expectation.result, refill(operator, expectation.result, bounds))


def _storage_of(results: Mapping[str, Array], call: Call) -> str:
    """The dtype that tells a kernel's arithmetic: that of its first result, unless it has only codes or indices."""
    names = (*(name_of(each.dtype) for each in results.values()), call.facts["dtype"])
    return next((name for name in names if name in FLOATING), "float32" if results else "float64")


def curing_allowance(judge_with: Callable[[frozenset[str]], Verdict], allowed: frozenset[str]) -> str | None:
    """The first single allowance under which every failing output would pass, though zeros would not."""
    verdict = judge_with(allowed)
    failing = {each.slot for each in verdict.outputs if each.status == "fail"}
    # Sampled through many operators, one narrow sum is wide enough to pass for any other rounding.
    for name in sorted(ALLOWANCES, key=lambda name: verdict.method == "sampled" and name == "narrow_accumulator"):
        if name not in allowed:
            outputs = judge_with(allowed | {name}).outputs
            if all(each.status == "pass" or each.is_only_coarse for each in outputs if each.slot in failing):
                return name
    return None


def is_of_roundings_size(
    allowance: str, expectation: Expectation, results: Mapping[str, Array], truths: Mapping[str, Truth]
) -> bool:
    """Whether these errors are small enough for the allowance to be worth offering. Some would excuse far more."""
    if allowance == "flush_subnormals":  # it takes all of a tiny number, and nothing of any other
        return True
    operator, floor = expectation.operator, 0.0
    if not (operator.spec.work or operator.function("measure")):  # in an activation's tail, the input sets the scale
        sizes = (np.abs(x[np.isfinite(x)]) for _, x in slots(expectation.arguments) if x.dtype.kind in "fc")
        floor = _ONE_ROUNDING * max((each.max(initial=0.0) for each in sizes), default=0.0)
    for slot, result in results.items():
        finite = np.isfinite(truths[slot].value)
        value, seen = truths[slot].value[finite], widen(result)[finite]
        with np.errstate(all="ignore"):
            scale = np.maximum(np.abs(value), np.sqrt(np.mean(np.abs(value) ** 2)) if value.size else 0.0)
            if not (np.abs(seen - value) <= np.maximum(_MANY_ROUNDINGS * scale, floor)).all():
                return False
    return True


def allowance_note(name: str) -> str:
    return f"passes with allow=[{name!r}] ({ALLOWANCES[name]}); that does not prove the formula right"


def _before_widening(gradient: Array, dtype: str) -> Array:
    """A gradient that came back through a cast was stored in that dtype first, if it shows no digit beyond it."""
    stored = round_to(gradient, dtype)
    is_coarser = name_of(gradient.dtype) in FORMATS and FORMATS[dtype].unit > FORMATS[name_of(gradient.dtype)].unit
    return stored if is_coarser and np.array_equal(widen(stored), widen(gradient), equal_nan=True) else gradient


def _taught(call: Call, results: Mapping[str, Array]) -> Call:
    """The call with what the oracle learns from the result, unless the caller has given that."""
    found = learned(call.operator, call.arguments, results)
    return replace(call, arguments=call.arguments | {k: x for k, x in found.items() if call.arguments[k] is None})


def refuse_overwritten_inputs(call: Call, given: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    """`given` are the arguments as the caller holds them, and `parts` the result's arrays by slot."""
    operands = {
        name: list(x) if isinstance(x, tuple) else x for name, x in given.items() if name in call.operator.operands
    }
    for slot, argument in _overlapping(parts, dict(slots(operands))):
        if call.operator.spec.in_place or not _is_handed_on(call, slot, parts[slot]):
            raise InvalidInput(
                f"{call.operator.name}: the result's {slot} shares memory with the argument {argument}, so the values "
                "from before the call may be lost. Pass copies that were made before the kernel ran."
            )


def _is_handed_on(call: Call, slot: str, part: Any) -> bool:
    """Whether the result is by right a view of an argument, as an addend's gradient is of the upstream gradient.

    Then it follows any change of all the arguments' values, such as x → −x − 1. And torch has seen no write to it.
    """
    result = as_numpy(part)
    is_written = hasattr(part, "is_inference") and not part.is_inference() and part._version > 0
    if is_written or not (is_float(result) or is_complex(result)):
        return False
    changed = map_slots(widened(call), lambda _, x: -np.nan_to_num(x) - 1 if x.dtype.kind in "fc" else x)
    moved = flatten(call.operator, evaluate(call, changed)).get(slot)
    return moved is not None and np.array_equal(moved, -np.nan_to_num(widen(result)) - 1)


def _overlapping(firsts: Mapping[str, Any], seconds: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The pairs of slots whose arrays have an element in common. Lists are long, so extents are compared first."""
    ours, theirs = ({s: found for s, x in each.items() if (found := _memory(x))} for each in (firsts, seconds))
    names = list(theirs)
    lows, highs = np.array([_extent(theirs[name][1]) for name in names], np.uint64).reshape(-1, 2).T
    for slot, (space, memory) in ours.items():
        low, high = _extent(memory)
        for other in (names[i] for i in np.flatnonzero((lows < high) & (highs > low))):
            if theirs[other][0] == space and np.shares_memory(np.asarray(memory), np.asarray(theirs[other][1])):
                yield slot, other


def _extent(memory: Any) -> tuple[int, int]:
    return np.lib.array_utils.byte_bounds(np.asarray(memory))


def _memory(x: Any) -> tuple[str, Any] | None:
    """The device that an array is on, and its addresses for numpy to compare. None if nothing can overwrite it."""
    if isinstance(x, np.ndarray | memoryview):
        return ("cpu", x) if x.nbytes else None
    if not (hasattr(x, "data_ptr") and x.numel() and x.data_ptr()):
        return None
    size = x.element_size()
    layout = {"shape": tuple(x.shape), "strides": tuple(step * size for step in x.stride()), "typestr": f"|V{size}"}
    # An address on Apple's GPUs is a buffer's handle plus an offset, so there it is compared within one buffer only.
    space = f"{x.device} {x.untyped_storage().data_ptr()}" if x.device.type == "mps" else str(x.device)
    return space, SimpleNamespace(__array_interface__={"version": 3, "data": (x.data_ptr(), True), **layout})
