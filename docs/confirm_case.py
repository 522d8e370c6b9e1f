"""Confirm findings about torch's own kernels, without refimpl's truth having the last word.

    python docs/confirm_case.py docs/cases/cpu-negative-scale.safetensors
    python docs/confirm_case.py .accel/failures/*.py

A finding's standalone script is run twice, each time in a new process with neither refimpl nor accel loaded: once as it
is, when it must fail, and once on the CPU with the float64 formula of plain_torch.py as its kernel, when it must pass.
A saved case is replayed first, to get its script.
"""

import multiprocessing
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from plain_torch import FORMULAS, in_float64

PATIENCE = 120  # seconds
REPEATS = 20  # of a call that is said to differ from one time to the next
ACCEPTED = "the call should have raised"


class Ending(NamedTuple):
    has_passed: bool
    words: str


def script_of(path):
    """None for a saved case that passes here."""
    if path.suffix == ".py":
        return path.read_text()
    from accel.reports.script import standalone_script
    from accel.validation.replay import replay
    from accel.validation.settings import Settings

    kernel, device, outcome = replay(path, None, None, [], Settings(seed=0), lambda text: None)
    return standalone_script(kernel, device, outcome, path) if outcome.status == "fail" else None


def once(script):
    names = {"in_float64": in_float64}
    try:
        exec(script, names)
    except Exception as error:
        if "seen" in names:
            return Ending(False, f"{names['seen']!r}, not {names['truth']!r} ± {names['bound']:.2g}")
        if str(error).startswith(ACCEPTED):
            return Ending(False, "no error")
        return Ending(False, f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")
    return Ending(True, repr(names["seen"]) if "seen" in names else "a result")


def repeatedly(script):
    results = set()
    for _ in range(REPEATS):
        exec(script, names := {})
        gradients = [x.grad for x in names.values() if isinstance(x, torch.Tensor) and x.is_leaf]
        tensors = [x for x in (*names.get("outputs", ()), *gradients) if x is not None]
        results.add(repr([x.tolist() for x in tensors]))
    return Ending(len(results) == 1, f"{len(results)} different results in {REPEATS} calls")


def _child(function, script, pipe):
    warnings.simplefilter("ignore")
    signal.alarm(PATIENCE)
    pipe.send(tuple(function(script)))


def run(function, script):
    """In a process of its own, forked from one that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["plain_torch"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(function, script, theirs))
    process.start()
    process.join()
    if ours.poll():
        return Ending(*ours.recv())
    code = process.exitcode
    return Ending(False, f"killed by {signal.Signals(-code).name}") if code < 0 else Ending(True, f"exit status {code}")


def confirm(path):
    if (script := script_of(path)) is None:
        return False, "it does not fail here"
    title = script.partition("\n")[0]
    if "differs between two identical calls" in title:
        own = run(repeatedly, script)
        return not own.has_passed, f"torch's kernel: {own.words}"
    op, own = title.split()[1], run(once, script)
    if op not in FORMULAS:
        return False, f"torch's kernel: {own.words}. plain_torch.py has no {op}"
    on_cpu = re.sub(r"^device = .*|^torch.get_device_module.*", "device = 'cpu'", script, flags=re.MULTILINE)
    plain = run(once, re.sub(r"^kernel = .*", f"kernel = in_float64({op!r})", on_cpu, flags=re.MULTILINE))
    if ACCEPTED in script:
        is_confirmed = own.words.startswith(("no error", "killed")) and not plain.words.startswith(
            ("no error", "killed")
        )
    else:
        is_confirmed = plain.has_passed and not own.has_passed
    return is_confirmed, f"torch's kernel: {own.words}. In float64: {plain.words}"


if __name__ == "__main__":
    unconfirmed = 0
    for name in sys.argv[1:]:
        is_confirmed, words = confirm(Path(name))
        unconfirmed += not is_confirmed
        print("confirmed" if is_confirmed else "NOT CONFIRMED", name, words, sep=" · ", flush=True)
    sys.exit(bool(unconfirmed))
