"""A linear layer that takes the fastest route to a float32 product on one CPU core."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_ON_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _suits_numpy(a: Tensor, b: Tensor) -> bool:
    """NumPy's BLAS beats PyTorch's by a tenth to a half on AMD, and trails it by a fifth on Intel.

    It is used only where PyTorch has no threads of its own for those of BLAS to compete with.
    """
    floats = a.is_cpu and a.dtype == b.dtype == torch.float32
    return floats and not _ON_INTEL and torch.get_num_threads() == 1


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices, without a gradient."""
    a, b = a.detach(), b.detach()
    return torch.from_numpy(a.numpy() @ b.numpy()) if _suits_numpy(a, b) else a @ b


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor]:
        (x, weight), gradient = ctx.saved_tensors, gradients[0].contiguous()
        return matmul(gradient, weight) if ctx.needs_input_grad[0] else None, matmul(gradient.T, x)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.bias is None and torch.is_grad_enabled() and _suits_numpy(input, self.weight):
            rows = input.reshape(-1, self.in_features)
            output: Tensor = _Product.apply(rows, self.weight)
            return output.unflatten(0, input.shape[:-1])
        return functional.linear(input, self.weight, self.bias)
