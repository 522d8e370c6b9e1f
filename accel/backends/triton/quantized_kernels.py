"""The kernels of the int4 product, which computes W xᵀ so that the few rows of x are a matrix unit's short side.

Packed codes are (blocks, steps, BLOCK_N, RUN) 16-bit words. A step covers four runs of RUN codes along K, each within
one group. Word i holds code i of every run, the first run's in its lowest bits. So a tile of words has the shape of a
tile of 16-bit weights, and four such tiles come out of it with no data passing between threads.
"""

# mypy: disable-error-code="untyped-decorator, assignment, misc"
import triton
import triton.language as tl

from accel.backends.triton.addressing import aligned

RUN = tl.constexpr(32)  # the smallest group, and what four threads read at 16 bytes each


@triton.jit(do_not_specialize=["CODES", "N", "runs", "row_step", "column_step"])
def pack(
    CODES: tl.tensor, WORDS: tl.tensor, N: tl.int64, runs: tl.int64, row_step: tl.int64, column_step: tl.int64,
    BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """With a VECTOR above 1, rows are made of aligned runs of that many codes, and `row_step` counts those."""
    steps, lines = tl.cdiv(runs, 4), tl.arange(0, BLOCK_N)[:, None]
    rows, step = tl.program_id(0) // steps * BLOCK_N + lines, tl.program_id(0) % steps
    places = tl.arange(0, RUN)[None, :]
    words = tl.zeros((BLOCK_N, RUN), tl.int32)
    for run in tl.static_range(4):
        columns = (4 * step + run) * RUN + places
        if VECTOR > 1:
            addresses = aligned(CODES) + (rows * row_step * VECTOR + columns)
        else:
            addresses = CODES + (rows * row_step + columns * column_step)
        codes = tl.load(addresses, rows < tl.where(4 * step + run < runs, N, 0), 0)
        words |= (codes.to(tl.int32) & 15) << 4 * run
    tl.store(WORDS + (tl.program_id(0).to(tl.int64) * BLOCK_N + lines) * RUN + places, words)


@triton.constexpr_function
def _assembly(is_bfloat16: bool, run: int) -> str:
    """Or-ing a code into 128 in bfloat16, or into 1024 in float16, adds it. Taking that and 8 away is exact."""
    kind, base, one, offset = ("bf16", 0x4300, 0x3F80, 0xC308) if is_bfloat16 else ("f16", 0x6400, 0x3C00, 0xE408)
    return (
        f"{{ .reg .b32 t, one, offset; mov.b32 one, {one * 0x10001}; mov.b32 offset, {offset * 0x10001};"
        f"shr.b32 t, $1, {4 * run}; lop3.b32 t, t, 0x000F000F, {base * 0x10001}, 0xEA;"
        f"fma.rn.{kind}x2 t, t, one, offset; fma.rn.{kind}x2 $0, t, $2, $3; }}"
    )


@triton.jit
def _weights(
    words: tl.tensor, pairs: tl.tensor, run: tl.constexpr, TYPE: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """One run's weights, each rounded once. `pairs` holds the bits of each row's scale and zero."""
    HALF: tl.constexpr = tl.int16 if TYPE.primitive_bitwidth == 16 else tl.int32
    scale = pairs.to(HALF).to(TYPE, bitcast=True)
    zero = (pairs >> TYPE.primitive_bitwidth).to(HALF).to(TYPE, bitcast=True)
    if PAIRED:  # two weights in four instructions
        ASSEMBLY: tl.constexpr = _assembly(tl.bfloat16 == TYPE, run)
        weights = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [words, scale, zero], zero.dtype, True, 2)
    else:
        codes = (words.to(tl.int32) >> 4 * run & 15) - 8
        weights = (codes.to(tl.float32) * scale.to(tl.float32) + zero.to(tl.float32)).to(TYPE)
    return weights


@triton.jit(do_not_specialize=["M", "N", "runs", "splits"])
def multiply(
    X: tl.tensor, WORDS: tl.tensor, PAIRS: tl.tensor, OUT: tl.tensor,
    M: tl.int64, N: tl.int64, runs: tl.int32, splits: tl.int32,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, RUNS_IN_GROUP: tl.constexpr, PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """X is contiguous, PAIRS is (blocks, groups, BLOCK_N, 2), and OUT is (splits, M, N), to be added up."""
    blocks, steps, lines = tl.cdiv(N, BLOCK_N).to(tl.int32), tl.cdiv(runs, 4), tl.arange(0, BLOCK_N)
    split, block = tl.program_id(0) % splits, (tl.program_id(0) // splits % blocks).to(tl.int64)
    m = (tl.program_id(0) // splits // blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    WORDS += block * steps * (BLOCK_N * RUN) + (lines[:, None] * RUN + tl.arange(0, RUN)[None, :])
    PAIRS = PAIRS.to(tl.pointer_type(tl.int32 if X.dtype.element_ty.primitive_bitwidth == 16 else tl.int64))
    PAIRS += block * (4 * steps // RUNS_IN_GROUP) * BLOCK_N + lines
    X += m * runs * RUN + tl.arange(0, RUN)[:, None]
    share = tl.cdiv(steps, splits)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        words = tl.load(WORDS + step * (BLOCK_N * RUN))
        for run in tl.static_range(4):
            at = 4 * step + run
            if run % RUNS_IN_GROUP == 0:
                pairs = tl.load(PAIRS + at // RUNS_IN_GROUP * BLOCK_N)[:, None]
            x = tl.load(X + at * RUN, m < tl.where(at < runs, M, 0), 0.0)
            acc = tl.dot(_weights(words, pairs, run, X.dtype.element_ty, PAIRED), x, acc, input_precision="ieee")
    n = block * BLOCK_N + lines[:, None]
    tl.store(OUT + (split * M + m) * N + n, acc, (m < M) & (n < N))


# A few rows of x. Each warp multiplies its own steps, so the loop has no barrier and no shared memory, and loads go
# straight to registers. Those can be marked evict-first, which the asynchronous copies of Triton's pipeline are not.
#
# A *fragment* is (LINES · WARPS · 4, 8), and holds for each warp LINES lines of a run. A row of it is one thread's
# 16-byte load, and the threads lie as in an operand of `mma.sync`: four to a line, and eight lines to a warp.


@triton.jit
def _fragment_places(LINES: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The warp and the line of each row of a fragment, and the position in the run of each element."""
    rows = tl.arange(0, LINES * WARPS * 4)
    positions = (rows % 4 * 8)[:, None] + tl.arange(0, 8)[None, :]
    return rows // 32 % WARPS, rows // (32 * WARPS) * 8 + rows // 4 % 8, positions


@triton.jit
def _as_operand(fragment: tl.tensor, LINES: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """(WARPS, LINES, RUN). Both factors' runs are reordered alike, so that no data passes between threads."""
    return fragment.reshape(LINES // 8, WARPS, 8, 4, 4, 2).permute(1, 0, 2, 4, 3, 5).reshape(WARPS, LINES, RUN)


@triton.jit
def _load_steps(
    pointers: tl.tuple, step: tl.tensor, ends: tl.tuple, BLOCK_N: tl.constexpr, RUNS_IN_GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tuple]:
    """The words, each group's pairs and each run's x, of one step for each warp.

    `ends` holds the step at which each row of the words becomes 0, and the run at which each row of x does.
    """
    X, WORDS, PAIRS = pointers
    words = tl.load(WORDS + step * (BLOCK_N * RUN), (step < ends[0])[:, None], 0, eviction_policy="evict_first")
    pairs, xs = (), ()
    for run in tl.static_range(0, 4, RUNS_IN_GROUP):
        group = (4 * step + run) // RUNS_IN_GROUP
        pairs += (tl.load(PAIRS + group * BLOCK_N, step < ends[0], 0, eviction_policy="evict_first"),)
    for run in tl.static_range(4):
        xs += (tl.load(X + (4 * step + run) * RUN, (4 * step + run < ends[1])[:, None], 0.0),)
    return words, pairs, xs


@triton.jit
def _sum_over_warps(acc: tl.tensor) -> tl.tensor:
    """(M, N) from (WARPS, N, M). `tl.sum` would leave a copy in every warp, at a cost of microseconds."""
    WARPS: tl.constexpr = acc.shape[0]
    parts = acc.permute(2, 1, 0).ravel()
    for level in tl.static_range(5):
        if WARPS >> level > 1:
            even, odd = parts.reshape(parts.numel // 2, 2).split()
            parts = even + odd
    return parts.reshape(acc.shape[2], acc.shape[1])


@triton.jit(do_not_specialize=["M", "N", "runs", "splits"])
def multiply_few_rows(
    X: tl.tensor, WORDS: tl.tensor, PAIRS: tl.tensor, OUT: tl.tensor,
    M: tl.int32, N: tl.int64, runs: tl.int32, splits: tl.int32,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LINES: tl.constexpr, WARPS: tl.constexpr,
    RUNS_IN_GROUP: tl.constexpr, PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """As `multiply`, for a 16-bit x of at most BLOCK_M rows. A program covers LINES rows of W.

    WARPS is even, since a group can span two steps.
    """
    split, first = tl.program_id(0) % splits, (tl.program_id(0) // splits).to(tl.int64) * LINES
    steps, block = tl.cdiv(runs, 4), first // BLOCK_N
    share = tl.cdiv(steps, splits * WARPS) * WARPS
    start, end = split * share, tl.minimum(split * share + share, steps)

    warps, lines, positions = _fragment_places(LINES, WARPS)
    WORDS += (block * steps * BLOCK_N + first % BLOCK_N) * RUN + ((warps * BLOCK_N + lines)[:, None] * RUN + positions)
    PAIRS = PAIRS.to(tl.pointer_type(tl.int32)) + (block * (4 * steps // RUNS_IN_GROUP) * BLOCK_N + first % BLOCK_N)
    PAIRS += 4 * warps // RUNS_IN_GROUP * BLOCK_N + lines
    x_warps, m, x_positions = _fragment_places(BLOCK_M, WARPS)
    X += ((m.to(tl.int64) * runs + 4 * x_warps) * RUN)[:, None] + x_positions
    ends = end - warps, tl.where(m < M, tl.minimum(4 * end, runs) - 4 * x_warps, 0)

    acc = tl.zeros((WARPS, LINES, BLOCK_M), tl.float32)
    words, pairs, xs = _load_steps((X, WORDS, PAIRS), start, ends, BLOCK_N, RUNS_IN_GROUP)
    for step in range(start, end, WARPS):
        following = _load_steps((X, WORDS, PAIRS), step + WARPS, ends, BLOCK_N, RUNS_IN_GROUP)
        if 4 * step < runs:  # always, but without a branch here ptxas moves the loads above to the end of the loop
            for run in tl.static_range(4):
                weights = _weights(words, pairs[run // RUNS_IN_GROUP][:, None], run, X.dtype.element_ty, PAIRED)
                x = _as_operand(xs[run], BLOCK_M, WARPS).permute(0, 2, 1)
                acc = tl.dot(_as_operand(weights, LINES, WARPS), x, acc)
        words, pairs, xs = following
    rows, n = tl.arange(0, BLOCK_M)[:, None], first + tl.arange(0, LINES)[None, :]
    tl.store(OUT + (split * M + rows) * N + n, _sum_over_warps(acc), (rows < M) & (n < N))
