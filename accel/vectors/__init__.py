"""Conformance vectors: cases and their answers in files, for kernels that Python cannot call. Nothing loads torch."""
