"""Kernels as pytest items: `accel.as_tests`, and what the plugin does with it."""
