"""What several test files share."""

import inspect
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**more):
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), **more}


def python(*arguments, **more):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**more), timeout=500)


def accel_command(*arguments, **more):
    return python("-m", "accel", *arguments, **more)


def run_here(*checks):
    """In this process, as compute-sanitizer needs."""
    import torch

    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    for check in checks:
        check()


class _Script:
    def __init__(self, file):
        self.names = runpy.run_path(file)

    def run(self, name):
        run_here(self.names[name])


def run_on_triton(check):
    """On the GPU, or else in the interpreter. That is chosen when Triton is imported, so it takes a worker."""
    import torch

    from accel.runtime.worker import Worker

    variables = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    worker = Worker(_Script, inspect.getfile(inspect.unwrap(check)), environment=variables)
    try:
        worker.ask("run", check.__name__, timeout=500)
    finally:
        worker.stop()
