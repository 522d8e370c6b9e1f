"""What the Hopper kernels share: the order of work, and the warp that feeds them.

A program stays on its multiprocessor and takes one block after another. Each of its warpgroups *owns* 64 positions of
the block (queries, or keys for dK and dV), and tiles of the other axis *stream* past, last first. One further warp has
the TMA load both into rings in shared memory. The TMA fills what lies past an edge with zeros, and clips stores.

A ring is (buffers, ready, free). Its n-th use takes slot n % stages, in the barriers' phase n // stages.
"""

# mypy: disable-error-code="untyped-decorator"
from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from accel.backends.triton import compat
from accel.backends.triton.flash import hopper_signals as signals

barrier, async_load, async_store, reinterpret = compat.gluon_names()
_ARRIVE_SYNCHRONIZES = gl.constexpr(compat.ARRIVE_SYNCHRONIZES)

ROWS = gl.constexpr(64)  # of one warpgroup's matrix product
_FEW_REGISTERS = gl.constexpr(24)  # for the loading warp: the least that the hardware gives
SIZES = [
    "row_stride",
    "heads",
    "group",
    "length",
    "other",
    "low",
    "high",
    "blocks",
    "paired",
    "by_blocks",
    "by_heads",
]  # never specialised on


@dataclass(frozen=True)
class Tiling:
    programs: int  # on each multiprocessor
    groups: int  # warpgroups that compute: 1 or 2
    step: int  # positions in a streamed tile
    stages: int  # slots for streamed tiles
    own_stages: int  # slots for owned ones
    turns: bool = False
    # Whether the dQ kernel holds its owned tiles there, which spares shared memory. Never with a step as long as
    # the head size: ptxas may then reuse those registers for the next product's operand while the loop needs them.
    in_registers: bool = False

    @property
    def launch_registers(self) -> int:
        """For each thread at first. The loading warp's group then hands most of its own to the others."""
        return 512 // self.programs // (self.groups + 1) // 8 * 8

    @property
    def registers(self) -> int:
        return (self.launch_registers * (self.groups + 1) - int(_FEW_REGISTERS.value)) // self.groups // 8 * 8


class Work(NamedTuple):
    """Owned position a sees streamed position b when low ≤ b − a ≤ high."""

    row_stride: T  # between heads, in the arrays that hold a number for each query
    heads: T  # of the owned operands
    group: T  # query heads to each key head
    length: T  # of the owned axis
    other: T  # of the streamed axis
    low: T
    high: T
    blocks: T  # in all
    paired: T  # 1 if blocks are dealt out two at a time, else 0
    by_blocks: T  # the `divisor` for the blocks in a head
    by_heads: T


@gluon.constexpr_function
def product_layout(columns: int) -> object:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _operand_layout(columns: int) -> object:
    """For the left operand, in registers, of a product with this many columns."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.jit
def zeros(COLUMNS: constexpr) -> T:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def buffers(source: T, COUNT: constexpr) -> T:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def _ring(source: T, STAGES: constexpr, EACH: constexpr, GROUPS: constexpr) -> T:
    """STAGES slots of EACH tiles. A slot is free once every warpgroup has released it."""
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), 1)
        mbarrier.init(free.index(stage), GROUPS)
    return buffers(source, STAGES * EACH), ready, free


@gluon.jit
def slot(ring: T, use: T) -> T:
    return (use.to(gl.uint32) % ring[1].shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring: T, use: T) -> T:
    return (use.to(gl.uint32) // ring[1].shape[0] & 1).to(gl.int32)


@gluon.jit
def tile(ring: T, use: T, index: constexpr = 0) -> T:
    """One of a slot's tiles, as a matrix."""
    tiles = ring[0]
    at = slot(ring, use) * (tiles.shape[0] // ring[1].shape[0]) + index
    return tiles.index(at).reshape([tiles.shape[3], tiles.shape[4]])


@gluon.jit
def await_tile(ring: T, use: T) -> None:
    mbarrier.wait(ring[1].index(slot(ring, use)), _phase(ring, use))


@gluon.jit
def release(ring: T, use: T, when: T = True) -> None:
    if not _ARRIVE_SYNCHRONIZES:
        barrier()  # one thread speaks for all four warps
    mbarrier.arrive(ring[2].index(slot(ring, use)), pred=when)


@gluon.jit
def _claim(ring: T, use: T, BYTES: constexpr) -> T:
    """Wait until a slot is free, and return the barrier that its loads are to signal."""
    mbarrier.wait(ring[2].index(slot(ring, use)), _phase(ring, use) ^ 1)
    ready = ring[1].index(slot(ring, use))
    mbarrier.expect(ready, BYTES)
    return ready


def divisor(number: int) -> int:
    """A multiplier and a shift that divide by it (Granlund and Montgomery 1994). A GPU has no integer division."""
    shift = 31 + (number - 1).bit_length()
    return -(-(1 << shift) // number) << 6 | shift


@gluon.jit
def _divide(x: T, by: T) -> T:
    return (x.to(gl.int64) * (by >> 6) >> (by & 63)).to(gl.int32)


@gluon.jit
def block_count(work: Work) -> T:
    """How many blocks fall to this program."""
    dealt = gl.num_programs(0) << work.paired
    left = work.blocks % dealt - (gl.program_id(0) << work.paired)
    return (work.blocks // dealt << work.paired) + gl.minimum(gl.maximum(left, 0), 1 << work.paired)


@gluon.jit
def locate(work: Work, n: T, TILING: constexpr) -> T:
    """This program's n-th block: its batch, head and first position, and the tiles that stream past it, at least one.

    A head's blocks are taken from both ends in turn, so that under a causal mask each pair costs the same.
    """
    SIZE: constexpr = TILING.groups * ROWS
    block = ((n >> work.paired) * gl.num_programs(0) + gl.program_id(0) << work.paired) + (n & work.paired)
    per_head, head = gl.cdiv(work.length, SIZE), _divide(block, work.by_blocks)
    b, turn = _divide(head, work.by_heads), block - head * per_head
    start = gl.where(turn % 2 == 0, per_head - 1 - turn // 2, turn // 2) * SIZE
    begin = gl.minimum(gl.maximum(start + work.low, 0), work.other - 1) // TILING.step
    end = gl.cdiv(gl.maximum(gl.minimum(start + SIZE + work.high, work.other), 0), TILING.step)
    return b, head - b * work.heads, start, begin, gl.maximum(end, begin + 1)


@gluon.jit
def hide(s: T, work: Work, own: T, streamed: T, FILL: constexpr) -> T:
    """FILL where a position from `own` on does not see one from `streamed` on. Most tiles have no such pair."""
    STEP: constexpr = s.shape[1]
    rows = own + gl.arange(0, ROWS, gl.SliceLayout(1, s.type.layout))[:, None]
    columns = gl.arange(0, STEP, gl.SliceLayout(0, s.type.layout))[None, :]
    # Only these two bits of a column depend on the thread. Without them it is a constant, and needs no register.
    fixed, moved = columns & ~6, streamed + (columns & 6)
    if streamed < own + ROWS - 1 + work.low:
        s = gl.where(fixed >= rows + work.low - moved, s, FILL)
    if streamed + STEP - 1 > gl.minimum(own + work.high, work.other - 1):
        s = gl.where(fixed <= gl.minimum(rows + work.high, work.other - 1) - moved, s, FILL)
    return s


@gluon.jit
def is_edge(work: Work, own: T, streamed: T, STEP: constexpr) -> T:
    return (streamed < own + ROWS - 1 + work.low) | (streamed + STEP - 1 > gl.minimum(own + work.high, work.other - 1))


@gluon.jit
def owned(ring: T, n: T, INDEX: constexpr, TILING: constexpr) -> T:
    """An owned tile, ready to be the left operand of a product with a streamed one."""
    values = tile(ring, n, INDEX)
    if TILING.in_registers:
        values = values.load(_operand_layout(TILING.step))
    return values


@gluon.jit
def start_scores(own: T, ring: T, use: T) -> T:
    """Start own · streamedᵀ."""
    streamed = tile(ring, use).permute([1, 0])
    return warpgroup_mma(own, streamed, zeros(streamed.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def as_operand(x: T, ring: T) -> T:
    """Scores, rounded and laid out to be multiplied by one of the ring's tiles."""
    return gl.convert_layout(x.to(ring[0].dtype), _operand_layout(ring[0].shape[4]), assert_trivial=True)


@gluon.jit
def _feed(loads: T, TILING: constexpr) -> None:
    """The loading warp. When keys are owned, every query head of their group streams past, with its rows' numbers."""
    sources, rings, work = loads
    own, streamed, rows, row_buffers = sources
    BY_KEYS: constexpr = len(rows) > 0
    COUNT: constexpr = len(own) * TILING.groups
    use = 0
    for n in range(block_count(work)):
        b, h, start, begin, end = locate(work, n, TILING)
        ready = _claim(rings[0], n, COUNT * own[0].block_type.nbytes)
        for i in gl.static_range(COUNT):
            into = rings[0][0].index(slot(rings[0], n) * COUNT + i)
            async_load(own[i % len(own)], [b, h, start + i // len(own) * ROWS, 0], ready, into)
        for member in range(work.group if BY_KEYS else 1):
            head = h * work.group + member if BY_KEYS else h // work.group
            for j in range(end - 1, begin - 1, -1):
                position = j * TILING.step
                for i in gl.static_range(2):
                    at = slot(rings[1 + i], use)
                    ready = _claim(rings[1 + i], use, streamed[i].block_type.nbytes + BY_KEYS * 4 * TILING.step)
                    async_load(streamed[i], [b, head, position, 0], ready, rings[1 + i][0].index(at))
                    if BY_KEYS:
                        line = b * work.heads * work.group + head
                        async_load(rows[i], [line, position], ready, row_buffers[i].index(at))
                use += 1


@gluon.jit
def store(target: T, staging: T, values: T, b: T, h: T, start: T) -> None:
    tma.store_wait(0)  # the TMA may still be reading the last one
    barrier()
    staging.reshape(values.shape).store(values.to(target.dtype))
    fence_async_shared()
    barrier()
    async_store(target, [b, h, start, 0], staging)


@gluon.jit
def fork(compute: constexpr, results: T, sources: T, work: Work, TILING: constexpr) -> None:
    """Make the rings, and split into the loading warp and the warpgroups that `compute`."""
    own, streamed = sources[0], sources[1]
    rings = (
        _ring(own[0], TILING.own_stages, len(own) * TILING.groups, TILING.groups),
        _ring(streamed[0], TILING.stages, 1, TILING.groups),
        _ring(streamed[1], TILING.stages, 1, TILING.groups),
    )
    staging = buffers(own[0], TILING.groups)
    fence_async_shared()
    state = rings, staging, results, work
    loads = sources, rings, work
    if TILING.groups == 1:
        gl.warp_specialize([(_group, (compute, state, TILING, 0)), (_feed, (loads, TILING))], [1], [_FEW_REGISTERS])
    else:
        gl.warp_specialize(
            [(_group, (compute, state, TILING, 0)), (_group, (compute, state, TILING, 1)), (_feed, (loads, TILING))],
            [4, 1],
            [TILING.registers, _FEW_REGISTERS],
        )


@gluon.jit
def _group(compute: constexpr, state: T, TILING: constexpr, GROUP: constexpr) -> None:
    signals.begin(TILING, GROUP)
    compute(*state, TILING, GROUP)
    tma.store_wait(0)
