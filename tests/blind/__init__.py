"""Faults rebuilt from public bug reports by models that had seen only the manual. docs/score.md has the method."""
