"""KernelBench's tasks as references: right kernels must pass, and planted faults must not. See `make kernelbench`."""
