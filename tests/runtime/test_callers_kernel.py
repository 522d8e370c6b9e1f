"""The worker judges the kernel that the caller holds, or says that it cannot."""

import importlib
import itertools
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from support import python

import accel
import refimpl
from accel.runtime import module_state
from accel.runtime.torch_settings import _SETTINGS, read_settings
from accel.runtime.worker import warm_up

TINY = {"dtypes": ["float32"], "suites": ["core"], "quick": True, "seed": 0, "axes": {"ndim": [1], "N": [8]}}
_NUMBERS = itertools.count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports a new module, whose `mish` is torch's times `factor()`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text):
        name = f"held_{next(_NUMBERS)}"
        head = "import functools, threading, types, torch\ndef mish(x): return torch.nn.functional.mish(x) * factor()\n"
        (tmp_path / f"{name}.py").write_text(head + textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return load


CHANGES = {
    "flag": ("FAST = False\ndef factor(): return 1 + FAST", "m.FAST = True"),
    "setter": ("K = 1\ndef set_k(k):\n global K; K = k\ndef factor(): return K", "m.set_k(2)"),
    "dict": ("OPTIONS = {'k': 1}\ndef factor(): return OPTIONS['k']", "m.OPTIONS['k'] = 2"),
    "class": ("class Config: k = 1\ndef factor(): return Config.k", "m.Config.k = 2"),
    "object": (
        "config = types.SimpleNamespace(k=1, lock=threading.Lock())\ndef factor(): return config.k",
        "m.config.k = 2",
    ),
    "tensor": ("W = torch.ones(())\ndef factor(): return W", "m.W.mul_(2)"),
    "layer": ("layer = torch.nn.Dropout(1.0).eval()\ndef factor(): return layer(torch.ones(()))", "m.layer.train()"),
    "function": ("def factor(): return 1", "m.factor = lambda: 2"),
    "default": ("def factor(k=1): return k", "m.factor.__defaults__ = (2,)"),
    "closure": (
        "def make(k):\n def get(): return k\n return get\nfactor = make(1)",
        "m.factor.__closure__[0].cell_contents = 2",
    ),
    "property": ("K = 1\nclass C:\n k = property(lambda self: K)\ndef factor(): return C().k", "m.K = 2"),
    "constructor": ("K = 1\nclass C:\n def __init__(self): self.k = K\ndef factor(): return C().k", "m.K = 2"),
    "custom operator": (
        "K = 1\n@torch.library.custom_op('held::scaled', mutates_args=())\n"
        "def op(x: torch.Tensor) -> torch.Tensor: return x * K\n"
        "def factor(): return torch.ops.held.scaled(torch.ones(()))",
        "m.K = 2",
    ),
    "beside a counter": ("C = {'k': 1, 'calls': 0}\ndef factor():\n C['calls'] += 1\n return C['k']", "m.C['k'] = 2"),
    "copied to a context": (
        "config = types.SimpleNamespace(k=1)\n"
        "def factor():\n ctx = types.SimpleNamespace()\n ctx.k = config.k\n return ctx.k",
        "m.config.k = 2",
    ),
    "thread-local": ("L = threading.local()\ndef factor(): return getattr(L, 'k', 1)", "m.L.k = 2"),
    "behind a decorator": ("K = 1\n@functools.cache\ndef factor(): return K", "m.K = 2"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_kernels_module_reaches_the_worker(name, module):
    text, change = CHANGES[name]
    m = module(text)
    exec(change, {"m": m})
    report = accel.validate(m.mish, "mish", **TINY)
    assert report.findings and f"it ran with the caller's {m.__name__}." in str(report.findings[0]), report


UNHARMED = {
    "view": "WHOLE = torch.zeros(9); PART = WHOLE[:1]\n"
    "def factor():\n PART[0] = k = WHOLE[0] + 1\n return WHOLE[0] / k",
    "address": "W = torch.ones(1); AT = W.data_ptr(); T = {id(W): 1}\n"
    "def factor(): return T[id(W)] * (AT == W.data_ptr())",
    "sentinel": "U = object(); T = {'s': U, 'n': 0}\ndef factor():\n T['n'] += 1\n return T['s'] is U",
    "lazy layer": "L = torch.nn.LazyLinear(3)\ndef factor(): return L is not None",
    "nested tensor": "N = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])\ndef factor(): return N.is_nested",
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", UNHARMED)
def test_taking_state_over_does_not_break_a_right_kernel(name, module):
    m = module(UNHARMED[name])
    m.mish(torch.ones(1))
    assert (report := accel.validate(m.mish, "mish", **TINY)).ok, report


@pytest.mark.skipif(sys.platform != "linux", reason="the heap is looked up in /proc")
def test_an_address_in_the_heap_is_known_wherever_the_heap_lies(monkeypatch):
    monkeypatch.setattr(module_state, "_ADDRESSES", range(0))
    with open("/proc/self/maps") as maps:
        start = next(int(line.split("-")[0], 16) for line in maps if "[heap]" in line)
    inside = [at for at in range(start + 120, start + 400, 128) if at % 1000]
    assert module_state.summary(inside[0]) == module_state.summary(inside[1])
    assert module_state.summary(1 << 28) != module_state.summary(1 << 29)


def test_the_folder_that_torchs_compiler_names_costs_no_new_fork_server(module, monkeypatch, tmp_path):
    server = warm_up()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    m = module(f"import os\ndef factor(): return os.environ['TORCHINDUCTOR_CACHE_DIR'] == {str(tmp_path)!r}")
    assert accel.validate(m.mish, "mish", **TINY).ok and warm_up() is server


def test_what_cannot_be_taken_over_is_named(module):
    m = module("import contextvars\nK = contextvars.ContextVar('k')\ndef factor(): return K.get(1)")
    m.K.set(2)
    assert f"what this process holds in {m.__name__}.K" in str(accel.validate(m.mish, "mish", **TINY))


def test_a_change_that_mends_the_kernel_is_judged_too_and_in_jobs(module):
    settings = module("K = 2")
    m = module(f"def factor():\n import {settings.__name__} as settings\n return settings.K")
    settings.K = 1
    assert accel.validate(m.mish, "mish", **TINY | {"dtypes": ["float32", "float64"], "jobs": 2}).ok


def test_a_replaced_torch_function_reaches_the_worker(module, monkeypatch):
    m = module("def factor(): return 1")
    monkeypatch.setattr(F, "mish", F.silu)
    assert all(accel.validate(kernel, "mish", **TINY).findings for kernel in (m.mish, torch.nn.Mish()))


def test_state_that_the_kernel_keeps_itself_starts_afresh_and_is_named(module):
    m = module("""
        HANDLE, IS_READY = None, False
        def factor():
            global HANDLE, IS_READY
            if not IS_READY:
                HANDLE, IS_READY = threading.Lock(), True
            with HANDLE:
                return 1
    """)
    assert "fresh import" not in str(accel.validate(m.mish, "mish", **TINY))
    m.mish(torch.ones(1))
    report = accel.validate(m.mish, "mish", **TINY)
    assert report.ok and f"{m.__name__}.HANDLE" in str(report) and "starts from a fresh import" in str(report)


def test_an_edited_file_is_refused_until_it_is_reloaded(module, tmp_path):
    m = module("def factor(): return 2")
    path = tmp_path / f"{m.__name__}.py"
    path.write_text(path.read_text().replace("return 2", "return 1.0"))
    with pytest.raises(refimpl.InvalidInput, match=f"{m.__name__}.factor has changed since it was imported"):
        accel.validate(m.mish, "mish", **TINY)
    importlib.reload(m)
    path.write_text("# A comment changes nothing.\n" + path.read_text())
    assert accel.validate(m.mish, "mish", **TINY).ok


@pytest.mark.filterwarnings("ignore:(?s).*Overriding")
def test_an_operator_that_the_caller_has_replaced_is_refused():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mish", torch.relu, "CPU")
        with pytest.raises(refimpl.InvalidInput, match="has replaced torch's mish"):
            accel.validate(F.mish, "mish", **TINY)


def test_a_mode_that_the_worker_is_not_in_is_named():
    with accel.patch():
        assert "torch modes that are active here" in str(accel.validate(F.mish, "mish", **TINY))


SCRIPT = """
import functools, torch, accel
from torch.nn.attention import SDPBackend, sdpa_kernel
from accel.runtime.torch_settings import read_settings

{changes}
HELD = read_settings()

@torch.library.custom_op("script::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    return x * one()

copy.register_autograd(lambda ctx, g: g)

@functools.cache
def one():
    return 1

@sdpa_kernel(SDPBackend.MATH)
def decorated(x):
    return torch.nn.functional.mish(torch.ops.script.copy(x))

def mish(x):
    with sdpa_kernel([SDPBackend.MATH]):
        pass
    differences = {{name: value for name, value in read_settings().items() if value != HELD[name]}}
    assert not differences, differences
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    return decorated(x)

report = accel.validate(mish, "mish", **{tiny})
assert report.ok, report
"""
MANY_CHANGES = """
torch.backends.cuda.matmul.allow_tf32 = True
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.enable_flash_sdp(False)
torch.use_deterministic_algorithms(True, warn_only=True)
torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)
torch.set_flush_denormal(True)
import torch._inductor.config
torch._inductor.config.emulate_precision_casts = True
"""


@pytest.mark.parametrize(
    "changes", [MANY_CHANGES, 'torch.backends.cuda.matmul.fp32_precision = "tf32"'], ids=["old", "new"]
)
def test_a_script_that_names_sdpbackend_is_judged_under_its_own_settings(changes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(changes=changes, tiny=TINY))
    done = python("script.py")
    assert done.returncode == 0, done.stderr


def test_every_setting_can_be_read():
    assert read_settings().keys() == _SETTINGS.keys()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="TF32 needs a GPU")
def test_tf32_is_found_when_the_caller_has_it_on(monkeypatch):
    limits = {"dtypes": ["float32"], "suites": ["core"], "quick": True, "seed": 0, "device": "cuda", "grad": False}
    limits |= {"axes": {"M": [64], "N": [64], "K": [64]}, "layouts": []}
    assert accel.validate(torch.addmm, "addmm", **limits).ok
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert "tf32" in str(accel.validate(torch.addmm, "addmm", **limits).findings[0])
