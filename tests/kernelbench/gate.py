"""python -m kernelbench.gate OUT.jsonl [--tasks FOLDER] [--device D] [--cut] CANDIDATE.py...

Grades each candidate, and holds it to KernelBench's own rule too. A candidate's name starts with its task's number
in FOLDER, as 12_first.py does. With no candidate, it sums up OUT.jsonl. Those that are already there are skipped.

Each is graded twice. The second time, its kernels are compiled and its truths are known, so that one is timed.
"""

import argparse
import itertools
import json
import multiprocessing
import runpy
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

import accel
from kernelbench.cutting import cut_task

TRIALS, TOLERANCE = 5, 1e-4  # KernelBench's, in float32


def made(kind, task, device):
    """Under one seed, as KernelBench gives both modules the same parameters."""
    torch.manual_seed(42)
    return kind(*task["get_init_inputs"]()).to(device)


@torch.no_grad()
def usual_rule(task_file, candidate_file, device):
    """Whether `allclose` passes, and the largest errors of the candidate and the reference against float64."""
    try:
        task = runpy.run_path(task_file)
        reference, wide = made(task["Model"], task, device), made(task["Model"], task, device).double()
        candidate, agree = made(runpy.run_path(candidate_file)["ModelNew"], task, device), []
        for seed in range(TRIALS):
            torch.manual_seed(seed)
            with torch.device(device):
                inputs = task["get_inputs"]()
            expected, result = reference(*inputs), candidate(*(x.clone() for x in inputs))
            agree.append(result.shape == expected.shape and torch.allclose(expected, result, TOLERANCE, TOLERANCE))
        truth = wide(*(x.double() if x.is_floating_point() else x for x in inputs))
        errors = {name: (y - truth).abs().max().item() for name, y in (("candidate", result), ("eager", expected))}
    except Exception as error:
        return {"accepts": False, "error": repr(error)[:200]}
    return {"accepts": all(agree), "errors": errors}


def usual_rule_apart(*arguments):
    """In a new process, since a candidate may leave the device unusable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(usual_rule, *map(str, arguments)).result()
        except BrokenProcessPool:
            return {"accepts": False, "error": "it crashed"}


def rows_of(task, candidates, device):
    with accel.Grader(task, device=device, compile=False, seed=0) as grader:
        for candidate in candidates:
            first, grade = grader.grade(candidate), grader.grade(candidate)
            row = {"name": candidate.name, "cold": first.seconds, "repeats": first.status == grade.status}
            yield row | {"grade": json.loads(grade.to_json()), "usual": usual_rule_apart(task, candidate, device)}


def summary(rows):
    print("(KernelBench accepts, we accept):", dict(Counter((x["usual"]["accepts"], x["grade"]["ok"]) for x in rows)))
    for status in sorted({row["grade"]["status"] for row in rows}):
        seconds = [row["grade"]["seconds"] for row in rows if row["grade"]["status"] == status]
        print(f"{status}: {len(seconds)}, median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")
    for row in rows:
        if row["usual"]["accepts"] != row["grade"]["ok"] or not row["repeats"]:
            print(f"\n{row['name']}: {row['usual']}, repeats: {row['repeats']}\n{row['grade']['feedback']}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("candidates", type=Path, nargs="*")
    parser.add_argument("--tasks", type=Path, default=Path())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cut", action="store_true", help="Make the tasks' sizes small.")
    options = parser.parse_intermixed_args()
    options.out.parent.mkdir(exist_ok=True)
    done = [json.loads(line) for line in options.out.read_text().splitlines()] if options.out.exists() else []
    if not options.candidates:
        summary(done)
    waiting = sorted(each for each in options.candidates if all(row["name"] != each.name for row in done))
    with tempfile.TemporaryDirectory() as folder:
        for number, candidates in itertools.groupby(waiting, lambda each: each.stem.partition("_")[0]):
            (task,) = options.tasks.glob(f"{number}_*.py")
            for row in rows_of(cut_task(task, Path(folder)) if options.cut else task, candidates, options.device):
                with options.out.open("a") as file:
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
