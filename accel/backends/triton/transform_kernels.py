"""The kernels of the QKV transform. A program covers ROWS tokens and COLUMNS of the H·E features, in q, k and v alike.

What is read may have any strides, and ALONG names the axis on which it has aligned runs of VECTOR elements: "features",
"tokens" or "neither". What is written is contiguous. E, and for "tokens" T too, is then a multiple of VECTOR. Such
sizes and strides arrive divided by VECTOR, so that the compiler sees them multiplied by it.
"""

# mypy: disable-error-code="untyped-decorator, assignment, misc"
import triton
import triton.language as tl

from accel.backends.triton.addressing import aligned, revealed
from accel.backends.triton.overlapping import let_next_start


@triton.jit
def _sizes(sizes: tl.tuple, ALONG: tl.constexpr, VECTOR: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    tokens = revealed(sizes[1], WIDE) * (VECTOR if ALONG == "tokens" else 1)
    return revealed(sizes[0], WIDE), tokens, revealed(sizes[2], WIDE), revealed(sizes[3], WIDE) * VECTOR


@triton.jit
def _split(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    return (index // size).to(tl.int64), (index % size).to(tl.int64)


@triton.jit
def _block(features: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's number along the tokens, and its columns."""
    across = tl.cdiv(features, COLUMNS)
    return tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _is_real(LENGTHS: tl.tensor, step: tl.tensor, b: tl.tensor, t: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return inside if LENGTHS is None else t < tl.load(LENGTHS + b * step, inside, 0)


@triton.jit
def _read(
    SOURCE: tl.tensor, strides: tl.tuple, outer: tl.tensor, t: tl.tensor, feature: tl.tensor, mask: tl.tensor,
    ALONG: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`strides` are those of a token and a feature, and `outer` is the offset along the other axes."""
    if ALONG == "features":
        addresses = aligned(SOURCE) + ((outer + t * revealed(strides[0])) * VECTOR + feature)
    elif ALONG == "tokens":
        addresses = aligned(SOURCE) + ((outer + feature * revealed(strides[1])) * VECTOR + t)
    else:
        addresses = SOURCE + (outer + t * revealed(strides[0]) + feature * revealed(strides[1]))
    return tl.load(addresses, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["QKV", "BIAS", "LENGTHS", "bias_step", "length_step"])
def split_heads(
    QKV: tl.tensor, BIAS: tl.tensor, LENGTHS: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor,
    scale: tl.tensor, sizes: tl.tuple, strides: tl.tuple, bias_step: tl.int64, length_step: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALONG: tl.constexpr, VECTOR: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`strides` are those of a token, a feature and a sequence."""
    B, T, H, E = _sizes(sizes, ALONG, VECTOR, WIDE)
    block, columns = _block(H * E, COLUMNS)
    rows = block * ROWS + tl.arange(0, ROWS)[:, None]
    b, t = _split(rows, T)
    h, e = _split(columns, E)
    real = _is_real(LENGTHS, length_step, b, t, rows < B * T) & (columns < H * E)
    parts = ()
    for part in tl.static_range(3):
        feature = (part * H * E + columns).to(tl.int64)
        x = _read(QKV, strides, b * revealed(strides[2]), t, feature, real, ALONG, VECTOR)
        biases = BIAS + feature * bias_step if ALONG == "neither" else aligned(BIAS) + feature
        parts += (x + tl.load(biases, real, 0.0).to(tl.float32),)
    offsets, inside = (b * H * T + t) * E + (h * T * E + e), (rows < B * T) & (columns < H * E)
    tl.store(Q + offsets, parts[0] * scale, inside)
    tl.store(K + offsets, parts[1], inside)
    tl.store(V + offsets, parts[2], inside)


@triton.jit(do_not_specialize=["DQ", "DK", "DV", "LENGTHS", "length_step"])
def join_heads(
    DQ: tl.tensor, DK: tl.tensor, DV: tl.tensor, LENGTHS: tl.tensor, DQKV: tl.tensor, PARTIAL: tl.tensor,
    scale: tl.tensor, sizes: tl.tuple, strides: tl.tuple, length_step: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALONG: tl.constexpr, VECTOR: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Covers only one of the three gradients, and stores the sum over its tokens in a row of PARTIAL.

    Each gradient's `strides` are those of a token, a feature, a sequence and a head.
    """
    let_next_start()
    B, T, H, E = _sizes(sizes, ALONG, VECTOR, WIDE)
    block, columns = _block(H * E, COLUMNS)
    block, part = block // 3, block % 3
    rows = block * ROWS + tl.arange(0, ROWS)[:, None]
    b, t = _split(rows, T)
    h, e = _split(columns, E)
    real = _is_real(LENGTHS, length_step, b, t, rows < B * T) & (columns < H * E)
    own = ()
    for axis in tl.static_range(4):
        own += (_one_of(part, strides[0][axis], strides[1][axis], strides[2][axis]),)
    x = _read(_one_of(part, DQ, DK, DV), own, b * revealed(own[2]) + h * revealed(own[3]), t, e, real, ALONG, VECTOR)
    x *= tl.where(part == 0, scale, 1.0)
    tl.store(DQKV + ((rows.to(tl.int64) * 3 + part) * (H * E) + columns), x, (rows < B * T) & (columns < H * E))
    offsets = (block.to(tl.int64) * 3 + part) * (H * E) + columns
    tl.store(PARTIAL + offsets, tl.sum(x, 0, keep_dims=True), columns < H * E)


@triton.jit
def _one_of(part: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor) -> tl.tensor:
    return tl.where(part == 0, q, tl.where(part == 1, k, v))
