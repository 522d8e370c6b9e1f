"""Whether a formula is deep: whether sums take in the worst cases of other steps, beside a matrix product.

A sum of n terms of mixed signs grows as √n, and the sum of their worst errors as n. So each such sum costs the bound a
factor of √n, and two or three leave nothing of it.
"""

import contextvars
from dataclasses import dataclass


@dataclass
class Depth:
    longest_product: int = 0  # its terms
    has_inexact_terms: bool = False  # in some sum or product

    @property
    def is_deep(self) -> bool:
        return self.has_inexact_terms and self.longest_product > 0


DEPTH: contextvars.ContextVar[Depth | None] = contextvars.ContextVar("depth", default=None)  # gathers what rules note


def note_sum(*, is_exact: bool, product_terms: int = 0) -> None:
    if (depth := DEPTH.get()) is not None:
        depth.has_inexact_terms |= not is_exact
        depth.longest_product = max(depth.longest_product, product_terms)
