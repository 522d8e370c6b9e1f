"""From a spec as it was written to an operator: drafts are run to learn what the spec leaves out, and then tried."""

import copy
import functools
import warnings
from dataclasses import dataclass, replace

from refimpl.core.errors import InvalidInput, listing
from refimpl.core.operators import Function, Operator, Origin
from refimpl.core.predicates import constraints
from refimpl.core.spec_file import read_spec
from refimpl.defining import small_calls
from refimpl.defining.contracts import breaking, gather_contracts
from refimpl.defining.defaults import Learned, add_defaults
from refimpl.defining.drafting import Table, complete_arguments, complete_outputs, section
from refimpl.defining.formulas import FIRST_OUTPUT, Formula, check_parameters, read_parameters, upstream_parameters
from refimpl.defining.small_calls import SmallCalls
from refimpl.defining.trial import check_spec, try_out

_SHAPE_OF = "the shape of "  # with an output's name: the function that asks the formula for it


@dataclass(frozen=True)
class Request:
    forwards: tuple[Function, ...]
    backwards: tuple[Function, ...]
    constraints: tuple[Function, ...]
    origin: Origin


def assemble(table: Table, request: Request) -> Operator:
    first, *others = request.forwards
    for each in others:
        check_parameters(each, read_parameters(first))
    if not request.backwards and any(each.get("gradient") for each in section(table, "operands", "shape").values()):
        warnings.warn(f"{table['name']} has no backward, so the gradients in its spec are not judged.", stacklevel=4)
    complete_arguments(table, first, bool(request.backwards))
    _learn_outputs(table, request)
    failures = []
    for reading in _readings(table, request):
        try:
            return _finished(reading, request)
        except InvalidInput as error:
            failures.append(error)
    if len(failures) > 1:
        raise InvalidInput(
            f"{failures[-1]} With several outputs, a backward takes a gradient for each, or one list of them. "
            "An output without one has `differentiable = false`."
        )
    raise failures[0]


def _draft(table: Table, request: Request, learned: Learned | None = None) -> Operator:
    table = copy.deepcopy(table)
    complete_outputs(table)
    contracts = gather_contracts(table, request.constraints)
    parameters = read_parameters(request.forwards[0])
    add_defaults(table, [name for name in table["operands"] if parameters[name].default is None], learned or Learned())
    spec = read_spec(table)
    forwards = tuple(Formula(spec, each, request.forwards[0]) for each in request.forwards)
    backwards = tuple(Formula(spec, each, request.forwards[0], forwards[0]) for each in request.backwards)
    shapes = {_SHAPE_OF + slot: functools.partial(small_calls.shape_of, forwards[0], slot) for slot in spec.outputs}
    return Operator(spec, forwards, backwards, contracts | shapes, request.origin)


def _learn_outputs(table: Table, request: Request) -> None:
    """The outputs that the spec does not state, and the shapes that it does not."""
    outputs = section(table, "outputs", "shape")
    draft = _draft(table, request)
    check_spec(draft)
    calls = SmallCalls(draft)
    if draft.spec.in_place:
        return
    if not outputs:
        outputs |= {name: {"about": ""} for name in small_calls.output_names(calls, draft.formula)}
        calls = SmallCalls(_draft(table, request))
    for name in small_calls.indices_among_outputs(calls):
        outputs[name] = {"dtypes": ["int64", "int32"]} | outputs[name]
    unstated = [name for name, output in outputs.items() if not output.keys() & {"shape", "shaped_by", "scalar_when"}]
    for name in small_calls.shaped_otherwise(calls, unstated):
        if table.get("independent"):
            raise InvalidInput(f"`independent` needs the shape of every output. State `outputs.{name}`.")
        outputs[name]["shaped_by"] = _SHAPE_OF + name


def _readings(table: Table, request: Request) -> list[Table]:
    """One parameter before several outputs is their list of gradients, or the first one's. Finite differences tell."""
    if not request.backwards:
        return [table]
    outputs, arguments = table["outputs"], read_parameters(request.forwards[0])
    count = len(upstream_parameters(request.backwards[0], arguments, outputs))
    open_ones = [name for name, output in outputs.items() if not output.keys() & {"when", "dtypes"}]
    if count >= len(open_ones) or any("differentiable" in output for output in outputs.values()):
        return [table]
    leading = {name: output | {"differentiable": name in open_ones[:count]} for name, output in outputs.items()}
    return [*[table] * (count == 1), table | {"outputs": leading}]


def _finished(table: Table, request: Request) -> Operator:
    draft = _draft(table, request)
    _check_backwards(draft, request)
    try_out(calls := SmallCalls(draft))
    operator = _draft(table, request, Learned(small_calls.never_empty(calls), small_calls.intermediates(calls)))
    # Kernels are asked to refuse a call that breaks each constraint.
    stated = operator.spec.constraints
    found = {
        rule.name: replace(stated[rule.name], broken_by=stated[rule.name].broken_by or breaking(calls.space, rule))
        for rule in constraints(operator)
    }
    spec, zeros = operator.spec, small_calls.may_be_zero(calls)
    options = {name: replace(each, may_be_zero=name in zeros) for name, each in spec.options.items()}
    huge = spec.huge if "along" in spec.huge else {**small_calls.batch(calls), **spec.huge}
    return replace(operator, spec=replace(spec, constraints=found, options=options, huge=huge))


def _check_backwards(operator: Operator, request: Request) -> None:
    arguments, outputs = list(operator.signature.parameters), operator.spec.outputs
    for each in request.backwards:
        count = len(upstream_parameters(each, arguments, outputs))
        check_parameters(each, [*arguments, *outputs, FIRST_OUTPUT], count if count == len(operator.upstream) else 1)
        if not operator.upstream:
            raise InvalidInput(f"a backward was given, but none of {listing(outputs)} is differentiable.")
