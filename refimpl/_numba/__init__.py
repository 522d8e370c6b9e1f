"""The tuned loops and intrinsics that the operators' numba versions are made of."""
