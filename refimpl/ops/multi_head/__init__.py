"""Multi-head attention and its QKV transform."""
