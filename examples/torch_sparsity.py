"""torch's CUDA kernels for 2:4 sparsity, held to the oracle and its mask helpers.

The index metadata is not read, since its order is the tensor cores'.

python examples/torch_sparsity.py [DEVICE]
"""

import itertools
import sys

import numpy as np
import torch

import accel
import refimpl

ALGORITHMS = ["largest_values_greedy", "largest_abs_values_greedy", "causal1122", ""]
# The kernels read and write whole blocks of 32 x 64, with aligned loads, and do not check that there are any.
LIMITS = {
    "dtypes": ["float16", "bfloat16"],
    "axes": {"R": range(32, 1025, 32), "C": range(64, 1025, 64)},
    "layouts": ["contiguous"],
}


def sparsify(x, algorithm=""):
    packed_mask = torch._sparse_semi_structured_tile(x, algorithm)[4]
    mask = torch.from_numpy(refimpl.unpack_mask_2_4(packed_mask)).to(x.device)
    return torch._sparse_semi_structured_apply_dense(x, packed_mask), mask


def compressed(dense, mask):
    """The kept two of every four in a row. One that is kept alone stays in its half, beside a zero."""
    kept = mask.reshape(-1, 4)
    place = np.where(kept.sum(1, keepdims=True) == 2, kept.cumsum(1) - 1, np.arange(4) // 2)
    pairs = np.zeros((len(kept), 2))
    pairs[kept.nonzero()[0], place[kept]] = dense.reshape(-1, 4)[kept]
    return pairs.reshape(len(mask), -1)


def comparisons(x, other, algorithm, use_cutlass):
    """What torch gives and what it should, by name. The order among ties is torch's own."""
    packed, _, packed_t, _, packed_mask = torch._sparse_semi_structured_tile(x, algorithm, use_cutlass)
    dense, mask = refimpl.sparsify_2_4(x, algorithm, prefer=refimpl.unpack_mask_2_4(packed_mask))
    yield "tile: mask", packed_mask, refimpl.pack_mask_2_4(mask)
    rows, columns = x.shape
    if not use_cutlass:  # cuSPARSELt's format is flat, with the indices after the values
        packed, packed_t = packed[: x.numel() // 2].view(rows, -1), packed_t[: x.numel() // 2].view(columns, -1)
    yield "tile: packed", packed, compressed(dense, mask)
    yield "tile: packed_t", packed_t[:, : rows // 2], compressed(dense.T, mask.T)

    ours = torch.from_numpy(refimpl.pack_mask_2_4(mask)).to(x.device)
    masked = refimpl.apply_mask_2_4(other, ours)
    yield "apply_dense", torch._sparse_semi_structured_apply_dense(other, ours), masked
    yield "apply_dense, column-major", torch._sparse_semi_structured_apply_dense(other.T.contiguous().T, ours), masked
    packed, packed_t = torch._sparse_semi_structured_apply(other, ours)
    yield "apply: packed", packed, compressed(masked, mask)
    yield "apply: packed_t", packed_t, compressed(masked.T, mask.T)


def difference(seen, truth):
    """How two arrays differ, if they do. NaN equals NaN, and the signs of zeros count."""
    seen, truth = seen.double().cpu().numpy(), truth.astype(np.float64)
    if seen.shape != truth.shape:
        return f"its shape is {seen.shape}, not {truth.shape}"
    wrong = ((seen != truth) | (np.signbit(seen) != np.signbit(truth))) & ~(np.isnan(seen) & np.isnan(truth))
    if not wrong.any():
        return None
    first = np.argwhere(wrong)[0]
    near = tuple(slice(i - i % 4, i - i % 4 + 4) for i in first)
    where = f"{wrong.sum()} of {wrong.size} differ, the first at {first.tolist()}"
    return f"{where}. Around it torch has\n{seen[near].squeeze()}\nand the oracle\n{truth[near].squeeze()}"


def compare_all(device):
    """Prints the first mismatch of each kind, and returns their number."""
    torch.manual_seed(0)
    shapes = [((32, 64), True), ((96, 192), True), ((128, 256), False)]
    count, mismatches = 0, {}
    for dtype, (shape, use_cutlass), algorithm, has_ties in itertools.product(
        (torch.float16, torch.bfloat16), shapes, ALGORITHMS, (False, True)
    ):
        x, other = torch.randn(2, *shape, dtype=dtype, device=device)
        other[::3, ::5], other[1::3, ::7] = torch.nan, -torch.inf
        for name, seen, truth in comparisons(x.round() if has_ties else x, other, algorithm, use_cutlass):
            count += 1
            if text := difference(seen, truth):
                case = f"{dtype}, {shape}, {algorithm=}, {use_cutlass=}, {has_ties=}"
                mismatches.setdefault(name, []).append(f"{case}: {text}")
    for name, texts in mismatches.items():
        print(f"FAIL  {name}, in {len(texts)} cases. The first is {texts[0]}")
    failed = sum(map(len, mismatches.values()))
    print(f"{count - failed} of {count} results of tile, apply and apply_dense are exactly the oracle's.")
    return failed


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    failed = compare_all(device)
    report = accel.validate(sparsify, "sparsify_2_4", device=device, strict=True, **LIMITS)
    print(report)
    sys.exit(bool(failed) or not report.ok)
