"""Both binary cross entropies, as a mean in each layout of the input, and unreduced. The target is dense."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from accel.benchmarks.families.activations import DTYPES, GROUPS, side_for
from accel.benchmarks.running import Arguments, Part, Run, along
from accel.benchmarks.workload import Inputs, Method, Workload, torch_peers
from refimpl.core.operators import UPSTREAM

VARIANTS: dict[str, tuple[str, Arguments]] = {
    "bce": ("binary_cross_entropy", {}),
    "bce_logits": ("binary_cross_entropy_with_logits", {}),
}
_PERIOD = 16  # rows. The share of the rows that it makes up is a power of two, by which scaling is exact


def arguments(side: int, layout: str, options: Arguments, inputs: Inputs, op: str) -> Arguments:
    if op == "binary_cross_entropy":
        predictions = inputs.uniform(side, side, low=0.02, high=0.98, layout=layout)
    else:
        predictions = inputs.normal(side, side, std=2, layout=layout)
    return {"input": predictions, "target": inputs.uniform(side, side), **options}


def _periodic(side: int, layout: str, inputs: Inputs, op: str) -> Arguments:
    """A mean depends on every element. With rows that repeat, a few of them give its truth."""
    made = arguments(side, layout, {}, inputs, op)
    return {name: x.copy_(x[:_PERIOD].repeat(side // _PERIOD, 1)) for name, x in made.items()}


def _periods(run: Run) -> Iterator[Part]:
    count = len(run.values["input"]) // _PERIOD
    for at in dict.fromkeys([0, int(run.rng.integers(count)), count - 1]):

        def cut(x: Tensor, at: int = at) -> Tensor:
            return x[at * _PERIOD : (at + 1) * _PERIOD] if x.ndim else x

        values = {name: x / count if name == UPSTREAM else cut(x) for name, x in run.values.items()}
        yield run.part(values, {slot: cut(x) for slot, x in run.results.items()})


def _rows(run: Run) -> Iterator[Part]:
    shape = run.values["input"].shape
    return along(run, list(enumerate(shape)) if run.facts["reduction"] == "none" else [])


METHODS = {op: Method(torch_peers(op), _rows) for op, _ in VARIANTS.values()}


def workloads(large: bool) -> Iterator[Workload]:
    side = side_for(large)
    for label, (op, _) in VARIANTS.items():
        make = functools.partial(arguments, side, "dense", {"reduction": "none"}, op=op)
        yield Workload("losses-dense", f"{label}-unreduced", op, make, METHODS[op], DTYPES, ("input",))
        for layout, group in GROUPS.items():
            make, method = functools.partial(_periodic, side, layout, op=op), replace(METHODS[op], sample=_periods)
            yield Workload(f"losses-{group}", f"{label}-{layout}", op, make, method, DTYPES, ("input",))
