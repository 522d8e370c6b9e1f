"""Run as a program: prints the seconds and peak bytes that the truth and bounds of one long head take."""

import json
import sys
import time
from pathlib import Path

import numpy as np

from refimpl.core.case import Case
from refimpl.core.operators import UPSTREAM
from refimpl.verdict.answer_key import AnswerKey


def _peak_bytes() -> int:
    """On Linux `getrusage` would count the peak of the process that started this one."""
    if (status := Path("/proc/self/status")).exists():
        for line in status.read_text().splitlines():
            if line.startswith("VmHWM"):
                return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    names = ("query", "key", "value", UPSTREAM)
    arrays = np.random.default_rng(0).standard_normal((len(names), int(sys.argv[1]), 64), np.float32)
    started = time.perf_counter()
    AnswerKey(Case("sdpa", dict(zip(names, arrays)), requires_grad=names[:3])).truths(frozenset())
    print(json.dumps([time.perf_counter() - started, _peak_bytes()]))
