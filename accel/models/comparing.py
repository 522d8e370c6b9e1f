"""`accel.compare`: which modules of a model are wrong, with another model as the reference."""

import contextlib
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel.core import private_modules
from accel.models.comparison import Comparison, ModuleFailure
from accel.models.module_calls import ModuleCall, Recording, first_upstream, without_caches
from accel.models.module_verdicts import Examiner, Finding
from accel.models.namesakes import (
    Side,
    copies_of,
    differing,
    holding,
    same_random_numbers,
    shared_names,
    some,
    state_of,
)
from accel.models.nests import Path, is_object, laid_out, map_tensors, tensors_in
from accel.models.pairs import Pair, match
from accel.models.saving import save_call
from accel.models.trials import Bench
from accel.runtime.payload import stop_if_loading
from accel.runtime.targets import place_of
from accel.validation.case_store import CaseStore
from accel.validation.settings import Settings
from refimpl.core.allowances import parse_allowances
from refimpl.core.case_file import SavedKernel
from refimpl.core.errors import InvalidInput
from refimpl.verdict.verdict import Verdict

_NO_FILE = "FILE.py"  # in a command, for a model that no file has as a global


def compare(
    model: nn.Module, reference_model: nn.Module, /, *args: Any, allow: Iterable[str] = (), **kwargs: Any
) -> Comparison:
    """Name the innermost modules in which a model differs from its reference. See docs/models.md.

    Each submodule and its namesake get the same real inputs, forward and backward. No model, buffer, `.grad`, argument
    or random number is changed.

    - The backward starts from the loss, if there is one, and otherwise from random gradients of the outputs. A loss
      gets a gradient of 0.5, which exposes a kernel that assumes 1. Under `torch.no_grad()` only forwards are judged.
      If no argument requires a gradient, the first gets one, provided that it holds floats.
    - Outputs, gradients, updated buffers and what a cache has gained are judged. A result of more than 65,536 elements
      is judged on evenly spaced rows, and on the two that differ most from the reference's.
    - A result in a narrower dtype than the reference's is a failure. One that the model leaves out, as a fused loss
      does the logits, is listed as not judged.
    - Autocast applies as it does around the call. The modules inside a compiled one are judged eagerly. It is then
      judged compiled, as a whole, which is coarser.

    Args:
        model: The model on trial.
        reference_model: The plain model. Its parameters must have the same names, shapes, dtypes and devices.
        *args: What both are called with.
        allow: The names of further roundings that the kernel makes, such as `"tf32"`. See docs/verdict.md#allowances.
        **kwargs: Their other arguments.

    Examples:
        >>> first, second = nn.Sequential(nn.Tanh(), nn.GELU()), nn.Sequential(nn.Tanh(), nn.GELU())
        >>> compare(first, second, torch.linspace(-3, 3, 500)).ok
        True
    """
    stop_if_loading()
    ours, theirs, allowed = Side.of("model", model), Side.of("reference", reference_model), parse_allowances(allow)
    if model is reference_model:
        raise InvalidInput("the model and the reference are one object. Take a copy.deepcopy before patching it.")
    if _is_shallow_copy(model, reference_model):
        raise InvalidInput("the model and the reference share all that they hold. Use copy.deepcopy, not copy.copy.")
    shared = shared_names(ours, theirs)
    tensors = [*theirs.state.values(), *tensors_in((args, kwargs)).values()]
    device = max((x.device for x in tensors), key=lambda each: each.type != "cpu", default=torch.device("cpu"))
    bench, report = (
        Bench(ours, theirs, frozenset(shared), device),
        Comparison(differing=differing(ours, theirs, shared)),
    )
    targets = _target(model, "model"), _target(reference_model, "reference_model")
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad), _on_copies(bench):
        pairs, report.unjudged = match(ours, theirs, *_real_runs(bench, args, kwargs, report))
        examiner, findings = Examiner(bench, pairs, allowed), dict[str, list[tuple[Pair, Finding]]]()
        for pair in pairs:
            findings.setdefault(pair.name, []).append((pair, examiner.examine(pair)))
        store = CaseStore(Settings.folder)
        for name, calls in findings.items():
            if failure := _enter(report, name, calls):
                pair = next(pair for pair, finding in calls if finding.status == "fail")
                failure.targets = _dotted(targets[0], name), _dotted(targets[1], name)
                _save(failure, pair, store, SavedKernel(name=name, device=str(device), allow=sorted(allowed)))
    report.notes += [
        *_omissions(pairs, [each for calls in findings.values() for each in calls]),
        *sorted(examiner.remarks),
        *_remarks(report, model, reference_model, targets),
    ]
    return report


def _is_shallow_copy(model: nn.Module, reference: nn.Module) -> bool:
    ours, theirs = vars(model), vars(reference)
    return type(model) is type(reference) and ours.keys() == theirs.keys() and all(ours[x] is theirs[x] for x in ours)


def _remarks(report: Comparison, model: nn.Module, reference: nn.Module, targets: Sequence[str]) -> Iterator[str]:
    """On how the two models were set up."""
    if model.training != reference.training:
        yield f"Only the {'model' if model.training else 'reference'} is in training mode."
    if report.ok and not report.passed:
        yield "Every number is the reference's own, to the last bit. So the model may have run no other kernel."
    if report.failures and any(each.startswith(_NO_FILE) for each in targets):
        yield f"To replay, write a file that builds both models under the names shown, and give it for {_NO_FILE}."


@contextlib.contextmanager
def _on_copies(bench: Bench) -> Iterator[None]:
    """Both models hold one copy of the reference's parameters. Those that the model trains get gradients."""
    ours, theirs = bench.model, bench.reference
    trained = [name for name in bench.shared if ours.state[name].requires_grad]
    copies = copies_of(theirs.state, trained)
    own = copies_of({name: x for name, x in ours.state.items() if name not in bench.shared})
    with holding(theirs.root, copies), holding(ours.root, copies | own):
        yield


def _real_runs(
    bench: Bench, args: tuple[Any, ...], kwargs: dict[str, Any], report: Comparison
) -> tuple[ModuleCall, ModuleCall]:
    """The model's run shows how it calls its modules. The values and the gradients come from the reference's."""
    is_packed = [isinstance(each, Mapping | tuple | list) for each in args] == [True]
    advice = ". They are passed on as they are, so unpack a batch with * or **." if is_packed else ""
    with _recording(bench, bench.model, advice) as recording:
        ours, functions = recording.run(*_copied(args, kwargs)), recording.custom_functions()
    with _recording(bench, bench.reference) as recording:
        theirs = recording.run(*_copied(args, kwargs))
        if not theirs.outputs:
            raise InvalidInput(f"the reference returns a {type(theirs.result).__name__} with no tensor in it.")
        if not ours.outputs.keys() & theirs.outputs.keys():
            returned = some(ours.outputs) or "no tensor"
            raise InvalidInput(
                f"the model returns {returned}, and the reference {some(theirs.outputs)}. They must agree."
            )
        if both := sorted(functions & recording.custom_functions()):
            report.notes.append(
                f"The reference runs {some(both)} too, which is thus compared with itself. "
                "A patch of a class or of a global function changes both models."
            )
        theirs.upstream = first_upstream(ours, theirs)
        kind = bench.device.type
        with torch.autocast(kind, enabled=False) if theirs.autocast else contextlib.nullcontext():
            recording.backward(dict(theirs.upstream))
    if not theirs.upstream:
        report.notes.append("No backward was judged, since no output of the reference requires a gradient.")
    return ours, theirs


@contextlib.contextmanager
def _recording(bench: Bench, side: Side, advice: str = "") -> Iterator[Recording]:
    buffers = {name: x.clone() for name, x in state_of(side.root).items() if not isinstance(x, nn.Parameter)}
    with holding(side.root, buffers), same_random_numbers(bench.device), private_modules.uncompiled():
        try:
            yield Recording(side, bench.reference, bench.device)
        except (InvalidInput, torch.OutOfMemoryError):
            raise
        except Exception as error:
            text = f"the {side.role} raised {type(error).__name__} on these inputs: {error}"
            raise InvalidInput(text.rstrip(".") + advice if advice else text) from error
        finally:
            torch.clear_autocast_cache()


def _copied(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """If no argument requires a gradient, the first does, provided that it holds floats."""
    tensors = list(tensors_in((args, kwargs)).values())
    wanted = [x for x in tensors if x.requires_grad] or [x for x in tensors[:1] if x.is_floating_point()]
    copies: dict[int, Tensor] = {}

    def copy(_: Path, x: Tensor) -> Tensor:
        if id(x) not in copies:
            leaf = laid_out(x.detach(), x).requires_grad_(torch.is_grad_enabled() and any(x is y for y in wanted))
            copies[id(x)] = laid_out(leaf, x) if leaf.requires_grad else leaf
        return copies[id(x)]

    return map_tensors((args, kwargs), copy)  # type: ignore[no-any-return]


def _enter(report: Comparison, name: str, calls: Sequence[tuple[Pair, Finding]]) -> ModuleFailure | None:
    """A module stands as the worst of its calls does."""
    order = ("fail", "undecided", "dependent", "pass", "identical")
    number, (pair, worst) = min(enumerate(calls, 1), key=lambda each: order.index(each[1][1].status))
    if worst.status == "fail":
        notes = [f"in call {number} of {len(calls)}"] if len(calls) > 1 else []
        notes += [f"the two are called with different {some(pair.unlike)}"] if pair.unlike else []
        kind = type(getattr(pair.model, private_modules.COMPILED_CHILD, pair.model)).__name__
        report.failures.append(ModuleFailure(name, kind, worst.verdict, [*notes, *worst.notes]))
        return report.failures[-1]
    if worst.status == "pass":
        passing = (each for _, finding in calls for each in finding.verdict.outputs if each.status == "pass")
        report.passed[name] = Verdict(tuple(passing)).resolution
    elif worst.status == "identical":
        report.identical.append(name)
    else:
        (report.undecided if worst.status == "undecided" else report.unjudged)[name] = worst.reason
    return None


def _omissions(pairs: Sequence[Pair], calls: Sequence[tuple[Pair, Finding]]) -> Iterator[str]:
    """The results that got no verdict, of modules that did."""

    def named(pair: Pair, slot: str) -> str:
        return f"{slot} of {pair.name}" if pair.name else slot

    absent = [named(p, s) for p in pairs for s in without_caches(p.theirs.outputs) if s not in p.ours.outputs]
    if absent:
        yield f"not judged, as the model does not return them: {some(dict.fromkeys(absent))}"
    passing = ((pair, each) for pair, finding in calls if finding.status == "pass" for each in finding.verdict.outputs)
    if coarse := [named(pair, each.slot) for pair, each in passing if each.status == "inconclusive"]:
        yield f"no evidence, as rounding can move them too far: {some(dict.fromkeys(coarse))}"


def _save(failure: ModuleFailure, pair: Pair, store: CaseStore, about: SavedKernel) -> None:
    """A case holds tensors and literals, so a cache is left out."""
    call = pair.theirs
    objects = [name for name, x in call.arguments.items() if is_object(x)]
    arguments = map_tensors(call.arguments | dict.fromkeys(objects), lambda _, x: x)
    upstream = [pair.upstream.get(path) for path in call.outputs if not path.is_in_object]
    about["clobbers"] = [name for name in pair.overwritten if name in arguments]
    with holding(pair.reference, {}), same_random_numbers(torch.device(about["device"])), private_modules.uncompiled():
        failure.path, failure.unsaved = save_call(
            store, f"module {failure.module}", pair.reference, call.split(arguments), upstream, about
        )
    if failure.path and (lacking := [*objects, *(["autocast"] if call.autocast else [])]):
        failure.notes.append(f"its case is saved without {some(lacking)}")


def _target(model: nn.Module, otherwise: str) -> str:
    """How the command line finds the model, if a caller has it as a global."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        names = frame.f_globals
        name = next((name for name, value in names.items() if value is model), None)
        if name and (place := place_of(names.get("__name__"), names.get("__file__"))):
            return f"{place}:{name}"
        frame = frame.f_back
    return f"{_NO_FILE}:{otherwise}"


def _dotted(target: str, module: str) -> str:
    return f"{target}.{module}" if module else target
