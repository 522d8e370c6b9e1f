"""Matrix products whose right factor fits in a core's cache, as attention's do, for processors with AVX-512.

There numpy's BLAS takes 1.2 to 1.6 times as long over them. Here the left factor is read in place, and a tile of the
result is added up in registers.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from refimpl._numba.loops import borrowing
from refimpl._numba.scratch import Scratch
from refimpl.core.dtypes import Array

IS_FASTER = bool(binding.get_host_cpu_features().get("avx512f"))

_ROWS, _VECTORS, _VECTOR_BYTES = 6, 4, 64  # of a tile, which takes 24 of the 32 registers
_STRIP = 16 * _ROWS  # rows of a transposed left factor that are gathered at once
_MOST_BYTES = 1 << 20  # of the right factor
_LEAST_SIZE = 32
_CHAIN = 256  # terms that are added one after another, which keeps the sums as exact as BLAS has them


def product(name: str, a: Array, b: Array, scratch: Scratch) -> Array:
    """a @ b for (heads, rows, columns) arrays of one dtype, in the scratch array of that name."""
    out = scratch.array(name, (*a.shape[:2], b.shape[2]), a.dtype)
    width = _VECTORS * _VECTOR_BYTES // a.itemsize
    fits = min(a.shape[1:]) >= _LEAST_SIZE and b.shape[2] >= width and b[0].nbytes <= _MOST_BYTES
    if not (IS_FASTER and fits and all(x.flags.c_contiguous or x.mT.flags.c_contiguous for x in (a, b))):
        return np.matmul(a, b, out)
    panels = scratch.array("panels", (-(-b.shape[2] // width), b.shape[1], width), a.dtype)
    _multiply(*_as_stored(a), *_as_stored(b), panels, scratch.array("strip", (b.shape[1], _STRIP), a.dtype), out)
    return out


def _as_stored(x: Array) -> tuple[Array, bool]:
    """A contiguous view, and whether it is the transpose. It is read-only, so that one compiled type serves all."""
    view = (x if x.flags.c_contiguous else x.mT).view()
    view.flags.writeable = False
    return view, not x.flags.c_contiguous


def _emit_tile(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    a, panel, out = (context.make_array(kind)(context, builder, x) for kind, x in zip(signature.args, operands[:3]))
    number, index = signature.args[0].dtype, context.get_value_type(types.intp)
    vector = ir.VectorType(context.get_value_type(number), _VECTOR_BYTES * 8 // number.bitwidth)

    def along(base: Any, array: Any, axis: int, count: Any) -> Any:
        offset = builder.mul(count, builder.extract_value(array.strides, axis))
        return builder.bitcast(builder.gep(builder.bitcast(base, cgutils.voidptr_t), [offset]), base.type)

    def vectors(start: Any) -> list[Any]:
        return [builder.gep(builder.bitcast(start, vector.as_pointer()), [index(j)]) for j in range(_VECTORS)]

    # Rows past the last repeat it, which needs no branch.
    last = builder.sub(builder.extract_value(out.shape, 0), index(1))
    rows = [builder.select(builder.icmp_signed("<", index(i), last), index(i), last) for i in range(_ROWS)]
    starts = [along(a.data, a, 0, row) for row in rows]
    sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in range(_VECTORS)] for _ in rows]
    with cgutils.for_range(builder, builder.extract_value(panel.shape, 0)) as loop:
        right = [builder.load(each, align=1) for each in vectors(along(panel.data, panel, 0, loop.index))]
        for start, totals in zip(starts, sums):
            one = builder.load(along(start, a, 1, loop.index))
            first = builder.insert_element(vector(None), one, index(0))
            left = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))
            for total, factor in zip(totals, right):
                term = builder.fmul(left, factor, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
    pairs = [pair for row, totals in zip(rows, sums) for pair in zip(totals, vectors(along(out.data, out, 0, row)))]
    with builder.if_then(operands[3]):  # before any store, or a repeated row would be added twice
        for total, target in pairs:
            builder.store(builder.fadd(builder.load(total), builder.load(target, align=1)), total)
    for total, target in pairs:
        builder.store(builder.load(total), target, align=1)
    return context.get_dummy_value()


# Writes, or adds, the product of a's first rows and a panel to the top left corner of `out`.
_tile = intrinsic(lambda _, a, panel, out, adds: (types.none(a, panel, out, types.boolean), _emit_tile))


@borrowing
def _pack(b: Array, is_transposed: bool, panels: Array) -> None:
    """Into panels as wide as a tile. The last ends at the last column, so it may overlap the one before."""
    count, depth, width = panels.shape
    for n in range(count):
        panel, start = panels[n], min(n * width, b.shape[0 if is_transposed else 1] - width)
        if is_transposed:
            for j in range(width):
                column = b[start + j]
                for k in range(depth):
                    panel[k, j] = column[k]
        else:
            _copy_columns(b, start, panel)


@borrowing
def _copy_columns(source: Array, start: int, target: Array) -> None:
    for k in range(len(source)):
        row, into = source[k, start : start + target.shape[1]], target[k]
        for j in range(row.size):
            into[j] = row[j]


@borrowing
def _multiply_rows(a: Array, panels: Array, out: Array) -> None:
    (rows, columns), (count, depth, width) = out.shape, panels.shape
    for i in range(0, rows, _ROWS):
        for n in range(count):
            corner = out[i:, min(n * width, columns - width) :]
            for k in range(0, depth, _CHAIN):
                _tile(a[i:, k:], panels[n, k : k + _CHAIN], corner, k > 0)


@borrowing
def _multiply(
    a: Array, a_is_transposed: bool, b: Array, b_is_transposed: bool, panels: Array, strip: Array, out: Array
) -> None:
    for h in range(len(out)):
        _pack(b[h], b_is_transposed, panels)
        if a_is_transposed:  # its columns are often a power of two apart, and would all meet in one set of the cache
            for start in range(0, out.shape[1], _STRIP):
                _copy_columns(a[h], start, strip)
                _multiply_rows(strip.T, panels, out[h, start : start + _STRIP])
        else:
            _multiply_rows(a[h], panels, out[h])
