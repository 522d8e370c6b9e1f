"""Score default runs on blind faults: `python -m blind [--seed N] [SET or FAULT]...`, from the folder `tests`.

A fault is caught at the first case that it fails and its repaired twin passes. The run ends there.
"""

import argparse
import importlib
import os
import pkgutil
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

from accel.validation.run import run_campaign
from accel.validation.runners import make_runner
from accel.validation.selection import select
from accel.validation.settings import parse_settings
from accel.validation.trial import Examiner


class Caught(Exception):
    pass


def faults(words):
    folder = Path(__file__).parent
    for group in (each.name for each in pkgutil.iter_modules([folder]) if each.ispkg):
        for file in pkgutil.iter_modules([folder / group]):
            listed = getattr(importlib.import_module(f"blind.{group}.{file.name}"), "FAULTS", [])
            yield from (each for each in listed if not words or {group, each["faulty"].__name__} & set(words))


def hunt(fault, settings):
    """`caught` for a finding, `warned` for a warning only, or `missed`; and what showed it."""
    limits = {"dtypes": [fault["dtype"]], **fault["limits"]}
    faulty, ((twin, _),) = (select(fault[each], [fault["op"]], "cpu", limits) for each in ("faulty", "repaired"))
    examiner = Examiner(twin, make_runner(twin, "cpu", settings), settings.timeout)
    counts, warned = Counter(), []

    def watch(planned, outcome):
        counts["cases"] += 1
        is_error = outcome.status == "fail" and planned.suite == "core"
        if outcome.symptom == "refusal" or not (
            is_error or ((outcome.status == "fail" or outcome.cautions) and not warned)
        ):
            return
        repaired = examiner.examine(outcome.case)
        if repaired.status != "pass" or (outcome.status != "fail" and repaired.cautions):
            counts["shared with the twin"] += 1
            return
        text = outcome.text or next(iter(outcome.cautions.values()))
        shown = f"case {counts['cases']:,} ({planned.purpose}): {text}\n    {outcome.case.describe()}"
        if is_error:
            raise Caught(shown)
        warned.append(shown)

    try:
        run_campaign(faulty, settings, watch=watch)
    except Caught as caught:
        return "caught", str(caught)
    finally:
        examiner.runner.stop()
    return ("warned", warned[0]) if warned else ("missed", str(dict(counts)))


def main(listed=faults):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    arguments, totals = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        settings = replace(parse_settings(seed=arguments.seed), folder=Path(folder), is_fresh_import=True)
        for fault in listed(arguments.only):
            started = time.monotonic()
            result, shown = hunt(fault, settings)
            totals[result] += 1
            print(f"{result} {fault['faulty'].__name__}, {time.monotonic() - started:.0f} s, {shown}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in totals.items()))


if __name__ == "__main__":
    main()
