"""Under `narrow_intermediates`, the error of taking a chain of additions, or of products, in another order.

Eager code computes g · (x − y) / d as (g · (x − y)) / d or as g · ((x − y) / d), and stores what comes in between. The
relative errors are alike, but one order may pass through a subnormal number, or overflow, where another does not. In a
sum, one order may cancel early and another late.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Chain, Inexact


def in_any_order_of_terms(result: Inexact, a: Inexact, b: Inexact) -> Inexact:
    """`result` is a ± b. Each partial sum of their terms is at most the sum of all the terms' magnitudes."""
    if not result.model.narrow_intermediates or result.is_setting:
        return result
    storage, first, second = result.model.storage, _terms(a), _terms(b)
    chain = Chain("sum", first.length + second.length, 0.0, first.most + second.most)
    if chain.length > 2:
        all_partial_sums, *charged = (max(each.length - 2, 0) * each.most for each in (chain, first, second))
        error = storage.unit * (all_partial_sums - sum(charged))
        result = result.plus_error(np.where(chain.most > storage.largest, np.inf, error))
    return replace(result, chain=chain)


def in_any_order_of_factors(result: Inexact, a: Inexact, b: Inexact, *, divides: bool = False) -> Inexact:
    """`result` is a · b, or a / b. What a subnormal partial product loses is multiplied by the other factors."""
    if not result.model.narrow_intermediates or result.is_setting:
        return result
    storage, first, second = result.model.storage, _factors(a), _factors(b)
    least, most = (1 / second.most, 1 / second.least) if divides else (second.least, second.most)
    chain = Chain("product", first.length + second.length, first.least * least, first.most * most)
    if chain.length > 2:
        partial = chain.length - 2  # rounding each to nearest may at worst double it
        lost = np.minimum(
            partial * storage.underflow * chain.most, (2.0**partial - 1) * np.abs(result.value) + result.bound
        )
        error = np.where(chain.least < storage.smallest_normal, lost, 0.0)
        result = result.plus_error(np.where(chain.most > storage.largest, np.inf, error))
    return replace(result, chain=chain)


def _terms(x: Inexact) -> Chain:
    return x.chain if x.chain and x.chain.kind == "sum" else Chain("sum", 1, 0.0, x.reach)


def _factors(x: Inexact) -> Chain:
    if x.chain and x.chain.kind == "product":
        return x.chain
    size: Any = np.abs(x.value)
    return Chain("product", 1, np.clip(size - x.bound, 0.0, 1.0), np.maximum(size + x.bound, 1.0))
