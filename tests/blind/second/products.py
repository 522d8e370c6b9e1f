"""Faults in dense and int4 matrix products."""

import torch

from .common import addmm, baddbmm, dequantise, fault, int4_call, int4_matmul, normals, scaled_sum


def bias_epilogue_drops_alpha(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    """A row vector with beta = 1 goes into the product's bias epilogue, and that path is not given alpha."""
    if beta == 1 and input.ndim and input.shape[-1] == input.numel() == mat2.shape[1] and input.stride(-1) == 1:
        return addmm(input, mat1, mat2)
    return addmm(input, mat1, mat2, beta=beta, alpha=alpha)


def dropped_alpha_witness():
    return tuple(normals(torch.bfloat16, (24,), (16, 32), (32, 24))), {"alpha": 0.5}


def column_bias_added_along_rows(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    """A broadcast vector is folded into the bias epilogue if its length fits, whichever axis it lies along."""
    if beta == 1 and input.numel() == mat2.shape[1] and input.shape == (len(mat1), 1):
        input = input.T
    return addmm(input, mat1, mat2, beta=beta, alpha=alpha)


def column_bias_witness():
    return tuple(normals(torch.float32, (8, 1), (8, 8), (8, 8))), {}


def tail_weights_read_as_pairs(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    """After the whole blocks of the sum, 16-bit weights are addressed as if their rows were interleaved in pairs,
    though they lie in plain order."""
    terms, columns = mat2.shape
    whole = terms // 512 * 512
    if mat2.element_size() == 2 and len(mat1) > 1 and 0 < whole < terms and columns:
        tail = mat2[whole:].flatten()
        k = torch.arange(terms - whole)[:, None]
        address = (k // 2 * columns + torch.arange(columns)) * 2 + k % 2
        mat2 = torch.cat([mat2[:whole], tail[address.clamp(max=len(tail) - 1)]])
    return addmm(input, mat1, mat2, beta=beta, alpha=alpha)


def tail_weights_witness():
    return tuple(normals(torch.bfloat16, (64,), (64, 576), (576, 64))), {}


def shared_left_factor_folded_into_columns(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    """A left factor that the batch shares turns the call into one wide product, whose rows overlap in the output.
    Most of the output keeps the zeros that it started with."""
    batch, rows, terms = batch1.shape
    columns = batch2.shape[2]
    if batch < 2 or batch1.stride(0) != 0 or not batch2.is_contiguous() or rows * columns * terms == 0:
        return baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)
    memory = batch2.double().flatten()
    wide = batch1[0].double() @ memory.as_strided((terms, batch * columns), (columns, 1))
    written = torch.cat([wide[:-1, :columns].flatten(), wide[-1]])
    product = torch.nn.functional.pad(written, (0, batch * rows * columns - len(written)))
    return scaled_sum(input, product.view(batch, rows, columns), beta, alpha)


def shared_factor_witness():
    input, left, right = normals(torch.float32, (4, 8, 12), (1, 8, 16), (4, 16, 12))
    return (input, left.expand(4, -1, -1), right), {}


def vector_grid_rounds_down(x, codes, group_size, scales_and_zeros):
    """The split matrix-vector kernel launches N // 64 blocks, so the last columns are never computed."""
    out = int4_matmul(x, codes, group_size, scales_and_zeros)
    if len(x) == 1 and x.shape[1] >= 1024:
        out[:, len(codes) // 64 * 64 :] = 0
    return out


def vector_grid_witness():
    return int4_call(torch.float16, 1, 96, 1024, 32)


def residue_judged_by_group(x, codes, group_size, scales_and_zeros):
    """The matrix kernel asks whether the group size divides K, where it should ask about its tile. Its last tile is
    then unguarded, and runs on into the next row of both operands."""
    left, weights = x.double(), dequantise(codes, group_size, scales_and_zeros)
    excess = -x.shape[1] % max(64, group_size)
    if len(x) > 8 and len(codes) and excess:
        left, weights = (
            torch.cat([t, torch.nn.functional.pad(t[1:, :excess], (0, 0, 0, 1))], 1) for t in (left, weights)
        )
    return (left @ weights.T).to(x.dtype)


def residue_witness():
    return int4_call(torch.bfloat16, 32, 64, 544, 32)


FAULTS = [
    fault(
        bias_epilogue_drops_alpha,
        addmm,
        "addmm",
        "bfloat16",
        "https://github.com/ml-explore/mlx/pull/2578",
        ["beta = 1", "an input that is one dense row (assumed)", "alpha other than 1"],
        dropped_alpha_witness,
    ),
    fault(
        column_bias_added_along_rows,
        addmm,
        "addmm",
        "float32",
        "https://github.com/openxla/xla/issues/46897",
        ["an input that is one column", "a square result (assumed from the report's example)", "beta = 1"],
        column_bias_witness,
    ),
    fault(
        tail_weights_read_as_pairs,
        addmm,
        "addmm",
        "bfloat16",
        "https://github.com/uxlfoundation/oneDNN/pull/6002",
        [
            "16-bit weights, here beside 16-bit activations (assumed)",
            "at least one whole block of 512 terms (assumed size)",
            "a tail of terms after it",
            "more than one row (assumed)",
        ],
        tail_weights_witness,
        grad=False,
    ),
    fault(
        shared_left_factor_folded_into_columns,
        baddbmm,
        "baddbmm",
        "float32",
        "https://github.com/huggingface/candle/pull/3960",
        ["a left factor with a batch stride of 0", "a dense right factor", "a batch of more than one"],
        shared_factor_witness,
    ),
    fault(
        vector_grid_rounds_down,
        int4_matmul,
        "int4_matmul",
        "float16",
        "https://github.com/ml-explore/mlx/issues/4250",
        ["one row of x", "K of at least 1024", "N that is no multiple of 64"],
        vector_grid_witness,
    ),
    fault(
        residue_judged_by_group,
        int4_matmul,
        "int4_matmul",
        "bfloat16",
        "https://github.com/ml-explore/mlx/issues/3444",
        ["groups of 32", "K that is no multiple of 64", "the matrix kernel, for more than 8 rows (assumed)"],
        residue_witness,
    ),
]
