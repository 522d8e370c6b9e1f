"""torch's private names are used in a few modules, and everything still works without them."""

import re

from support import ROOT, python

WITHOUT_THEM = """
import pkgutil, re, torch, torch.nn.functional as F
resolve = pkgutil.resolve_name

def public_only(name):
    if re.search(r"[.:]_", name):
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = public_only
import accel
from accel.core import private_torch

assert private_torch.fused_adam is None and private_torch.dispatch_modes() == 1
torch.manual_seed(0)
x = torch.randn(5, 32, requires_grad=True)
for _ in range(3):
    torch.testing.assert_close(torch.autograd.grad(accel.gelu(x).sum(), x), torch.autograd.grad(F.gelu(x).sum(), x))

sequences = [torch.randn(3, 4), torch.randn(5, 4)]
for layout in (torch.strided, torch.jagged):
    for seen, each in zip(accel.softmax(torch.nested.nested_tensor(sequences, layout=layout), 1).unbind(), sequences):
        torch.testing.assert_close(seen, each.softmax(0))

models = [torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))) for _ in range(2)]
models[1].load_state_dict(models[0].state_dict())
for model, kind in zip(models, (accel.optim.AdamW, torch.optim.AdamW)):
    optimizer = kind(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        with accel.patch():
            F.mish(model(sequences[0])).sum().backward()
        optimizer.step()
torch.testing.assert_close(*(each.state_dict() for each in models))

codes, pairs = torch.randint(16, (16, 32), dtype=torch.uint8), torch.rand(1, 16, 2)
torch.testing.assert_close(accel.pack_int4(codes, 32, pairs)(x), accel.int4_matmul(x, codes, 32, pairs))
"""


def test_drop_ins_give_torchs_values_on_the_safe_paths():
    done = python("-c", WITHOUT_THEM)
    assert done.returncode == 0, done.stderr


def test_no_other_file_names_one():
    """Peers, planted faults and the target `native` may: torch's own kernels are what those measure."""
    exempt = ("core/private_", "benchmarks/families/", "scoring/library/", "native/adapters.py")
    files = [each for each in (ROOT / "accel").rglob("*.py") if not any(word in str(each) for word in exempt)]
    assert len(files) > 100
    assert [each.name for each in files if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", each.read_text())] == []
