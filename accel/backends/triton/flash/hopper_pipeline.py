"""How tiles reach the Hopper kernels' warpgroups, and leave them.

One further warp has the TMA load owned and streamed tiles into rings in shared memory. The TMA fills what lies past an
edge with zeros, and clips stores.

A ring is (buffers, ready, free). Its n-th use takes slot n % stages, in the barriers' phase n // stages. The kernels
have one for the owned tiles, two for the streamed ones, and then one for a mask if there is one.
"""

# mypy: disable-error-code="untyped-decorator, assignment"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from accel.backends.triton import compat
from accel.backends.triton.flash import hopper_signals as signals
from accel.backends.triton.flash.hopper_work import FEW_REGISTERS, ROWS, Work, block_count, locate

barrier, async_load, async_store, async_add, reinterpret = compat.gluon_names()
_ARRIVE_SYNCHRONIZES = gl.constexpr(compat.ARRIVE_SYNCHRONIZES)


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
def ring_of(tiles: T, STAGES: constexpr, WRITERS: constexpr, READERS: constexpr) -> T:
    """The tiles are shared evenly among the slots. A slot is free once every reader has released it."""
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), WRITERS)
        mbarrier.init(free.index(stage), READERS)
    return tiles, ready, free


@gluon.jit
def _ring(source: T, STAGES: constexpr, EACH: constexpr, READERS: constexpr) -> T:
    return ring_of(buffers(source, STAGES * EACH), STAGES, 1, READERS)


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
def await_room(ring: T, use: T) -> None:
    mbarrier.wait(ring[2].index(slot(ring, use)), _phase(ring, use) ^ 1)


@gluon.jit
def _arrive(signal: T, when: T) -> None:
    if not _ARRIVE_SYNCHRONIZES:
        barrier()  # one thread speaks for all four warps
    mbarrier.arrive(signal, pred=when)


@gluon.jit
def release(ring: T, use: T, when: T = True) -> None:
    _arrive(ring[2].index(slot(ring, use)), when)


@gluon.jit
def announce(ring: T, use: T) -> None:
    """Say that this warpgroup has written its part of a slot."""
    _arrive(ring[1].index(slot(ring, use)), True)


@gluon.jit
def _claim(ring: T, use: T, BYTES: constexpr) -> T:
    """Wait until a slot is free, and return the barrier that its loads are to signal."""
    await_room(ring, use)
    ready = ring[1].index(slot(ring, use))
    mbarrier.expect(ready, BYTES)
    return ready


@gluon.jit
def owned(ring: T, n: T, INDEX: constexpr, TILING: constexpr) -> T:
    """An owned tile, ready to be the left operand of a product with a streamed one."""
    values = tile(ring, n, INDEX)
    if TILING.in_registers:
        values = values.load(_operand_layout(TILING.step))
    return values


@gluon.jit
def start_scores(own: T, ring: T, use: T, IS_PADDED: constexpr = False) -> T:
    """Start own · streamedᵀ. A shape must be a power of two, so the first 96 columns take two products."""
    streamed = tile(ring, use)
    s = zeros(streamed.shape[0])
    if IS_PADDED:
        left, right = streamed.slice(0, 64, 1).permute([1, 0]), streamed.slice(64, 32, 1).permute([1, 0])
        s = warpgroup_mma(own.slice(0, 64, 1), left, s, use_acc=False, is_async=True)
        s = warpgroup_mma(own.slice(64, 32, 1), right, s, is_async=True)
    else:
        s = warpgroup_mma(own, streamed.permute([1, 0]), s, use_acc=False, is_async=True)
    return s


@gluon.jit
def with_mask(s: T, scale: T, ring: T, use: T, GROUP: constexpr, BY_KEYS: constexpr = False) -> T:
    """Products as scores, in natural units."""
    mask = tile(ring, use, GROUP)
    if BY_KEYS:
        mask = mask.permute([1, 0])
    return gl.fma(s, scale, mask.load(s.type.layout).to(gl.float32))


@gluon.jit
def as_operand(x: T, ring: T) -> T:
    """Scores, rounded and laid out to be multiplied by one of the ring's tiles."""
    return gl.convert_layout(x.to(ring[0].dtype), _operand_layout(ring[0].shape[4]), assert_trivial=True)


@gluon.jit
def _load_streamed(source: T, ring: T, use: T, place: T, lines: T) -> None:
    """Each of `lines` is a descriptor of numbers about the queries, its buffers, and the line that has the head's."""
    ready, at = _claim(ring, use, source.block_type.nbytes + len(lines) * 4 * source.block_shape[2]), slot(ring, use)
    async_load(source, [place[0], place[1], place[2], 0], ready, ring[0].index(at))
    for i in gl.static_range(len(lines)):
        async_load(lines[i][0], [lines[i][2], place[2]], ready, lines[i][1].index(at))


@gluon.jit
def _load_mask(MASK: T, step: T, ring: T, use: T, place: T, TILING: constexpr, BY_KEYS: constexpr) -> None:
    """The step is 0 for a mask whose rows are all alike, and else 1."""
    b, h, own, streamed = place
    GROUPS: constexpr = TILING.groups
    ready = _claim(ring, use, GROUPS * MASK.block_type.nbytes)
    for i in gl.static_range(GROUPS):
        row, column = streamed if BY_KEYS else own + i * ROWS, own + i * ROWS if BY_KEYS else streamed
        async_load(MASK, [b, h, row * step, column], ready, ring[0].index(slot(ring, use) * GROUPS + i))


@gluon.jit
def _feed(loads: T, TILING: constexpr) -> None:
    """The loading warp. When keys are owned, every query head of their group streams past, with its rows' numbers."""
    sources, rings, work = loads
    own, streamed, masks, rows = sources
    BY_KEYS: constexpr = len(rows) > 0
    COUNT: constexpr = len(own) * TILING.owners
    use = 0
    for n in range(block_count(work)):
        b, h, start, begin, end = locate(work, n, TILING)
        ready = _claim(rings[0], n, COUNT * own[0].block_type.nbytes)
        for i in gl.static_range(COUNT):
            into = rings[0][0].index(slot(rings[0], n) * COUNT + i)
            async_load(own[i % len(own)], [b, h, start + i // len(own) * ROWS, 0], ready, into)
        for member in range(work.group if BY_KEYS else 1):
            head = h * work.group + member if BY_KEYS else h // work.group
            sums, deltas = (), ()
            if BY_KEYS:
                LSE, DELTA, into_lines, plane = rows
                line = b * work.heads * work.group + head
                sums, deltas = ((LSE, into_lines[1], line),), ((DELTA, into_lines[0], line),)
                if len(masks) > 0:
                    sums += ((LSE, into_lines[2], plane + line),)
            for j in range(end - 1, begin - 1, -1):
                position = j * TILING.step
                _load_streamed(streamed[0], rings[1], use, (b, head, position), sums)
                if len(masks) > 0:
                    _load_mask(*masks, rings[3], use, (b, head if BY_KEYS else h, start, position), TILING, BY_KEYS)
                _load_streamed(streamed[1], rings[2], use, (b, head, position), deltas)
                use += 1


@gluon.jit
def store(target: T, staging: T, values: T, b: T, h: T, start: T, COLUMN: constexpr = 0) -> None:
    """Beside the widest tiles, shared memory has room for only a part of one."""
    HALF: constexpr = values.shape[1] // 2
    if values.shape[1] > staging.shape[3]:
        left, right = values.reshape([ROWS, 2, HALF]).permute([0, 2, 1]).split()
        store(target, staging, left, b, h, start, COLUMN)
        store(target, staging, right, b, h, start, COLUMN + HALF)
    else:
        tma.store_wait(0)  # the TMA may still be reading the last one
        barrier()
        staging.reshape(values.shape).store(values.to(target.dtype))
        fence_async_shared()
        barrier()
        async_store(target, [b, h, start, COLUMN], staging)


@gluon.jit
def fork(
    compute: constexpr, results: T, sources: T, work: Work, TILING: constexpr, add: constexpr = None
) -> None:  # fmt: skip
    """Make the rings, and split into the loading warp, the warpgroups that `compute` and any that is to `add`.

    The first of the `results` is a descriptor of those that are stored.
    """
    own, streamed, masks, _ = sources
    rings = (
        _ring(own[0], TILING.own_stages, len(own) * TILING.owners, TILING.groups + (TILING.adder > 0)),
        _ring(streamed[0], TILING.stages, 1, TILING.groups),
        _ring(streamed[1], TILING.stages, 1, TILING.groups),
    )
    if len(masks) > 0:
        rings += (_ring(masks[0], TILING.stages, TILING.groups, TILING.groups),)
    state, loads = (rings, buffers(results[0], TILING.groups), results, work), (sources, rings, work)
    fence_async_shared()
    if TILING.groups == 1:
        gl.warp_specialize([(_group, (compute, state, TILING, 0)), (_feed, (loads, TILING))], [1], [FEW_REGISTERS])
    elif TILING.adder == 0:
        gl.warp_specialize(
            [(_group, (compute, state, TILING, 0)), (_group, (compute, state, TILING, 1)), (_feed, (loads, TILING))],
            [4, 1],
            [TILING.registers, FEW_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_group, (compute, state, TILING, 0)),
                (_group, (compute, state, TILING, 1)),
                (_group, (add, state, TILING, 2)),
                (_feed, (loads, TILING)),
            ],
            [4, 4, 1],
            [TILING.registers, TILING.adder, FEW_REGISTERS],
        )


@gluon.jit
def _group(compute: constexpr, state: T, TILING: constexpr, GROUP: constexpr) -> None:
    signals.begin(TILING, GROUP)
    compute(*state, TILING, GROUP)
    tma.store_wait(0)
