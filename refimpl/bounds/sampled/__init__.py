"""Sampled rounding, for formulas so deep that their worst case says nothing.

`noise.py` imitates one rounding, and `steps.py` says how much of that each kind of step gets. `array.py` and `sums.py`
add it at each step of a formula. `estimate.py` turns many such runs into a bound and a variance.
"""

from refimpl.bounds.sampled import sums  # noqa: F401
