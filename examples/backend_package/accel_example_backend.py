"""A backend as a package. Once it is installed, `accel validate example` and `backend="example"` find it."""

import torch

import accel


@accel.register("leaky_relu", backend="example", dtypes=["float32", "float64"])
def leaky_relu(input: torch.Tensor, negative_slope: float = 0.01) -> torch.Tensor:
    return torch.where(input > 0, input, input * negative_slope)


@accel.register("mish", backend="example", dtypes=["float32"], grad=False)
def mish(input: torch.Tensor) -> torch.Tensor:
    return input * torch.tanh(torch.nn.functional.softplus(input))
