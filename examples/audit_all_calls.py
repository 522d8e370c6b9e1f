"""Audit every aten call in a training step of a small conv net and of a language model, and confirm each finding.

python examples/audit_all_calls.py [DEVICE] [conv|language] [DTYPE...]

The confirmation uses none of the audit's bounds. It runs the saved call on the device, and sets its error against
float64 on the CPU beside that of the same call in float32 on the CPU, rounded once. The language model needs
`pip install ".[examples]"`.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.core.placement import from_numpy
from accel.core.private_torch import named_arguments
from accel.models.aten_truths import unfused
from accel.reference.forms import Form, Slot
from accel.reference.trees import leaves, map_leaves
from accel.runtime.targets import find_named, peek
from refimpl.core.case_file import load_case, peek_arrays

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "My loss diverges on the new device, and I would like to know which of its kernels is to blame."


def conv_step(device, dtype):
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3, stride=2), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, groups=32)]
    layers += [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.LayerNorm(128), nn.Dropout(0.1), nn.Linear(128, 10)]
    model = nn.Sequential(*layers).to(device, dtype)
    images, labels = torch.randn(16, 3, 32, 32).to(device, dtype), torch.randint(10, (16,)).to(device)
    return model, lambda: F.cross_entropy(model(images), labels)


def language_step(device, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device).train()
    ids = AutoTokenizer.from_pretrained(NAME)([" ".join([TEXT] * 6)] * 2, return_tensors="pt").input_ids.to(device)
    return model, lambda: model(ids, labels=ids).loss


def saved_call(path):
    """A function from a device and a dtype, or None for the case's own, to the call's float results."""
    about = peek(path)[1]
    function, arrays = find_named(about["target"]), peek_arrays(path)

    def cast(x, device, dtype):
        return x.to(device, dtype if dtype and x.is_floating_point() else x.dtype, copy=True)

    def run_aten(device, dtype):
        form = Form.from_text(about["form"])
        args, kwargs = map_leaves((form.args, form.kwargs), Slot, lambda x: cast(from_numpy(arrays[x]), device, dtype))
        returned = unfused(function, named_arguments(function, args, kwargs)) if dtype else function(*args, **kwargs)
        return [*leaves(returned, torch.Tensor), *(leaves(args, torch.Tensor) if form.updated else ())]

    def run_built_in(device, dtype):
        case = load_case(path)[0]
        args, kwargs = map_leaves(accel.tensors(case), torch.Tensor, lambda x: cast(x, device, dtype))
        kwargs = {name: x for name, x in kwargs.items() if name in case.operator.torch_options}
        named = dict(zip(case.operator.required, args)) | kwargs
        wanted = [named[name].requires_grad_() for name in case.requires_grad]
        out = function(*args, **kwargs)
        if not wanted:
            return [*leaves(out, torch.Tensor)] or [*leaves(args, torch.Tensor)]
        return torch.autograd.grad(out, wanted, cast(from_numpy(arrays["grad_output"]), device, dtype))

    return run_aten if "form" in about else run_built_in


def confirmation(failure, device):
    """Of its worst result: the error's root mean square, and the elements that float32's own error cannot explain."""
    run, found = saved_call(failure.path), []
    for seen, plain, truth in zip(run(device, None), run("cpu", torch.float32), run("cpu", torch.float64)):
        if seen.is_floating_point() and seen.shape == truth.shape and seen.numel():
            seen, plain, truth = seen.detach().cpu(), plain.detach(), truth.detach()
            error, once, fine = ((x.double() - truth).abs() for x in (seen, plain.to(seen.dtype), plain))
            beyond = error > once + 64 * (fine + fine.median() + 2.0**-24 * truth.abs())
            found.append(
                (
                    float(error.norm() / once.norm().clamp(min=1e-300)),
                    float(beyond.sum() / (beyond | (truth != 0)).sum().clamp(min=1)),
                )
            )
    ratio, share = (max(each) for each in zip(*found))
    word = "confirmed" if share > 0.001 else "NOT CONFIRMED"
    return f"{word}: {failure.op}: {ratio:.3g} × the error of float32 rounded once, and {share:.1%} of it is worse"


def audit_step(make, device, dtype):
    torch.manual_seed(0)
    model, loss = make(device, dtype)
    optimizer, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
    with accel.audit(ops="all") as report:
        loss().backward()
        optimizer.step()
    print(f"\n{make.__name__}, {dtype}, {device}: {time.perf_counter() - start:.0f} s\n{report}", flush=True)
    for failure in report.failures:
        try:
            print(confirmation(failure, device), flush=True)
        except Exception as error:
            print(f"NOT CONFIRMED: {failure.op}: {error!r}", flush=True)


def main(device="cpu", which="conv", *dtypes):
    for dtype in dtypes or ("float32", "bfloat16"):
        audit_step({"conv": conv_step, "language": language_step}[which], device, getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
