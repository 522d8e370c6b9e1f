"""Record every operator's case lists, truths and bounds, or hold the code to such a record.

    python tests/record.py write before.pickle      # on the commit before a refactoring
    python tests/record.py compare before.pickle    # after it; exits 1 if anything moved

The lists are those of all three suites. Truths, bounds and the spread test's deviations are recorded for a sample of
the small cases, with gradients, and for the operators that the tests define too.
"""

import pickle
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from defining.operators import OPERATORS

import refimpl
from refimpl.cases.build import build
from refimpl.cases.constraints import cost
from refimpl.cases.plan import SUITES, plan
from refimpl.cases.space import Space
from refimpl.core.dtypes import format_of
from refimpl.core.limits import Limits
from refimpl.core.operators import all_operators, defined_operators, find_operator
from refimpl.verdict.answer_key import AnswerKey

SAMPLED, DEAREST = 40, 20_000  # cases for each operator and dtype, and the cost of one
MOST_MOVED = 0.1  # of a bound
NARROW = frozenset(["narrow_intermediates"])

for name, definition in OPERATORS.items():
    refimpl.define(*definition, name=f"defined_{name}")


def record(name, dtype):
    space = Space(find_operator(name), Limits(), dtype)
    recipes = [each.recipe for each in plan(space, SUITES, 0, on_accelerator=True)]
    usable = [x for x in recipes if not (x["invalid"] or x["huge"] or x.get("dropout_p")) and cost(space, x) <= DEAREST]
    answers = {}
    for recipe in usable[:: max(len(usable) // SAMPLED, 1)]:
        key = AnswerKey(build(space, recipe))
        narrow = key.truths(NARROW) if dtype in ("float16", "bfloat16") else {}
        for slot, truth in key.truths(frozenset()).items():
            storage = format_of(key.dtypes[slot])
            answers[repr(recipe), slot] = {
                "truths": truth.value,
                "bounds": truth.bound(storage),
                "narrow bounds": narrow[slot].bound(storage) if narrow else None,
                "deviations": None if truth.variance is None else np.sqrt(truth.variance),
            }
    return list(map(repr, recipes)), answers


def differences(old, new):
    """How many cases came or went, and how many results' truths and bounds moved."""
    found = Counter(cases=len({*old[0]} ^ {*new[0]}))
    for place in old[1].keys() & new[1].keys():
        for kind, before in old[1][place].items():
            after, share = new[1][place][kind], 1e-12 if kind == "truths" else MOST_MOVED
            if before is None or after is None:
                found[f"{kind} {'lost' if after is None else 'gained'}"] += before is not after
            else:
                found[kind] += not np.allclose(after, before, rtol=share, atol=0, equal_nan=True)
    return dict(+found)


def main(action, path):
    pairs = [(op.name, dtype) for op in (*all_operators(), *defined_operators()) for dtype in op.spec.dtypes]
    with ProcessPoolExecutor() as pool:
        now = dict(zip(pairs, pool.map(record, *zip(*pairs))))
    if action == "write":
        Path(path).write_bytes(pickle.dumps(now))
        return 0
    before = pickle.loads(Path(path).read_bytes())
    moved = {pair: found for pair in before if (found := differences(before[pair], now.get(pair, ([], {}))))}
    for (name, dtype), found in moved.items():
        print(name, dtype, found)
    cases, results = (sum(len(each[part]) for each in before.values()) for part in (0, 1))
    print(f"{len(moved)} of {len(before)} operators and dtypes moved, over {cases:,} cases and {results:,} results")
    return int(bool(moved))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
