"""Tensors, devices and errors, as every other part of `accel` meets them."""
