"""Tall matrix products on the CPU, as differentiable functions. Any other product stays torch's.

Where the processor has no instructions for 16-bit products, torch's are many times slower than in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.operators import multiplies_natively, multiplies_on_tiles
from gnnopt.compat.state import without_autocast
from gnnopt.compat.tensors import is_plain
from gnnopt.ir import ops
from gnnopt.ir.gradients import is_wanted
from gnnopt.kernels.cpu import dense
from gnnopt.kernels.cpu.toolchain import Toolchain


def linear(toolchain: Toolchain, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if dense.suits(x, weight) and (bias is None or bias.shape == weight.shape[:1]):
        return _Product.apply(toolchain, x, weight, bias, True)
    return _by_torch(torch.nn.functional.linear, x, weight, bias)


def matmul(toolchain: Toolchain, x: Tensor, matrix: Tensor) -> Tensor:
    if dense.suits(x, matrix):
        return _Product.apply(toolchain, x, matrix, None, False)
    return _by_torch(torch.matmul, x, matrix)


def addmm(toolchain: Toolchain, start: Tensor, x: Tensor, matrix: Tensor, **factors: Any) -> Tensor:
    if not factors and dense.suits(x, matrix) and start.shape == (len(x), matrix.shape[1]):
        return _Product.apply(toolchain, x, matrix, start, False)
    return _by_torch(torch.addmm, start, x, matrix, **factors)


def _by_torch(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    first = args[isinstance(args[0], str)]
    if first.itemsize != 2 or not first.is_floating_point() or not first.is_cpu or multiplies_natively(first.dtype):
        return function(*args, **kwargs)
    wide = (x.float() if isinstance(x, Tensor) and x.dtype == first.dtype else x for x in args)
    return function(*wide, **kwargs).to(first.dtype)


def _other(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda toolchain, *args: _by_torch(function, *args)


OPERATORS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.linear.default: linear,
    torch.ops.aten.matmul.default: matmul,
    torch.ops.aten.addmm.default: addmm,
    torch.ops.aten.bmm.default: _other(torch.bmm),
    ops.contract: _other(ops.contract),
    ops.typed_linear: _other(ops.typed_linear),
}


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
            is_torchs = torch.is_grad_enabled() or not is_plain(gradient) or multiplies_on_tiles(gradient.dtype)
            if x is not None and (is_torchs or x.shape[-1] * gradient.shape[-1] > dense.MAX_TRANSPOSED):
                of_weight = _by_torch(torch.mm, x.flatten(0, -2).T, gradient.reshape(-1, gradient.shape[-1]))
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
