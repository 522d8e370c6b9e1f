"""Operators, their specs and their calls: what every other part is written in terms of."""
