"""Kernels whose rightness is known: honest ones, and ones with exactly one planted fault.

The kinds of fault are: 1 strides, 2 base offsets, 3 results never stored, 4 tail tiles, 5 index overflow, 6 causal
alignment, 7 fully masked rows and tiles, 8 a misread mask, 9 low precision, 10 overflow of `exp`, 11 cancellation, 12
NaN and infinity, 13 gradients, 14 empty and size-1 axes, 15 stale caches, 16 unchecked assumptions, 17 wrong formulas,
18 memory faults and tricks that get past other checkers, 19 a special path's own fault, 20 two features that are each
right alone, 21 a path for large problems, 22 memory that must not be read, 23 a write that autograd is not told of, 24
exact special values. Each fault's kind and causes are model-labelled.
"""
