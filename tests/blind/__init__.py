"""Faults rebuilt from public bug reports by models that had seen only the manual. docs/score.md has the method.

A threshold that a report does not give is assumed, and marked so. A fault's conditions count a gradient as one.
"""
