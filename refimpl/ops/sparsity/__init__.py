"""2:4 pruning."""
