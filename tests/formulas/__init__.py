"""The scoring library, given only plain torch formulas as references. See `make formulas`."""
