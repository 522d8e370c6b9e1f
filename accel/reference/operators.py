"""From a reference and an example call to an operator, which the validator then treats as any other."""

import functools
import inspect
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accel.reference.axes import Axes, Dim, find_axes
from accel.reference.batches import plan_folding, rows_stand_alone
from accel.reference.examples import Example
from accel.reference.folding import Dims
from accel.reference.forms import Caller, Form, gradient_name
from accel.reference.oracle import Oracle
from accel.reference.sampling import Sampled, storage_type, undisturbed
from accel.reference.tape import UnusableReference, record
from accel.reference.values import AIMS, Source, read_sources, resized
from refimpl.cases.probing import Untestable
from refimpl.core.dtypes import COMPLEX, FORMATS, name_of
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, Origin, find_operator, is_known
from refimpl.core.spec import Constraint, Draw, Named, Operand, Option, Output, Shape, Spec, Term, Values
from refimpl.core.spec_file import read_spec
from refimpl.defining.api import install
from refimpl.defining.defaults import Learned, add_defaults

_MOST_NUMBERS = {"cpu": 1 << 22, "cuda": 1 << 25}  # that the reference may make in one case, beyond the example's
_LONGEST_LOOP = 40
_SHARE = 8  # of the numbers that a reference makes, one in so many counts towards a case's cost
_OPTION_TYPES = {bool: "bool", int: "int", float: "float", str: "string", tuple: "pair"}
_FITS = "is_small_enough"
_GROUPS = [1, 2, 3, 4, 8]


def make_operator(
    name: str, example: Example, *, vary_sizes: bool, device: str, target: str | None, started: float
) -> Operator:
    """It is known by name from then on. `device` is where its truths are to be computed.

    `started` is when the example began to be read, by `time.monotonic`.
    """
    with undisturbed(example.tensors[example.form.operands[0]].device):
        if not example.results:
            _refuse_unrepeatable(example)
        folding = plan_folding(example, vary_sizes=vary_sizes)
        sources = read_sources(example, is_folded=bool(folding.shapes))
        structures = {n: x.structure for n, x in sources.items() if x.structure and folding.is_pooled(n)}
        sources |= {name: replace(sources[name], structure=None) for name in structures}
        folding = replace(folding, structures={n: x for n, x in structures.items() if x != "probabilities"})
        strides = {n: x.stride() for n in example.inputs if not (x := example.tensors[n]).is_contiguous()}
        gradients = tuple(name for name in example.form.gradients if not sources[name].is_discrete)
        form = replace(example.form, folding=folding, strides={} if vary_sizes else strides, gradients=gradients)
        form = form if gradients else replace(form, upstream=())
        oracle = Oracle(example.code, form, device, target)
        small = {n: resized(x, folding.shape(n)) if n in folding.shapes else x for n, x in example.tensors.items()}
        sampled = Sampled(oracle.program(False, {}, is_short=True), small, storage_type(small.values()))
        oracle = replace(oracle, remarks=tuple(_try_out(oracle, sampled)), preparation=time.monotonic() - started)
        # Only now is it known to be torch code. A kernel in its place might crash this process at other sizes.
        axes = find_axes(example, _fixed_dims(example, sources)) if vary_sizes else Axes()
        sources |= {name: _indexing(example, axes, name, x) for name, x in sources.items() if x.kind == "indices"}
        has_rows = vary_sizes and not form.state and rows_stand_alone(example, axes)
    spec = _spec(_free_name(name), example, form, sources, axes, has_rows)
    if sampled.tape.feeds_softmax(spec.first):
        spec = replace(spec, values={**spec.values, "hidden": Values(AIMS["hidden"].about)})
    fixed = {name: small[name].to(device) for name, source in sources.items() if source.kind == "fixed"}
    shapes = _Shapes(oracle, {name: (each.shape, small[name].dtype) for name, each in spec.operands.items()}, fixed)
    functions: dict[str, Any] = {f"draw {name}": source for name, source in sources.items()}
    functions |= {f"shape of {name}": functools.partial(shapes.of, name) for name in form.results}
    limit = _MOST_NUMBERS.get(torch.device(device).type, _MOST_NUMBERS["cpu"])
    functions[_FITS] = functools.partial(_is_small_enough, axes, limit)
    functions |= {f"may have {name}": _MayGroup(name, each.switch) for name, each in axes.groupings.items()}
    return _installed(spec, oracle, functions)


def operator_for_case(name: str, oracle: Oracle, arrays: Mapping[str, Any], upstream: list[Dims]) -> Operator:
    """One that takes only a saved case's shapes."""
    form = oracle.form
    shapes = {name: _constant(arrays[name].shape) for name in form.operands}
    operands = {name: _operand(form, name, shapes[name], name_of(arrays[name].dtype)) for name in form.operands}
    first = name_of(arrays[form.operands[0]].dtype)
    operands |= {n: replace(x, dtypes=(name_of(arrays[n].dtype),)) for n, x in list(operands.items())[1:]}
    known = dict(zip(form.upstream, upstream))
    outputs = {n: Output("", _constant(known.get(n, ())), differentiable=n in form.upstream) for n in form.results}
    return _installed(Spec(name, "reference", "", (first,), {}, operands, outputs), oracle, {})


def _installed(spec: Spec, oracle: Oracle, functions: dict[str, Any]) -> Operator:
    spec = replace(spec, options={name: _option(name, values) for name, values in oracle.form.options.items()})
    formulas = (_Formula(oracle, False),), (_Formula(oracle, True),) * bool(oracle.form.gradients)
    install(operator := Operator(spec, *formulas, functions, Origin(None, None, uuid.uuid4().hex), oracle))
    return operator


@dataclass(frozen=True)
class _Formula:
    """The truth for arrays in any dtype."""

    oracle: Oracle
    is_backward: bool

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        options = [inspect.Parameter(name, kind, default=x) for name, x in self.oracle.form.defaults.items()]
        return inspect.Signature([*(inspect.Parameter(name, kind) for name in self.oracle.form.operands), *options])

    def __call__(self, **arguments: Any) -> tuple[Any, ...]:
        try:
            return tuple(self.oracle.sampled(arguments, self.is_backward).values.values())
        except Untestable as error:
            raise InvalidInput(f"this is one of the {error}.") from None


def _free_name(wish: str) -> str:
    """It may take the name of an earlier reference, but of no other operator."""
    name = re.sub(r"[^a-z0-9]+", "_", wish.lower()).strip("_") or "reference"
    while name.endswith("_backward") or (is_known(name) and not find_operator(name).oracle):
        name += "_reference"
    return name


def _refuse_unrepeatable(example: Example) -> None:
    record(torch.no_grad()(Caller(example.code, example.form).results), example.tensors)  # it names a random operator
    raise UnusableReference(
        "it is random: two calls on the same inputs gave different results. It may keep state, other than in buffers."
    )


def _try_out(oracle: Oracle, sampled: Sampled) -> Iterator[str]:
    """Whatever would leave every case without a truth is raised here, once. It yields what the cases will leave out."""
    sampled.check_usable()
    if sampled.by_settings:
        yield "float32 as finely as it can be, since torch's settings let the reference use TF32"
    if (folding := oracle.form.folding).repeats > 1:
        yield f"batches of more than {folding.rows:,} distinct rows, which is why results have only those"
    if any(map(folding.is_pooled, folding.shapes)):
        yield f"tensors of more than {folding.pool:,} distinct values; larger results are folded to that length"


def _fixed_dims(example: Example, sources: Mapping[str, Source]) -> list[Dim]:
    """Those of operands that keep their values, and those whose size such values may state."""
    fixed = [name for name in example.inputs if sources[name].kind == "fixed" and example.tensors[name].numel()]
    stated = {int(example.tensors[name].max()) + more for name in fixed for more in (0, 1)}
    stated |= {len(example.tensors[name]) - 1 for name in fixed if example.tensors[name].ndim}
    dims = ((name, i, size) for name in example.inputs for i, size in enumerate(example.tensors[name].shape))
    return [(name, i) for name, i, size in dims if name in fixed or size in stated]


def _indexing(example: Example, axes: Axes, name: str, source: Source) -> Source:
    """Whole numbers that index nothing may be lengths, which must stay within the nearest dimension that holds them."""
    if indexed := axes.indexed.get(name):
        return replace(source, below=tuple(indexed), is_indexing=True)
    others = ((other, example.tensors[other]) for other in example.inputs if other != name)
    dims = [pair for other, x in others for pair in zip(x.shape, axes.shape_of(other, x).terms)]
    largest = int(example.tensors[name].max())
    nearest = min((size for size, _ in dims if size >= largest), default=None)
    return replace(source, below=tuple(term for size, term in dims if size == nearest and term.axes))


def _option(name: str, values: tuple[Any, ...]) -> Option:
    kinds = {_OPTION_TYPES.get(type(each)) for each in values if each is not None}
    kinds -= {"int"} if "float" in kinds else set()
    if len(kinds) > 1 or None in kinds:
        raise InvalidInput(
            f"options[{name!r}] must hold numbers, booleans, strings or pairs, all of one kind, or None."
        )
    return Option("", str(kinds.pop()) if kinds else "float", tries=values)


def _constant(shape: Dims) -> Shape:
    return Shape(tuple(Term(size, ()) for size in shape))


def _operand(form: Form, name: str, shape: Shape, dtype: str) -> Operand:
    gradient = gradient_name(form, name) if name in form.gradients else None
    dtypes = () if dtype == form.dtype or name == form.operands[0] else (dtype,)
    return Operand("", shape, dtypes, gradient=gradient, draw=Draw(f"draw {name}"), parameter=name in form.state)


def _spec(name: str, example: Example, form: Form, sources: Mapping[str, Source], axes: Axes, has_rows: bool) -> Spec:
    def shape_of(slot: str, x: Tensor) -> Shape:
        return _constant(form.folding.shape(slot)) if slot in form.folding.shapes else axes.shape_of(slot, x)

    operands = {}
    for slot, x in example.tensors.items():
        operand, source = _operand(form, slot, shape_of(slot, x), name_of(x.dtype)), sources[slot]
        is_masking = source.kind == "among" and x.is_floating_point()
        is_control = source.kind not in ("free", "weights", "vector") or source.structure is not None
        operands[slot] = replace(operand, control=is_control, minus_infinity=is_masking)
    outputs = {
        slot: Output(
            "",
            shape_of(slot, y),
            shaped_by=f"shape of {slot}" if axes.sizes or form.options else None,
            complex=y.is_complex(),
            differentiable=slot in form.upstream,
        )
        for slot, y in example.results.items()
    }
    values = {name: Values(aim.about, suite=aim.suite) for name, aim in AIMS.items()}
    dtypes = next(tuple(kind) for kind in (FORMATS, COMPLEX, [form.dtype]) if form.dtype in kind)
    spec = Spec(name, "reference", "", dtypes, {}, operands, outputs, values=values, infinity_may_be_nan=True)
    if not axes.sizes:
        return spec
    along = operands[example.inputs[0]].shape.terms[0].axes if has_rows else ()
    return replace(_with_sizes(spec, axes), huge={"along": along[0]} if along else {})


def _with_sizes(spec: Spec, axes: Axes) -> Spec:
    """The sizes and workloads that a defined operator gets, and the example's own."""
    stated: dict[str, Any] = {axis: {"least": least} for axis, least in axes.least.items()}
    for axis in axes.looped:
        stated[axis]["most"] = max(axes.sizes[axis], _LONGEST_LOOP)
    for axis, least in axes.least.items():
        if least > 2:
            sizes = sorted({least, least + 1, least + 2, least + 5, 2 * least + 3, axes.sizes[axis]})
            stated[axis] |= {"sizes": sizes, "tiles": 64, "plain": min(2 * least + 3, axes.sizes[axis])}
    stated |= {axis: {"least": 1, "sizes": _GROUPS, "plain": 1} for axis in axes.groupings}
    shapes = {name: {"about": "", "shape": list(map(str, x.shape.terms))} for name, x in spec.operands.items()}
    table: dict[str, Any] = {"name": spec.name, "family": spec.family, "summary": "", "dtypes": list(spec.dtypes)}
    table |= {"operands": shapes, "outputs": {"out": {"about": "", "shape": []}}, "options": {}, "axes": stated}
    add_defaults(table, (), Learned((), [term.axes for term in axes.elements]))
    usual = read_spec(table)
    elements = tuple(Term(-(-term.factor // _SHARE), term.axes) for term in axes.elements)
    own = {"the example": Named({axis: (size,) for axis, size in axes.sizes.items()})}
    fits = {_FITS: Constraint("the case must be small enough for sampled rounding")}
    fits |= {f"may have {n}": Constraint(f"{n} above 1 needs {x.switch}=True") for n, x in axes.groupings.items()}
    aims = {name: x for name, x in usual.aims.items() if AIMS.keys() >= {*x.settings.get("values", ())}} | own
    return replace(spec, axes=usual.axes, aims=aims, workloads=usual.workloads, elements=elements, constraints=fits)


def _is_small_enough(axes: Axes, limit: int, /, **sizes: Any) -> bool:
    """No larger than the limit. The example's own size is taken up to eight times that."""
    count = sum(term.size(sizes) for term in axes.elements)
    return count <= limit or (count <= 8 * limit and all(sizes[axis] <= size for axis, size in axes.sizes.items()))


@dataclass(frozen=True)
class _MayGroup:
    """A constraint, whose parameters say what it reads."""

    axis: str
    switch: str

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in (self.axis, self.switch)])

    def __call__(self, **facts: Any) -> bool:
        return bool(facts[self.axis] == 1 or facts[self.switch])


@dataclass(frozen=True, eq=False)
class _Shapes:
    """The results' shapes at given sizes, from a run on zeros. A call that the reference refuses has none."""

    oracle: Oracle
    operands: Mapping[str, tuple[Shape, torch.dtype]]
    fixed: Mapping[str, Tensor]  # operands that keep their values, such as offsets, on which the shapes may depend

    def of(self, slot: str, facts: Mapping[str, Any], leading: Dims) -> Dims:
        sizes = tuple(shape.sizes(facts, ()) for shape, _ in self.operands.values())
        return _shapes(self, sizes, tuple(facts[name] for name in self.oracle.form.options)).get(slot, ())


@functools.lru_cache(maxsize=1024)
def _shapes(shapes: _Shapes, sizes: tuple[Dims, ...], options: tuple[Any, ...]) -> dict[str, Dims]:
    device = torch.device(shapes.oracle.device)
    zeros = {n: torch.zeros(size, dtype=x[1], device=device) for (n, x), size in zip(shapes.operands.items(), sizes)}
    try:
        with undisturbed(device):
            return {
                slot: tuple(y.shape)
                for slot, y in shapes.oracle.program(False, dict(zip(shapes.oracle.form.options, options)))(
                    zeros | {name: x.clone() for name, x in shapes.fixed.items()}
                ).items()
            }
    except Exception:
        return {}
