"""The functions that the specs name: whatever a contract needs beyond shapes and lists. See docs/specs.md."""
