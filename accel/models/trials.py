"""A module's call, forward and backward, as a program from named tensors to named results.

Its children may be *cut out*. Each then returns what the reference's did, and what it is given becomes a result, as
does the gradient that comes back to it. What is left is the module's own code, whose verdict is as sharp at any depth.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accel.core import private_modules
from accel.models.module_calls import OUT, ModuleCall, named_arguments, output_name, outputs_of
from accel.models.namesakes import Side, holding, same_random_numbers, state_of
from accel.models.nests import Path, are_identical, is_dense, laid_out, map_tensors, snapshot, tensors_in
from accel.models.pairs import Pair
from accel.reference.tape import Tensors

GRADIENT = ".grad"
STATE = "self."
_UPSTREAM = "the upstream gradient of "


@dataclass
class Run:
    results: dict[str, Tensor] = field(default_factory=dict)
    # The tensors that it was given, by name, each as it was before and is now.
    given: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def overwritten(self) -> list[str]:
        return [name for name, (before, after) in self.given.items() if not are_identical(before, after.detach())]


@dataclass(frozen=True, eq=False)
class Bench:
    """What all the trials of one comparison share."""

    model: Side
    reference: Side
    shared: frozenset[str]  # the names of the parameters and buffers that the model takes from the reference
    device: torch.device


class Trial:
    """The modules that are `repaired` are replaced by their namesakes in the model."""

    def __init__(self, bench: Bench, pair: Pair, cuts: Sequence[Pair] = (), repaired: Sequence[str] = ()) -> None:
        self.bench, self.pair, self.repaired = bench, pair, repaired
        self.prefix = f"{pair.name}." if pair.name else ""
        self.cuts = dict(zip(_labels([each.name.removeprefix(self.prefix) for each in cuts]), cuts))
        self.is_compiled = False  # whether the model's compiled modules run compiled
        self.state, firsts = state_of(pair.reference), dict[int, str]()
        self.names = {name: firsts.setdefault(id(x), STATE + name) for name, x in self.state.items()}
        self.inputs: dict[str, Tensor] = {name: pair.theirs.inputs[name] for name in pair.shared.values()}
        self.inputs |= {_UPSTREAM + path: gradient for path, gradient in pair.upstream.items()}
        # The others are read where they lie, and get a gradient only if this module uses them itself.
        inside = tuple(f"{each.name}." for each in cuts)
        own = (name for name in self.state if not (self.prefix + name).startswith(inside))
        self.inputs |= {self.names[name]: self.state[name] for name in own if self.prefix + name in bench.shared}
        for label, cut in self.cuts.items():
            self.inputs |= {f"{label}.{path}": y for path, y in _stood_in(cut).items()}
            self.inputs |= {f"{_UPSTREAM}{label}({path})": x for path, x in (cut.gradients or {}).items()}

    def run(self, tensors: Tensors, *, is_model: bool) -> Run:
        """`tensors` stand for `inputs`, and stay as they are."""
        with same_random_numbers(self.bench.device), contextlib.ExitStack() as stack:
            if not (is_model and (self.is_compiled or not private_modules.is_compiled(self.pair.model))):
                stack.enter_context(private_modules.uncompiled())
            return _Running(self, tensors, is_model).run(stack)


def _labels(names: list[str]) -> Iterator[str]:
    counts, seen = Counter(names), Counter[str]()
    for name in names:
        seen[name] += 1
        yield name if counts[name] == 1 else f"{name}#{seen[name]}"


def _stood_in(cut: Pair) -> dict[Path, Tensor]:
    ours = cut.ours.outputs
    return {p: y for p, y in cut.theirs.outputs.items() if p in ours and ours[p].shape == y.shape and is_dense(y)}


class _Running:
    def __init__(self, trial: Trial, tensors: Tensors, is_model: bool) -> None:
        self.trial, self.pair, self.tensors, self.is_model = trial, trial.pair, tensors, is_model
        self.side = trial.bench.model if is_model else trial.bench.reference
        self.found = Run()
        self.wanted: list[tuple[str, Tensor]] = []
        self.roots: dict[str, Tensor] = {}  # by the name of their upstream gradient
        self.waiting: dict[str, list[str]] = defaultdict(list)  # for each child, the labels of its calls to come

    def _call_of(self, pair: Pair) -> ModuleCall:
        return pair.ours if self.is_model else pair.theirs

    def run(self, stack: contextlib.ExitStack) -> Run:
        call, module = self._call_of(self.pair), self.side.modules[self.pair.name]
        with torch.enable_grad():
            self._prepare(stack, module)
            arguments = self._arguments(call)
            given = tensors_in(arguments)
            args, kwargs = call.split(arguments)
            with torch.set_grad_enabled(self.pair.theirs.has_grad), _autocast(self.trial.bench.device, call.autocast):
                result = module(*args, **kwargs)
            if any(self.waiting.values()):
                raise RuntimeError("it does not call its children as it did before")
            for path, y in outputs_of(result).items():
                self._keep(path, y)
        # What a cache has gained. A module that returns nothing has only its arguments to show.
        for path, x in tensors_in(arguments).items():
            if (path.is_in_object and x is not given.get(path)) or not call.outputs:
                self.found.results[f"{path} afterwards"] = x.detach().clone()
        for name, x in state_of(module).items():
            if (slot := self.trial.names.get(name, "")) in self.tensors and not isinstance(x, nn.Parameter):
                self.found.results[f"{slot} afterwards"] = x.detach().clone()
        with _autocast(self.trial.bench.device, None):
            self._backward()
        return self.found

    def _prepare(self, stack: contextlib.ExitStack, module: nn.Module) -> None:
        trial, bench = self.trial, self.trial.bench
        copies: dict[str, Tensor] = {}
        for name, slot in trial.names.items():
            held = trial.state[name]
            if slot in self.tensors and slot not in copies:
                copy = laid_out(self.tensors[slot].detach(), held.detach())
                copies[slot] = nn.Parameter(copy, held.requires_grad) if isinstance(held, nn.Parameter) else copy
            if held.requires_grad:
                # A patched forward may have closed over the model's own parameter.
                own = self.side.state.get(trial.prefix + name, held)
                self.wanted += [(slot, x) for x in (copies.get(slot, held), own) if x.requires_grad]
        state = {name: copies[slot] for name, slot in trial.names.items() if slot in copies}
        state = {name: x for name, x in state.items() if trial.prefix + name in bench.shared}
        for each in dict.fromkeys([module, self.pair.reference] if self.is_model and trial.repaired else [module]):
            tables = {n: x.clone() for n, x in state_of(each).items() if trial.prefix + n not in bench.shared}
            stack.enter_context(holding(each, tables | state))
        for label, cut in trial.cuts.items():
            self.waiting[cut.name].append(label)
        for name in self.waiting:
            self._divert(stack, name, functools.partial(self._stand_in, name))
        for name in trial.repaired if self.is_model else ():
            if name not in self.waiting:
                self._divert(stack, name, functools.partial(_instead, bench.reference.modules[name]))

    def _divert(self, stack: contextlib.ExitStack, name: str, handle: Callable[..., Any]) -> None:
        if not name.startswith(self.trial.prefix):  # it is called from here, but belongs elsewhere
            stack.enter_context(holding(self.side.modules[name], {}))
        private_modules.divert_calls(self.side.modules[name], handle)

    def _arguments(self, call: ModuleCall) -> dict[str, Any]:
        made: dict[str, Tensor] = {}

        def argument(path: Path, like: Tensor) -> Tensor:
            if (name := self.pair.shared.get(path)) is None:
                return snapshot(like).detach()
            if name not in made:
                made[name] = self._input(name, like)
                self.found.given[name] = self.tensors[name].detach(), made[name]
            return made[name]

        return map_tensors(call.arguments, argument)  # type: ignore[no-any-return]

    def _input(self, name: str, like: Tensor) -> Tensor:
        """A copy with the strides that this side had. It is no leaf, so that a module may work in place."""
        values = self.tensors[name].detach()
        dtype = torch.promote_types(values.dtype, like.dtype)  # a child whose result is narrower has been named for it
        if not self.trial.inputs[name].requires_grad:
            return laid_out(values, like).to(dtype)
        is_expanded = 0 in like.stride()
        leaf = (laid_out(values, like) if is_expanded else values).requires_grad_()
        self.wanted.append((name, leaf))
        return (leaf if is_expanded else laid_out(leaf, like)).to(dtype)

    def _keep(self, slot: str, x: Tensor) -> None:
        """A copy, since the module or its backward may yet overwrite it."""
        copy = x.clone()
        self.found.results[slot] = copy.detach()
        if _UPSTREAM + slot in self.tensors and copy.requires_grad:
            self.roots[_UPSTREAM + slot] = copy

    def _stand_in(self, name: str, _: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.waiting[name]:
            raise RuntimeError("it does not call its children as it did before")
        cut = self.trial.cuts[label := self.waiting[name].pop(0)]
        for path, x in tensors_in(named_arguments(cut.reference, args, kwargs)).items():
            if path in cut.shared and not path.is_in_object:
                self._keep(f"{label}({path})", x)

        def output(path: Path, like: Tensor) -> Tensor:
            slot = f"{label}.{output_name(path)}"
            return self._input(slot, like) if slot in self.tensors else snapshot(like).detach()

        return map_tensors(self._call_of(cut).result, output, OUT)

    def _backward(self) -> None:
        wanted = list({id(x): (name, x) for name, x in self.wanted}.values())
        if not (self.roots and wanted):
            return
        roots = {name: y for name, y in self.roots.items() if y.shape == self.tensors[name].shape}
        upstream = {
            name: laid_out(self.tensors[name], self.trial.inputs[name]).to(y.dtype) for name, y in roots.items()
        }
        self.found.given |= {name: (self.tensors[name].to(x.dtype), x) for name, x in upstream.items()}
        leaves = [x for _, x in wanted]
        gradients = torch.autograd.grad(list(roots.values()), leaves, list(upstream.values()), allow_unused=True)
        results = self.found.results
        for (name, _), gradient in zip(wanted, gradients):
            if gradient is not None:
                slot, dense = name + GRADIENT, gradient.to_dense() if gradient.is_sparse else gradient
                results[slot] = results[slot] + dense if slot in results else dense


def _instead(module: nn.Module, _: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _autocast(device: torch.device, dtype: torch.dtype | None) -> Any:
    if not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def common_results(ours: Run, theirs: Run) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What both returned. To autograd, no gradient is a gradient of zero."""
    either, both = theirs.results | ours.results, ours.results.keys() & theirs.results.keys()
    slots = [slot for slot in either if slot in both or slot.endswith(GRADIENT)]

    def filled(run: Run) -> dict[str, Tensor]:
        return {slot: run.results[slot] if slot in run.results else torch.zeros_like(either[slot]) for slot in slots}

    references = filled(theirs)
    return {slot: _no_wider(x, references[slot].dtype) for slot, x in filled(ours).items()}, references


def _no_wider(x: Tensor, dtype: torch.dtype) -> Tensor:
    """To keep more digits than the reference does is no fault."""
    is_wider = x.is_floating_point() and dtype.is_floating_point and x.dtype.itemsize > dtype.itemsize
    return x.to(dtype) if is_wider else x
