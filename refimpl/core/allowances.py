"""The further roundings that a kernel may declare. `refimpl.bounds` works out what each allows."""

from collections.abc import Iterable

from refimpl.core.errors import unknown

ALLOWANCES = {
    "tf32": "float32 matrix operands are cut to 10 fraction bits",
    "prescale": "the scale is folded into q or k, which is rounded again",
    "approx_tanh": "hardware tanh",
    "narrow_accumulator": "partial sums are rounded to the storage type",
    "narrow_intermediates": "each operation's result is rounded to the storage type",
    "flush_subnormals": "subnormal float16 results, and operands of matrix products, become zero",
    "fp8_accumulator": "sums of fp8 products keep 13 fraction bits, and are truncated",
}


def parse_allowances(names: Iterable[str] | str) -> frozenset[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in ALLOWANCES:
            raise unknown("allowance", name, ALLOWANCES)
    return frozenset(listed)
