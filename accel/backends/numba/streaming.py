"""Walking through arrays in short stretches, while asking memory for those that follow.

A processor's own prefetcher stops at every page. A request inside the loop over elements would keep that loop scalar.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from refimpl._numba.loops import inlined
from refimpl.core.dtypes import Array

_STRETCH = 32  # elements
_LINE = 64  # bytes
# In bytes. A Xeon gains from half a page, which on a Zen 4 costs a fifth more time than no request at all.
_AHEAD = 256 if binding.get_host_cpu_name().startswith("znver") else 2048


def _request(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    """It never faults, so it may reach past an array's end."""
    arrays, start = operands
    kind, bytes_, word = signature.args[0].dtype, ir.IntType(8).as_pointer(), ir.IntType(32)
    prefetch = builder.module.declare_intrinsic(
        "llvm.prefetch", [bytes_], ir.FunctionType(ir.VoidType(), [bytes_, word, word, word])
    )
    for offset in range(_AHEAD, _AHEAD + _STRETCH * kind.dtype.bitwidth // 8, _LINE):
        for array in cgutils.unpack_tuple(builder, arrays):
            here = builder.bitcast(builder.gep(context.make_array(kind)(context, builder, array).data, [start]), bytes_)
            builder.call(prefetch, [builder.gep(here, [word(offset)]), word(0), word(3), word(1)])  # read, keep, data
    return context.get_dummy_value()


# Takes a tuple of arrays, and the start of the stretch that is done next.
_fetch_ahead = intrinsic(lambda _, arrays, start: (types.none(arrays, int64), _request))


def streamed(update: Callable[..., None]) -> Callable[[Any, tuple[Array, ...]], None]:
    """Make `update(i, numbers, *arrays)` a loop over equally long arrays, which takes `numbers` and a tuple of them."""
    at = inlined(update)

    @inlined
    def loop(numbers: Any, arrays: tuple[Array, ...]) -> None:
        size = arrays[0].size
        whole = size - size % _STRETCH  # a stretch of a fixed length needs no test for its end
        for start in range(0, whole, _STRETCH):
            _fetch_ahead(arrays, start)
            for i in range(_STRETCH):
                at(np.uint64(start + i), numbers, *arrays)  # unsigned: numba need not allow for negative indices
        for i in range(whole, size):
            at(np.uint64(i), numbers, *arrays)

    return loop
