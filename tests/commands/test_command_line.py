import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, accel_command, environment, python
from typer.testing import CliRunner

from accel.cli import app

MISH = ROOT / "examples" / "strided_mish.py"
QUICK = ("--dtype", "float32", "--seed", "0", "--quick")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_finding_replays_until_the_kernel_is_fixed():
    done = accel_command("validate", f"{MISH}:mish", "--op", "mish", *QUICK, "--json", "out/report.json")
    assert (done.returncode, done.stderr) == (1, "")
    (finding,) = json.loads(Path("out/report.json").read_text())["findings"]
    assert "input of shape (2, 2), strides (1, 2)" in done.stdout
    replayed = accel_command(*finding["replay"].split()[1:])
    assert replayed.returncode == 1
    assert finding["summary"] in replayed.stdout
    assert f"loading and running {MISH}:mish" in replayed.stderr
    assert invoke("replay", finding["path"], "torch.nn:Mish").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["torch", "--op", "softmin"], "unknown operator 'softmin'"),
        (["torch", "--jobs", "0"], "jobs=0"),
        (["torch", "--jobs", "2", "--no-isolate"], "needs processes of its own"),
        (["torch", "--device", "gpu"], "unknown device 'gpu'"),
        (["torch", "--device", "cuda:99"], "device 'cuda:99' is not available"),
        (["torch", "--dtype", "float12"], "unknown dtype 'float12'"),
        (["torch", "--op", "sdpa", "--axis", "D=64"], "unknown axis 'D'"),
        (["torch", "--axis", "E=big"], "give sizes"),
        (["torch", "--op", "gelu", "--option", "aproximate=tanh"], "Did you mean 'approximate'"),
        (["torch", "--suite", "all"], "unknown suite 'all'"),
        (["torch", "--examples", "-1"], "examples=-1"),
        (["torch", "--op", "gelu", "--axis", "N=99999999999"], "more than the 4,294,967,296"),
        (["torch", "--json", "broken.py/report.json"], "cannot write the report"),
        (["torch", "--junit", "."], "it is a folder"),
        (["torch", "--html", "broken.py/report.html"], "cannot write the report"),
        (["torch", "--html", "out", "--json", "./out"], "named twice"),
        (["torch", "--known", "known.toml"], "known.toml: no such file"),
        (["torch", "--scheduler", ""], "it must be an address"),
        (["torch", "--scheduler", "unused", "--jobs", "2"], "neither jobs="),
        (["torch", "--device", "cpu:0,cpu:1", "--no-isolate"], "share the work as jobs"),
        (["numba", "--op", "gelu"], "numba has no kernel for gelu"),
        (["troch"], "Did you mean 'torch'"),
        (["missing.py:f"], "missing.py is not a file"),
        (["broken.py:f"], "broken.py does not import: ModuleNotFoundError at line 2"),
        ([f"{MISH}:mesh"], "Did you mean 'mish'"),
        ([f"{MISH}:mish"], "say which operator"),
        ([MISH], "registers no kernel"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(arguments, message):
    Path("broken.py").write_text("\nimport no_such_library")
    result = invoke("validate", *arguments)
    assert (result.exit_code, result.output.count("\n")) == (2, 1), result.output
    assert message in result.output


@pytest.mark.parametrize(("op", "option"), [("gelu", "approximate=none"), ("cross_entropy", "reduction=sum,none")])
def test_an_option_whose_value_is_the_word_none(op, option):
    result = invoke(
        "validate", "torch", "--op", op, "--option", option, "--budget", "30", "--dtype", "float32", "--seed", "0"
    )
    assert result.exit_code == 0, result.output


def test_a_file_s_registered_kernels_are_listed_and_validated_with_their_text_kept_harmless():
    Path("mine.py").write_text(
        "import accel\n"
        "@accel.register('mish', backend='[red]a\\x1b[2J', axes={'N': range(1, 9)}, grad=False)\n"
        "def kernel(x): raise NotImplementedError('[/bold]\\x1b]0;title\\x07')\n"
    )
    listed, validated = accel_command("list", "mine.py"), accel_command("validate", "mine.py", *QUICK)
    assert re.search(r"mish +\[red\]a\\x1b\[2J .* N: 1 to 8; no gradients", listed.stdout)
    assert validated.returncode == 1
    assert r"NotImplementedError: [/bold]\x1b]0;title\x07" in validated.stdout
    assert "\x1b" not in listed.stdout + validated.stdout


def test_nothing_judged_exits_2():
    result = invoke("validate", "torch.nn.functional:mish", "--op", "mish", "--axis", "N=0", *QUICK)
    assert (result.exit_code, "NOTHING JUDGED" in result.output) == (2, True)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return "Z" not in subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout


@pytest.mark.parametrize(("how", "jobs"), [(signal.SIGINT, "1"), (signal.SIGINT, "2"), (signal.SIGKILL, "2")])
def test_an_interrupted_run_leaves_no_process_and_if_it_can_a_report(how, jobs):
    Path("stuck.py").write_text(
        "import os, pathlib, time, torch\n"
        "def mish(x):\n"
        "    if x.numel() > 5000:\n"
        "        pathlib.Path(f'{os.getpid()} {os.getppid()}.pids').touch()\n"
        "        time.sleep(100)\n"
        "    return x * 1\n"
    )
    command = [sys.executable, "-m", "accel", "validate", "stuck.py:mish", "--op", "mish", "--json", "report.json"]
    process = subprocess.Popen(
        [*command, "--jobs", jobs],
        env=environment(),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while len(stuck := list(Path().glob("*.pids"))) < int(jobs) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(how)
    assert process.wait(30) == (130 if how == signal.SIGINT else -how)
    deadline = time.monotonic() + 20
    while (
        alive := [pid for each in stuck for pid in map(int, each.stem.split()) if is_running(pid)]
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert alive == []
    if how == signal.SIGINT:
        report = json.loads(Path("report.json").read_text())
        assert (report["interrupted"], report["ok"]) == (True, False)
        assert Path(report["findings"][0]["path"]).exists()


TRITON_SCRIPT = """
import torch, triton, triton.language as tl, accel

@triton.jit
def slope(x):
    return tl.where(x > 0, x, 0.01 * x)

@triton.jit
def kernel(X, Y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, slope(tl.load(X + i, i < n)), i < n)

def leaky(x):
    y = torch.empty(x.shape)
    kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), y, x.numel(), 64)
    return y

print("started")
limits = dict(device="cpu", dtypes=["fp32"], grad=False, axes={"N": [9], "M": [8]})
print(accel.validate(leaky, "leaky_relu", seed=0, quick=True, **limits).ok)
"""
AS_A_NOTEBOOK = (
    "import linecache; source = open('script.py').read();"
    "linecache.cache['/cell/1.py'] = (len(source), None, source.splitlines(True), '/cell/1.py');"
    "exec(compile(source, '/cell/1.py', 'exec'))"
)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
@pytest.mark.parametrize("command", [["script.py"], ["-c", AS_A_NOTEBOOK]])
def test_a_triton_kernel_in_an_unguarded_script_reaches_the_worker(command):
    Path("script.py").write_text(TRITON_SCRIPT)
    done = python(*command, TRITON_INTERPRET="1")
    assert done.stdout.split() == ["started", "True"], done.stderr


@pytest.mark.slow
def test_a_finding_of_an_unguarded_script_replays_without_validating_again():
    Path("mine.py").write_text(
        "import accel\n"
        "def kernel(x): return x * 1\n"
        "report = accel.validate(kernel, 'mish', dtypes=['f32'], suites=['core'], axes={'N': [5]}, quick=True)\n"
        "open('runs', 'a').write('.')\n"
    )
    python("mine.py")
    (case,) = Path(".accel/failures").glob("*.safetensors")
    assert accel_command("replay", case).returncode == 1
    assert Path("runs").read_text() == "."
    assert "but the truth is" in python(case.with_suffix(".py")).stderr
    assert Path("runs").read_text() == ".."
