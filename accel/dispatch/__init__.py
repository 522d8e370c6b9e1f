"""The registry of kernels, and the way from a call to the kernel that runs it."""
