"""The order in which the Hopper kernels take their work, and what each position sees.

A program stays on its multiprocessor and takes one block after another. Each of its warpgroups *owns* 64 positions of
the block (queries, or keys for dK and dV), and tiles of the other axis *stream* past, last first.
"""

# mypy: disable-error-code="untyped-decorator, assignment"
from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T

from accel.backends.triton.flash.tiles import WORDS_PADDING

ROWS = gl.constexpr(64)  # of one warpgroup's matrix product
FEW_REGISTERS = gl.constexpr(24)  # for the loading warp: the least that the hardware gives
LOWEST = gl.constexpr(-3.4028234663852886e38)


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
    adder: int = 0  # the registers of one more warpgroup, if that adds up dQ for the others
    shares_keys: bool = False  # whether both warpgroups own the same positions, one for dV and one for dK
    adds_by_tma: bool = False  # whether the pieces of dQ leave through shared memory, and not from registers
    is_padded: bool = False  # whether the last 32 of 128 columns lie past the head size, and are skipped

    @property
    def owners(self) -> int:
        """A block has 64 positions for each."""
        return 1 if self.shares_keys else self.groups

    @property
    def _warpgroups(self) -> int:
        return self.groups + 1 + bool(self.adder)

    @property
    def launch_registers(self) -> int:
        """For each thread at first. The loading warp's group then hands most of its own to the others."""
        return 512 // self.programs // self._warpgroups // 8 * 8

    @property
    def registers(self) -> int:
        spare = self.launch_registers * self._warpgroups - int(FEW_REGISTERS.value) - self.adder
        return spare // self.groups // 8 * 8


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


SIZES = [*Work._fields, "lines", "mask_step", "threshold"]  # never specialised on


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
    SIZE: constexpr = TILING.owners * ROWS
    block = ((n >> work.paired) * gl.num_programs(0) + gl.program_id(0) << work.paired) + (n & work.paired)
    per_head, head = gl.cdiv(work.length, SIZE), _divide(block, work.by_blocks)
    b, turn = _divide(head, work.by_heads), block - head * per_head
    start = gl.where(turn % 2 == 0, per_head - 1 - turn // 2, turn // 2) * SIZE
    begin = gl.minimum(gl.maximum(start + work.low, 0), work.other - 1) // TILING.step
    end = gl.cdiv(gl.maximum(gl.minimum(start + SIZE + work.high, work.other), 0), TILING.step)
    return b, head - b * work.heads, start, begin, gl.maximum(end, begin + 1)


@gluon.jit
def hide(s: T, work: Work, own: T, streamed: T, FILL: constexpr, OWN_EDGE: constexpr = False) -> T:
    """FILL where a position from `own` on does not see one from `streamed` on. Most tiles have no such pair.

    With OWN_EDGE, owned positions past the end see nothing. Otherwise their results are never stored.
    """
    STEP: constexpr = s.shape[1]
    rows = own + gl.arange(0, ROWS, gl.SliceLayout(1, s.type.layout))[:, None]
    columns = gl.arange(0, STEP, gl.SliceLayout(0, s.type.layout))[None, :]
    # Only these two bits of a column depend on the thread. Without them it is a constant, and needs no register.
    fixed, moved = columns & ~6, streamed + (columns & 6)
    if streamed < own + ROWS - 1 + work.low:
        s = gl.where(fixed >= rows + work.low - moved, s, FILL)
    is_cut = streamed + STEP - 1 > gl.minimum(own + work.high, work.other - 1)
    if OWN_EDGE:
        is_cut |= own + ROWS > work.length
    if is_cut:
        last = gl.minimum(rows + work.high, work.other - 1)
        if OWN_EDGE:
            last = gl.where(rows < work.length, last, -1)
        s = gl.where(fixed <= last - moved, s, FILL)
    return s


@gluon.jit
def is_edge(work: Work, own: T, streamed: T, STEP: constexpr) -> T:
    return (streamed < own + ROWS - 1 + work.low) | (streamed + STEP - 1 > gl.minimum(own + work.high, work.other - 1))


@gluon.jit
def dropout_words(dropout: T, head: T, work: Work, own: T, streamed: T, like: T, BY_KEYS: constexpr = False) -> T:
    """For the rows and the columns of a tile `like` this, in one of all the query heads. `tiles` explains them.

    `dropout` is empty, or has the words' address, the threshold and the gain.
    """
    words = ()
    if len(dropout) > 0:
        owned = (work.length // WORDS_PADDING + 1) * WORDS_PADDING
        others = (work.other // WORDS_PADDING + 1) * WORDS_PADDING
        WORDS = dropout[0] + head.to(gl.int64) * (owned + others)
        rows = WORDS + (others + own if BY_KEYS else own) + gl.arange(0, ROWS, gl.SliceLayout(1, like.type.layout))
        columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
        words = gl.load(rows)[:, None], gl.load(WORDS + (streamed if BY_KEYS else owned + streamed) + columns)[None, :]
    return words


@gluon.jit
def dropped(x: T, words: T, dropout: T) -> T:
    return gl.where(words[0] * words[1] >= dropout[1], x, 0.0) if len(dropout) > 0 else x
