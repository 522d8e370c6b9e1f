"""The built-in backends. Each package has a `load()` that registers its kernels or raises BackendUnavailable."""
