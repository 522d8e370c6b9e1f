"""PyTorch code as the reference: its truth in float64, and its errors by sampled rounding."""
