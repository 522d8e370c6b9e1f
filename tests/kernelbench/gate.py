"""python -m kernelbench.gate OUT.jsonl [--tasks FOLDER] [--device D] [--jobs N] [--cut] CANDIDATE.py...

Grades each candidate, and holds it to KernelBench's own rule too. A candidate's name starts with its task's number
in FOLDER, as 12_first.py does. With no candidate, it sums up OUT.jsonl. Those that are already there are skipped.

KernelBench's rule goes first, which leaves the kernels compiled. Each task's own module is then graded, which leaves
its truths known. So a candidate's time is that of a warm grader.
"""

import argparse
import itertools
import json
import multiprocessing
import runpy
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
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


def rows_of(task, candidates, device, jobs):
    with accel.Grader(task, device=device, compile=False, seed=0) as grader:
        with ThreadPoolExecutor(jobs) as pool:
            usual = list(pool.map(lambda each: usual_rule_apart(task, each, device), candidates))
        if not (own := grader.grade(task)).ok:
            print(f"{task.name} fails its own grader: {own.feedback}")
        for candidate, rule in zip(candidates, usual):
            grade = json.loads(grader.grade(candidate).to_json())
            yield {"name": candidate.name, "warming": own.seconds, "grade": grade, "usual": rule}


def summary(rows):
    print("(KernelBench accepts, we accept):", dict(Counter((x["usual"]["accepts"], x["grade"]["ok"]) for x in rows)))
    times = {"warming": [row["warming"] for row in rows]}
    for row in rows:
        times.setdefault(row["grade"]["status"], []).append(row["grade"]["seconds"])
    for title, seconds in times.items():
        print(f"{title}: {len(seconds)}, median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")
    for row in rows:
        if row["usual"]["accepts"] != row["grade"]["ok"]:
            print(f"\n{row['name']}: {row['usual']}\n{row['grade']['feedback']}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("candidates", type=Path, nargs="*")
    parser.add_argument("--tasks", type=Path, default=Path())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="Candidates that meet KernelBench's rule at once.")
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
            task = cut_task(task, Path(folder)) if options.cut else task
            for row in rows_of(task, list(candidates), options.device, options.jobs):
                with options.out.open("a") as file:
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
