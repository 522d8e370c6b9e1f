"""Sampled rounding, for formulas so deep that their worst case says nothing.

`noise.py` imitates one rounding, `array.py` adds that at each step of a formula, `steps.py` says how much each kind of
step gets, and `estimate.py` turns many such runs into a bound and a variance.
"""
