"""Packed and paged attention."""
