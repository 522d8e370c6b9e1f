"""Tiled attention. `passes` has the forward and the backward as functions on the operands that `operands` describes.

There are two sets of kernels: portable ones that take every such call, and faster ones for Hopper GPUs.
"""
