"""How far honest rounding can move a result: the model of a kernel, the error-carrying array and its rules."""

from refimpl.bounds import propagation as propagation  # importing it gives `Inexact` its rules
from refimpl.bounds import rules as rules
