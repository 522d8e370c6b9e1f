"""Faulty kernels rebuilt from bug reports against inference engines and compilers, each beside a repaired twin."""
