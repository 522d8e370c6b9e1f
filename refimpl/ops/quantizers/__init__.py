"""Quantising to fp8, int8 and the block formats, and the products of what is quantised."""
