"""python -m formulas OUT.jsonl [--share I/N] [--budget B] [--summary] [honest|planted|OP|NAME]...

The validator is told what a user with a formula would tell it: an example call, the options' values and the dtypes. It
sees nothing else of the operator's spec. There is one run with no optional tensor, one with each, and one with each of
the `other_forms`.
"""

import argparse
import json
import os
import tempfile
import warnings
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"


import torch
from torch import Tensor

import accel
from accel.reference.trees import map_leaves
from accel.scoring.score import library
from accel.validation.selection import select
from formulas.plain import formula_for, without_padding
from refimpl.cases.build import build
from refimpl.cases.constraints import settle
from refimpl.cases.space import Space
from refimpl.core.calls import inspect_call
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import FIRST_RELEASE, find_operator

TIED_OPTIONS = ("mask_type", "return_complex")  # they follow from the tensors
WARNED_ONLY = {12, 22, 23}  # kinds that show only with NaN or as an unrecorded write, which are warnings


def named(function, operator):
    """With the operator's parameters, so that the operands get their names."""
    function.__signature__ = operator.signature
    function.__name__ = operator.name
    return function


def within_limits(kernel):
    """The library's limits are in the operator's own axes, so the kernel refuses other calls itself."""
    operator = kernel.operator

    def limited(*args, **kwargs):
        arguments = operator.bind(args, kwargs)
        try:
            reasons = kernel.limits.reasons(inspect_call(operator, arguments), {}, False)
        except InvalidInput as error:
            reasons = [str(error)]
        if reasons:
            raise NotImplementedError(reasons[0])
        result = without_padding(kernel.convention.call(kernel.function, operator, arguments), arguments)
        return map_leaves(result, Tensor, lambda y: y.long() if y.dtype == torch.int32 else y)  # as torch's indices are

    return limited


def other_forms(space):
    """A kernel need not take these, so the validator does not guess them: a further dimension, a bias that is a vector,
    and several blocks with a scale each."""
    if "ndim" in space.knobs:
        yield {"ndim": space.plain["ndim"] + 1}
    yield from (
        {name: "last axis"} for name, x in space.knobs.items() if name.startswith("shape:") and "last axis" in x
    )
    for knob, axis in (("block", "N"), ("recipe", "K")):
        if knob in space.knobs and axis in space.knobs:
            yield {axis: space.plain[axis] + 256}


def examples(kernel, dtype):
    space = Space(kernel.operator, kernel.limits, dtype)
    operator, spec = kernel.operator, kernel.operator.spec
    optional = [name for name in operator.kernel_options if name in spec.operands]
    base = space.plain | {"grad": ()}
    switches = [{x.when: True} for x in (*spec.operands.values(), *spec.outputs.values()) if x.when]
    switches = [dict(each) for each in dict.fromkeys(tuple(x.items()) for x in switches)]
    given = [{name: x} for name in optional for x in space.knobs[name][1:3]]
    forms = [form | each for form in other_forms(space) for each in [{}, *(x for x in given if "bias" in x)]]
    for pins in [{}, *given, *switches, *forms]:
        recipe = all(space.allows(*each) for each in pins.items()) and settle(space, base, pins, fit=False)
        if recipe:
            case = build(space, recipe)
            args, kwargs = accel.tensors(case)
            fixed = {*(name for each in switches for name in each), *operator.random_options, *TIED_OPTIONS}
            varied = [name for name in operator.kernel_options if name in spec.options and name not in fixed]
            options = {
                n: sorted(space.knobs[n], key=lambda x, n=n: x != recipe[n]) for n in varied if space.knobs[n][1:]
            }
            options |= {n: list(space.knobs[n]) for n in operator.required if space.knobs.get(n, ())[1:] and n == "dim"}
            yield (args, kwargs), options


def score(entry, budget):
    ((kernel, _),) = select(entry.function, [entry.op], "cpu", entry.limits)
    row, limits = {"name": entry.name, "kind": entry.kind, "cases": 0, "found": None, "refused": []}, kernel.limits
    defines_gradients = bool(kernel.operator.spec.differentiable)  # or else no kernel of the library claims any
    for dtype in kernel.dtypes:
        for (args, kwargs), options in examples(kernel, dtype):
            inputs = dict(zip(kernel.operator.required, args)) | kwargs
            formula, function = formula_for(kernel.operator, [*options, *kwargs]), within_limits(kernel)
            try:
                report = accel.validate(
                    by_position(function, kernel.operator),
                    reference=by_position(formula, kernel.operator),
                    inputs=inputs,
                    clobbers=limits.clobbers,
                    device="cpu",
                    isolate=entry.kind in (5, 14, 18),  # these may end their process
                    seed=0,
                    fail_fast=True,
                    options=options,
                    allow=limits.allow,
                    layouts=limits.layouts,
                    grad=limits.grad if defines_gradients else False,
                    budget=budget,
                )
            except InvalidInput as error:
                row["refused"].append(str(error)[:200])
                continue
            row["cases"] += sum(cell.passed for cell in report.cells)
            warned = [each for each in report.warnings if entry.kind in WARNED_ONLY]
            if found := [each for each in (*report.findings, *warned) if each.symptom != "refusal"]:
                return row | {"found": f"{found[0].summary[:250]} | {found[0].case.describe()[:400]}"}
    return row


def by_position(function, operator):
    def call(**arguments):
        required = [arguments.pop(name) for name in operator.required]
        return function(*required, **arguments)

    return named(call, operator)


def summary(rows):
    for row in rows:
        if (row["kind"] is None) == bool(row["found"]):
            print(
                "missed:" if row["kind"] else "false alarm:",
                row["name"],
                row["found"] or row["cases"],
                *row["refused"][:1],
            )
    faults, honest = [row for row in rows if row["kind"]], [row for row in rows if not row["kind"]]
    print(f"caught {sum(bool(row['found']) for row in faults)} of {len(faults)} faults")
    print(f"{sum(bool(row['found']) for row in honest)} false alarms on {len(honest)} honest kernels,", end=" ")
    print(
        f"of which {sum(not row['cases'] for row in honest)} met no case; {sum(row['cases'] for row in honest):,} cases"
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--share", default="0/1")
    parser.add_argument("--budget")
    parser.add_argument("--summary", action="store_true")
    options = parser.parse_intermixed_args()
    out = options.out.resolve()
    out.parent.mkdir(exist_ok=True)
    done = [json.loads(line) for line in out.read_text().splitlines()] if out.exists() else []
    if options.summary:
        released = {each.name for each in library([]) if find_operator(each.op).spec.name in FIRST_RELEASE}
        for title, is_released in (("general operators", True), ("operators of language models", False)):
            print(f"\n{title}:")
            summary([row for row in done if (row["name"] in released) == is_released])
        return
    warnings.simplefilter("ignore")
    part, parts = map(int, options.share.split("/"))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for entry in library(options.only)[part::parts]:
            if all(row["name"] != entry.name for row in done):
                line = json.dumps(score(entry, options.budget))
                with out.open("a") as file:
                    print(line, file=file)


if __name__ == "__main__":
    main()
