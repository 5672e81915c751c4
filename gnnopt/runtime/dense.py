"""Large matrix products on the CPU: torch's own GEMM, but into memory from `kernels.memory`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.kernels.memory import HUGE_BYTES, empty

aten = torch.ops.aten


def _is_large(x: Tensor, matrix: Tensor) -> bool:
    fits = x.is_cpu and x.dim() == matrix.dim() == 2 and x.dtype == matrix.dtype and x.is_floating_point()
    return fits and len(x) * max(matrix.shape) * x.itemsize >= HUGE_BYTES


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _is_large(x, weight) and (bias is None or bias.shape == weight.shape[:1]):
        return _Product.apply(x, weight.T, bias)
    return torch.nn.functional.linear(x, weight, bias)


def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    return _Product.apply(x, matrix, None) if _is_large(x, matrix) else torch.matmul(x, matrix)


REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {aten.linear.default: linear, aten.matmul.default: matmul}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, matrix if ctx.needs_input_grad[0] else None)
        y = empty((len(x), matrix.shape[1]), x.dtype, x.device)
        return torch.mm(x, matrix, out=y) if bias is None else torch.addmm(bias, x, matrix, out=y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix = ctx.saved_tensors
        with torch._C._DisableAutocast():
            return (
                None if matrix is None else matmul(gradient, matrix.T),
                None if x is None else x.T @ gradient,
                gradient.sum(0) if ctx.needs_input_grad[2] else None,
            )
