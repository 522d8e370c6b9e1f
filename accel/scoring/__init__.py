"""Scoring the validator on kernels whose rightness is known."""
