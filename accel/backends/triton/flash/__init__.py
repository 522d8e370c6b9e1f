"""Tiled attention. `passes` has the forward and the backward as operators, and `plans` chooses their kernels.

There are two sets of kernels: portable ones that take every such call, and faster ones for Hopper GPUs.
"""
