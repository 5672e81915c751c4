"""Tall matrix products on the CPU, as differentiable functions. Any other product stays torch's."""

from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.state import without_autocast
from gnnopt.compat.tensors import is_plain
from gnnopt.ir.gradients import is_wanted
from gnnopt.kernels.cpu import dense
from gnnopt.kernels.cpu.toolchain import Toolchain


def linear(toolchain: Toolchain, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if dense.suits(x, weight) and (bias is None or bias.shape == weight.shape[:1]):
        return _Product.apply(toolchain, x, weight, bias, True)
    return torch.nn.functional.linear(x, weight, bias)


def matmul(toolchain: Toolchain, x: Tensor, matrix: Tensor) -> Tensor:
    return _Product.apply(toolchain, x, matrix, None, False) if dense.suits(x, matrix) else torch.matmul(x, matrix)


def addmm(toolchain: Toolchain, start: Tensor, x: Tensor, matrix: Tensor, **factors: Any) -> Tensor:
    if not factors and dense.suits(x, matrix) and start.shape == (len(x), matrix.shape[1]):
        return _Product.apply(toolchain, x, matrix, start, False)
    return torch.addmm(start, x, matrix, **factors)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, toolchain: Toolchain, x: Tensor, weight: Tensor, bias: Any, is_linear: bool) -> Tensor:
        """The bias is one row, or one for each row."""
        ctx.toolchain, ctx.is_linear, ctx.shares_bias = toolchain, is_linear, bias is not None and bias.dim() == 1
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight if ctx.needs_input_grad[1] else None)
        return dense.product(toolchain, x, weight.T if is_linear else weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_bias = ctx.saved_tensors, ctx.needs_input_grad[3]
        gradient = gradient.contiguous()
        edges = ctx.next_functions
        needs_bias = needs_bias and is_wanted(edges[2])
        x, weight = (y if y is not None and is_wanted(edges[i]) else None for y, i in ((x, 1), (weight, 0)))
        of_x = of_weight = of_bias = None
        with without_autocast():
            is_torchs = torch.is_grad_enabled() or not is_plain(gradient)
            if x is not None and (is_torchs or x.shape[-1] * gradient.shape[-1] > dense.MAX_TRANSPOSED):
                of_weight = x.flatten(0, -2).T @ gradient.reshape(-1, gradient.shape[-1])
            elif x is not None:
                of_weight, of_bias = dense.transposed(
                    ctx.toolchain, x, gradient, by_columns=ctx.is_linear, with_sum=needs_bias and ctx.shares_bias
                )
            if needs_bias and of_bias is None:
                of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.shares_bias else gradient
            if weight is not None and not is_plain(gradient):
                of_x = gradient @ (weight if ctx.is_linear else weight.T)
            elif weight is not None:
                of_x = (matmul if ctx.is_linear else linear)(ctx.toolchain, gradient, weight)
        return None, of_x, of_weight.T if ctx.is_linear and of_weight is not None else of_weight, of_bias, None
