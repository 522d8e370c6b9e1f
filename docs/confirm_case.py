"""Confirm a saved finding about one of torch's own kernels, without refimpl's truth having the last word.

    python docs/confirm_case.py docs/cases/cpu-negative-scale.safetensors

The finding's standalone script is run twice, each time in a new process with nothing of this project's loaded: once as
it is, when it must fail, and once with the kernel replaced by a plain float64 computation in torch, when it must pass.
"""

import re
import subprocess
import sys
from pathlib import Path

from accel.reports.script import standalone_script
from accel.validation.replay import replay
from accel.validation.settings import Settings

IN_FLOAT64 = {
    "scaled_dot_product_attention": """
def kernel(*operands, attn_mask, **options):
    mask = attn_mask if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in operands), mask, **options)
    return out.to(operands[0].dtype)
""",
    "fused_adam": """
def kernel(*lists, grad_scale, found_inf, **options):
    from torch.optim.adam import adam
    *state, steps = lists
    wide = [[x.double() for x in members] for members in state]
    adam(*wide, [step - 1 for step in steps], foreach=False, **options)
    for members, results in zip(state, wide):
        [x.copy_(y) for x, y in zip(members, results)]
""",
    "transform_bias_rescale_qkv": """
def kernel(qkv, bias, heads):
    q, k, v = (qkv.double() + bias).unflatten(-1, (3, heads, len(bias) // 3 // heads)).permute(2, 0, 3, 1, 4)
    return [x.to(qkv.dtype) for x in (q / q.shape[-1] ** 0.5, k, v)]
""",
}


def run(script):
    done = subprocess.run([sys.executable, "-"], input=script, capture_output=True, text=True)
    errors = re.findall(r"^[\w.]*Error.*", done.stderr, re.MULTILINE)
    return done.returncode, errors[-1][:120] if errors else f"exit status {done.returncode}"


def confirm(path):
    kernel, device, outcome = replay(path, None, None, [], Settings(seed=0), lambda text: None)
    if outcome.status != "fail":
        return False, "it does not fail here"
    script = standalone_script(kernel, device, outcome, path)
    failed, how = run(script)
    status, error = run(re.sub(r"^kernel = .*$", lambda _: IN_FLOAT64[outcome.case.op], script, flags=re.MULTILINE))
    agrees = error.startswith("RuntimeError") if outcome.symptom == "accepted" else status == 0
    return bool(failed and agrees), f"torch's kernel: {how}. In float64: {error}"


if __name__ == "__main__":
    results = [(path, *confirm(Path(path))) for path in sys.argv[1:]]
    for path, is_confirmed, words in results:
        print("confirmed" if is_confirmed else "NOT CONFIRMED", path, words, sep=" · ")
    sys.exit(not all(is_confirmed for _, is_confirmed, _ in results))
