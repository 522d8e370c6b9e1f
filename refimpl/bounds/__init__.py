"""How far honest rounding can move a result: the model of a kernel, the error-carrying array and its rules."""

from refimpl.bounds import rules as rules  # importing them fills the array's table
