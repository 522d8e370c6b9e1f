"""Adding up dQ across the programs that own a head's keys.

A step's dSᵀ, for 64 queries, goes to shared memory. Its product with K is made in *pieces* of 64 × 64, which are added
to float32 sums in global memory, in no fixed order. A piece lies there as the threads hold it, four numbers to each, so
that every access is whole. `portable_backward.round_pieces` puts them in order.
"""

# mypy: disable-error-code="untyped-decorator"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from accel.backends.triton.flash import hopper_pipeline as pipe
from accel.backends.triton.flash import hopper_work as order
from accel.backends.triton.flash.hopper_work import ROWS, Work

HELD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def new_ring(K: T, TILING: constexpr) -> T:
    """For dSᵀ. Without an adder it has no barriers, only an array that gives the number of slots.

    A barrier that is set up and never waited for is dead to the compiler, which gives its memory to a tile. The
    hardware may write the barrier back over that at any time.
    """
    SLOTS: constexpr = 1 if TILING.shares_keys else 2
    tiles = gl.allocate_shared_memory(K.dtype, [SLOTS * TILING.owners, 1, 1, ROWS, ROWS], K.layout)
    if TILING.adder:
        ring = pipe.ring_of(tiles, SLOTS, TILING.owners, 1)
    else:
        ring = tiles, gl.allocate_shared_memory(gl.int32, [SLOTS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return ring


@gluon.jit
def share(ring: T, ds: T, use: T, TILING: constexpr, GROUP: constexpr) -> None:
    if TILING.adder:
        pipe.await_room(ring, use)
    pipe.tile(ring, use, GROUP).store(ds.to(ring[0].dtype))
    fence_async_shared()
    if TILING.adder:
        pipe.announce(ring, use)


@gluon.jit
def start_piece(ring: T, use: T, keys: T, n: T, PIECE: constexpr) -> T:
    """A wide tile of K lies in shared memory as several that are 64 wide, one for each piece."""
    OWNERS: constexpr = ring[0].shape[0] // ring[1].shape[0]
    piece = pipe.zeros(ROWS)
    for i in gl.static_range(OWNERS):
        k = pipe.tile(keys, n, 2 * i)
        if k.shape[1] > ROWS:
            k = pipe.reinterpret(k, k.dtype, [k.shape[1] // ROWS, ROWS, ROWS], gl.NVMMASharedLayout(128, 16, 2))
            k = k.index(PIECE)
        piece = warpgroup_mma(pipe.tile(ring, use, i).permute([1, 0]), k, piece, use_acc=i > 0, is_async=True)
    return piece


@gluon.jit
def first_piece(work: Work, head: T, position: T, D: constexpr) -> T:
    """The number of the first for the queries from that position on, in one of all the heads."""
    return (head * gl.cdiv(work.other, ROWS) + (position >> 6)) * (D // ROWS)


@gluon.jit
def as_held(piece: T) -> T:
    in_order = piece.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([ROWS * ROWS])
    return gl.convert_layout(in_order, HELD, assert_trivial=True)


@gluon.jit
def from_held(held: T) -> T:
    piece = held.reshape([8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([ROWS, ROWS])
    return gl.convert_layout(piece, pipe.product_layout(ROWS), assert_trivial=True)


@gluon.jit
def add_by_tma(PIECES: T, staging: T, piece: T, number: T) -> None:
    """Through the memory by which a warpgroup's results leave, which at a head size of 128 holds just one piece."""
    pipe.reinterpret(staging, gl.float32, [ROWS * ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])).store(as_held(piece))
    fence_async_shared()
    pipe.barrier()
    source = pipe.reinterpret(staging, gl.float32, PIECES.block_shape, PIECES.layout)
    pipe.async_add(PIECES, [number * PIECES.block_shape[0], 0], source)


@gluon.jit
def add_piece(PIECES: T, piece: T, number: T, IS_PADDED: constexpr = False) -> None:
    """Of a padded piece, only the left half."""
    held = as_held(piece)
    if IS_PADDED:
        held = gl.convert_layout(held.reshape([2, ROWS * 32]).permute([1, 0]).split()[0], HELD, assert_trivial=True)
    at = PIECES + number.to(gl.int64) * (ROWS * ROWS) + gl.arange(0, held.shape[0], HELD)
    gl.inline_asm_elementwise(
        "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};",
        "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [at.to(gl.int64), held], gl.int32, False, 4,
    )  # fmt: skip


@gluon.jit
def add_for_others(rings: T, staging: T, results: T, work: Work, TILING: constexpr, GROUP: constexpr) -> None:
    """A warpgroup that does nothing else. Only at a head size of 64 are there registers for one."""
    ring, PIECES = results[5]
    use = 0
    for n in range(order.block_count(work)):
        b, h, _, begin, end = order.locate(work, n, TILING)
        pipe.await_tile(rings[0], n)
        for member in range(work.group):
            for j in range(end - 1, begin - 1, -1):
                pipe.await_tile(ring, use)
                piece = warpgroup_mma_wait(0, [start_piece(ring, use, rings[0], n, 0)])
                pipe.release(ring, use)
                pipe.release(rings[0], n, (j == begin) & (member == work.group - 1))
                add_piece(PIECES, piece, first_piece(work, (b * work.heads + h) * work.group + member, j * ROWS, ROWS))
                use += 1
