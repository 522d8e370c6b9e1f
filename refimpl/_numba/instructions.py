"""Machine operations on float64 that Python cannot spell. They work only inside compiled code."""

from typing import Any

from numba import float64, int64, types
from numba.extending import intrinsic


def _fuse(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    a, b, c = operands
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _horner(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    """Horner's rule on the even and the odd powers apart, which halves the chain of dependent operations."""
    x, square = operands[0], builder.fmul(operands[0], operands[0])
    *terms, low, high = (builder.extract_value(operands[1], i) for i in range(len(signature.args[1])))
    for term in reversed(terms):
        high, low = low, _fuse(context, builder, signature, (high, square, term))
    return _fuse(context, builder, signature, (high, x, low))


def _reinterpret(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    return builder.bitcast(operands[0], context.get_value_type(signature.return_type))


def _add_freely(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    return builder.fadd(*operands, flags=["reassoc"])


def _widen(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    # llvmlite's own `add` takes only attributes that have no value.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')
    return context.get_dummy_value()


# Lets the loops of a function use AVX-512 in full, where LLVM would keep to half its width. An inlined function is
# vectorised before it is inlined, so it has to call this itself.
use_widest_vectors = intrinsic(lambda _: (types.none(), _widen))
# a · b + c, rounded once where the hardware can.
multiply_add = intrinsic(lambda _, a, b, c: (float64(float64, float64, float64), _fuse))
# Σ terms[i] · xⁱ for a tuple of terms, written out: a loop over them would keep the loop around it scalar.
polynomial = intrinsic(lambda _, x, terms: (float64(float64, terms), _horner))
# A step of a running sum whose order is free, so that it can be kept in vector lanes. Nothing else is reordered.
add_to_sum = intrinsic(lambda _, total, term: (float64(float64, float64), _add_freely))
bits_of = intrinsic(lambda _, number: (int64(float64), _reinterpret))
from_bits = intrinsic(lambda _, bits: (float64(int64), _reinterpret))
