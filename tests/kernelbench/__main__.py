"""python -m kernelbench OUT.jsonl [--device D] [--no-compile] [--no-faults] [--share I/N] TASK.py...

With no task, it sums up OUT.jsonl. Tasks that are already there are skipped.

Each task gets one default run in each dtype, with the task's own module as the kernel. The other kernels are then held
to the very cases and truths of that run, while its clock stands still.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._inductor.config

from accel.core.placement import tensors
from accel.reference.forms import Caller, Code
from accel.runtime.messages import BOTH_POISONS
from accel.validation import budget
from accel.validation.references import Reference, reference_kernel
from accel.validation.run import run_campaign
from accel.validation.runners import make_runner
from accel.validation.settings import parse_settings
from accel.validation.trial import Examiner
from kernelbench.cutting import cut_task
from kernelbench.faults import fits, kinds, planted
from refimpl.cases.build import build
from refimpl.cases.space import Space
from refimpl.core.errors import InvalidInput

DTYPES = {"float32": 1e-4, "bfloat16": 1e-2}  # with KernelBench's tolerance
SETTINGS = parse_settings(seed=0, isolate=False)

warnings.simplefilter("ignore")
torch.backends.cudnn.allow_tf32 = False
torch._inductor.config.triton.autotune_pointwise = False  # it only picks block sizes, and doubles the time to compile


class Clock:
    paused = 0.0

    def monotonic(self):
        return time.monotonic() - self.paused


budget.time = CLOCK = Clock()


class OneGraph:
    """Asks the compiled module for every gradient, whichever are wanted, so that it is compiled only once."""

    def __init__(self, caller, device):
        module = caller.code.on(torch.device(device))
        self.caller = Caller(Code(torch.compile(module, dynamic=False)), caller.form)

    def __call__(self, *operands):
        form, is_wanted = self.caller.form, torch.is_grad_enabled()
        with torch.enable_grad():
            given = zip(form.operands, operands)
            leaves = [
                x.detach().requires_grad_() if n in form.gradients and not x.requires_grad else x for n, x in given
            ]
            results = self.caller(*(x.clone() if n in form.gradients else x for n, x in zip(form.operands, leaves)))
        return results if is_wanted else tuple(y.detach() for y in results)


def usual_rules(kernel, device, dtype):
    """On the task's own values: the faults that move a result by more than its last rounding, and who sees each."""
    space, call = Space(kernel.operator, kernel.limits, dtype), kernel.function
    case = build(space, space.plain | {"values": "example", "grad": ()})

    def run(function, is_wide=False):
        operands = [x.double() if is_wide and x.is_floating_point() else x for x in tensors(case, device)[0]]
        with torch.no_grad():
            return function(*operands)[0].double()

    truth, eager, found = run(call, True), run(call), {}
    half_ulp = torch.finfo(getattr(torch, dtype)).eps / 2 * 2 ** truth.abs().log2().floor()
    for kind in (each for each in kinds(dtype) if fits(call, each, tensors(case, device)[0])):
        if ((run(planted(call, kind), True) - truth).abs() > half_ulp + 1e-9).any():
            result = run(planted(call, kind))
            found[kind] = {
                "allclose": not torch.allclose(result, eager, rtol=DTYPES[dtype], atol=DTYPES[dtype]),
                "twice": not bool((result - truth).abs().max() <= 2 * (eager - truth).abs().max() + 1e-5),
                "ours": None,
            }
    return found


def study(kernel, device, dtype, options):
    kernel = replace(kernel, declared=replace(kernel.declared, dtypes={kernel.operator.spec.first: (dtype,)}))
    faults = usual_rules(kernel, device, dtype) if options.faults else {}
    others = {kind: planted(kernel.function, kind) for kind in faults}
    others |= {"compiled": OneGraph(kernel.function, device)} if options.compile else {}
    examiners = {
        n: Examiner(kernel, make_runner(replace(kernel, function=f), device, SETTINGS), 600) for n, f in others.items()
    }
    alarms, usage = [], [0.0, 0.0]

    def watch(planned, outcome):
        started, known = time.monotonic(), {e.operator: e for e in (outcome.key.expectations if outcome.key else ())}
        for name, examiner in examiners.items() if known else ():
            if name == "compiled" or (faults[name]["ours"] is None and planned.suite == "core"):
                examiner.recall = SimpleNamespace(expectation=lambda operator, _: known[operator])
                seen = examiner.examine(outcome.case, BOTH_POISONS[:1])
                if name == "compiled" and seen.status == "fail":
                    alarms.append([planned.suite, planned.recipe["values"], seen.text[:250]])
                elif name == "compiled":
                    usage[:] = max(usage[0], seen.verdict.usage), max(usage[1], seen.verdict.spread or 0)
                elif seen.status == "fail":
                    faults[name]["ours"] = planned.recipe["values"]
        CLOCK.paused += time.monotonic() - started

    before = CLOCK.monotonic()
    report = run_campaign([(kernel, device)], SETTINGS, watch=watch)
    (cell,) = report.cells
    return {
        "status": report.status,
        "findings": [str(each)[:400] for each in report.findings],
        "warnings": [each.summary[:200] for each in report.warnings],
        "cases": [cell.passed, cell.inconclusive, dict(cell.untested)],
        "resolution": report.resolution,
        "seconds": round(CLOCK.monotonic() - before, 1),
        "compiled": {"alarms": alarms, "usage": usage} if options.compile else None,
        "faults": faults,
    }


def rows_of(path, folder, options):
    task = str(cut_task(path, folder))
    try:
        kernel, device = reference_kernel(f"{task}:Model", Reference(task), options.device, {})
    except InvalidInput as error:
        yield {"error": str(error)[:300]}
        return
    for dtype in DTYPES:
        torch.compiler.reset()
        try:
            yield {"dtype": dtype, **study(kernel, device, dtype, options)}
        except NotImplementedError as error:  # torch has no kernel for this dtype on this device
            yield {"dtype": dtype, "error": str(error)[:300]}


def summary(rows):
    counts = defaultdict(Counter)
    for row in rows:
        name = f"{row['task']} {row.get('dtype', '')}"
        if "error" in row:
            print("left out:", name, row["error"])
            counts["tasks"]["left out"] += 1
            continue
        counts[row["dtype"], "eager"][row["status"]] += 1
        if row["status"] != "pass":
            print("eager:", name, row["status"], row["cases"], *row["findings"][:1])
        if row["compiled"]:
            alarms = [each for each in row["compiled"]["alarms"] if each[0] == "core"]
            counts[row["dtype"], "compiled"]["fail" if alarms else "pass"] += 1
            print(*(["compiled:", name, len(alarms), *alarms[0][1:], "\n"] if alarms else []), end="")
        for kind, seen in row["faults"].items():
            for key in ((row["dtype"], "faults"), (row["dtype"], "faults", kind)):
                counts[key].update(of=1, **{rule: int(bool(x)) for rule, x in seen.items()})
            print(*([] if seen["ours"] else ["missed:", name, kind, "\n"]), end="")
    for key in sorted(counts, key=str):
        print(key, dict(counts[key]))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("tasks", type=lambda text: Path(text).resolve(), nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--share", default="0/1")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--faults", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_intermixed_args()
    out = options.out.resolve()
    out.parent.mkdir(exist_ok=True)
    done = [json.loads(line) for line in out.read_text().splitlines()] if out.exists() else []
    if not options.tasks:
        summary(done)
        return
    part, parts = map(int, options.share.split("/"))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for path in options.tasks[part::parts]:
            name = f"{path.parent.name}/{path.stem}"
            if all(row["task"] != name for row in done):
                lines = [json.dumps({"task": name, **row}) + "\n" for row in rows_of(path, Path(folder), options)]
                with out.open("a") as file:
                    file.write("".join(lines))


if __name__ == "__main__":
    main()
