"""Faulty kernels rebuilt from public bug reports, each beside a repaired twin.

The reports come from PyTorch, Triton, FlashAttention, xFormers, Liger-Kernel, TransformerEngine and DeepSpeed. Each
topic's module ends with `FAULTS`. A condition marked "(assumed)" fills in what its report leaves open. In a witness,
the operands whose gradients show the fault have `requires_grad` set.
"""
