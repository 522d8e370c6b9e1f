"""Kernels whose rightness is known: honest ones, and ones with exactly one planted fault."""
