"""How far honest rounding can move each result.

A family's file has one function for each operator. It takes a `Model` and the reference's arguments by keyword, all
finite, and returns an `Inexact` in the place of each result: the error just before that result is stored.
"""

from refimpl.bounds import propagation as propagation  # importing it gives `Inexact` its rules
