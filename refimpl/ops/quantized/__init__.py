"""The int4 product."""
