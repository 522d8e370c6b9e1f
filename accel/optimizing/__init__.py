"""Replacing a model's layers by our kernels, where they compute the same."""
