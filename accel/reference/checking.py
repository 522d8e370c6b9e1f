"""`accel.check`: the verdict on one result, with torch code as the reference."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.placement import to_numpy
from accel.dispatch.registry import name_of_function
from accel.reference.forms import Caller, Code, Form, Slot, matched, named_outputs, state_of
from accel.reference.sampling import Sampled, storage_type, undisturbed
from accel.reference.tape import Program, Tensors, UnusableReference
from accel.reference.trees import leaves, map_leaves
from refimpl.cases.probing import Untestable
from refimpl.core.allowances import parse_allowances
from refimpl.core.dtypes import NAMES, name_of
from refimpl.core.errors import InvalidInput
from refimpl.verdict.judge import failure
from refimpl.verdict.verdict import Verdict

# Elements of the largest input or result, above which only some rows of the batch are judged.
_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 24}


def check(
    result: Any, reference: Callable[..., Any], /, *args: Any, allow: Iterable[str] = (), **kwargs: Any
) -> Verdict:
    """Judge what a kernel returned for `reference(*args, **kwargs)`. See docs/references.md.

    A call with over 2²² numbers in one tensor (2²⁴ on CUDA) is judged on rows from the first to the last, if they do
    not depend on each other.

    Args:
        result: A tensor, or tuples, lists and dicts of them. Tensors that are left off the end are not judged.
        reference: A torch function or module. To judge gradients, give one that computes them with autograd.
        *args: The values that the kernel saw. Neither they nor a module's buffers are changed.
        allow: The names of further roundings that the kernel makes, such as `"tf32"`. See docs/verdict.md#allowances.
        **kwargs: The reference's other arguments.

    Examples:
        >>> x, silu = torch.linspace(-3, 3, 500), torch.nn.functional.silu
        >>> check(x * x.sigmoid(), silu, x).status, check(x.relu(), silu, x).status
        ('pass', 'fail')
    """
    if not callable(reference):
        advice = " For an operator's name, use refimpl.check." * isinstance(reference, str)
        raise InvalidInput(f"the reference is a {type(reference).__name__}; it must be a function or a module.{advice}")
    allowed, given = parse_allowances(allow), named_outputs(result)
    if not given:
        raise InvalidInput(f"the result is a {type(result).__name__} with no torch.Tensor in it.")
    program, inputs = _as_program(reference, args, kwargs)
    with blaming(name_of_function(reference)):
        with undisturbed(next(iter(given.values())).device):
            copies = {name: x.detach().clone() for name, x in inputs.items()}
            own = program(copies)
        _refuse_overwritten(given, inputs, copies)
        try:
            results = matched(given, list(own))
        except ValueError as error:
            return Verdict((failure("out", str(error)),))
        absent = [name for name in own if name not in results]
        batched = [name for name in inputs if name.startswith("argument")]
        verdict = judge_results(program, inputs, results, allowed, own=own, batched=batched)
    notes = [verdict.note, f"not judged, as the result lacks them: {', '.join(absent)}" * bool(absent)]
    return Verdict(verdict.outputs, "; ".join(filter(None, notes)))


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Whatever goes wrong inside is the reference's fault."""
    try:
        yield
    except UnusableReference as error:
        raise InvalidInput(f"{name} cannot be the reference, since {error}") from None
    except Untestable as error:
        raise InvalidInput(f"{name} gives no truth for {error}.") from None
    except (InvalidInput, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InvalidInput(f"the reference {name} raised {type(error).__name__} on these inputs: {error}") from error


def _as_program(
    reference: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Program, dict[str, Tensor]]:
    distinct = {id(x): x for x in leaves((args, kwargs), Tensor)}
    slots = {key: Slot(f"argument {i}") for i, key in enumerate(distinct)}
    state = state_of(reference)
    inputs: dict[str, Tensor] = {slots[key]: x for key, x in distinct.items()} | state
    if not inputs:
        raise InvalidInput("the reference is given no tensor.")
    positional, named = map_leaves((tuple(args), dict(kwargs)), Tensor, lambda x: slots[id(x)])
    caller = Caller(Code(reference), Form(tuple(inputs), positional, named, "float32", {name: name for name in state}))

    def program(tensors: dict[str, Tensor]) -> Tensors:
        """A reference may take gradients itself, of the arguments that require them."""
        for name in (name for name in slots.values() if inputs[name].requires_grad):
            with torch.enable_grad():
                tensors[name] = tensors[name].detach().requires_grad_().clone()
        return caller.results(tensors)

    return program, inputs


def _refuse_overwritten(results: Tensors, before: Tensors, after: Tensors) -> None:
    """If the reference works in place, so may the kernel have done."""
    for (slot, y), (name, x) in itertools.product(results.items(), before.items()):
        is_shared = x.numel() and y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
        if is_shared and (_is_written(x) or not torch.equal(x, after[name])):
            raise InvalidInput(
                f"the result's {slot} shares memory with an input, so the values from before the call may be lost. "
                "Pass copies that were made before the kernel ran."
            )


def _is_written(x: Tensor) -> bool:
    return not x.is_inference() and bool(private_torch.version_of(x))


def judge_results(
    program: Program,
    inputs: Tensors,
    results: Tensors,
    allow: frozenset[str],
    *,
    own: Tensors | None = None,
    batched: Sequence[str] = (),
) -> Verdict:
    """Hold some of a program's results, as a kernel gave them, to its truth.

    A large call is judged on some rows, given the program's `own` results and the inputs that may have the batch.
    """
    for slot, y in results.items():
        if name_of(y.dtype) not in NAMES:
            raise InvalidInput(f"{slot} has dtype {y.dtype}, which cannot be judged.")
    dtype = storage_type([*inputs.values(), *(own or results).values()])
    for rows, count in _samples(inputs, own or {}, batched):
        part = {name: x[rows] if name in batched and x.shape[:1] == (count,) else x for name, x in inputs.items()}
        if own and all(y.shape[:1] == (count,) for y in (*own.values(), *results.values())):
            with contextlib.suppress(RuntimeError, IndexError):  # the first dimension is no batch
                sampled = Sampled(program, part, dtype)
                # Rows that depend on the others, as under batch norm, fail this.
                if sampled.judge({slot: to_numpy(own[slot][rows]) for slot in results}, allow).status != "fail":
                    verdict = _judged(sampled, {slot: y[rows] for slot, y in results.items()}, allow)
                    note = (
                        f"judged on {len(rows)} of the batch's {count:,} rows, which its indices count: {_some(rows)}"
                    )
                    return Verdict(verdict.outputs, "; ".join(filter(None, [verdict.note, note])))
    return _judged(Sampled(program, inputs, dtype), results, allow)


def _samples(inputs: Tensors, own: Tensors, batched: Sequence[str]) -> Iterator[tuple[list[int], int]]:
    """Rows from the first to the last, and the batch's size. Nothing if the call is small."""
    if own and (first := next(iter(own.values()))).ndim:
        count, limit = len(first), _AT_ONCE.get(first.device.type, _AT_ONCE["cpu"])
        sizes = [x.numel() for x in (*own.values(), *(inputs[name] for name in batched)) if x.shape[:1] == (count,)]
        if (kept := max(count * limit // max(*sizes, 1), 2)) < count:
            yield [i * (count - 1) // (kept - 1) for i in range(kept)], count


def _some(rows: Sequence[int]) -> str:
    return ", ".join(map(str, rows if len(rows) < 5 else [*rows[:3], "…", rows[-1]]))


def _judged(sampled: Sampled, results: Tensors, allow: frozenset[str]) -> Verdict:
    arrays = {slot: to_numpy(y) for slot, y in results.items()}
    sampled.check_usable()
    verdict = sampled.judge(arrays, allow)
    note = sampled.allowance_for(arrays, allow) if verdict.status == "fail" else sampled.remark
    return Verdict(verdict.outputs, note)
