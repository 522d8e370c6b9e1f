"""GELU, Mish and LeakyReLU."""
