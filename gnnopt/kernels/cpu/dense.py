"""Calls dense.c."""

import torch
from torch import Tensor

from gnnopt.compat.operators import multiplies_on_tiles
from gnnopt.graph.allocation import empty
from gnnopt.graph.operators import FLOATS, accumulation_type
from gnnopt.kernels.cpu.cache import call, shipped_for, storage_of
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.sequence import checked

MIN_ROWS = 1024
MIN_NUMBERS = 2**19
"""In the tall operand and the result together. Fewer stay in the cache, where torch's GEMM is as fast."""
MAX_MATRIX = 2**19
"""A larger matrix does not stay in the cache, and needs a general GEMM's blocking."""
MAX_TRANSPOSED = 2**16
"""The same for `transposed`, which keeps writing to its matrix."""

_CPU = torch.device("cpu")


def suits(x: Tensor, matrix: Tensor) -> bool:
    """Whether the product of `x` with the matrix, or with its transpose, is one for these kernels."""
    rows = x.shape[:-1].numel()
    is_small = matrix.dim() == 2 and 0 < matrix.numel() <= MAX_MATRIX
    is_tall = is_small and rows >= MIN_ROWS and rows * sum(matrix.shape) >= MIN_NUMBERS
    return is_tall and x.is_cpu and x.dtype == matrix.dtype and x.dtype in FLOATS


def product(toolchain: Toolchain, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ matrix + bias`, with one row of bias or one for each row. All but the last axis of `x` are its rows."""
    (depth, width), rows, dtype = matrix.shape, x.shape[:-1], x.dtype
    x = checked(x, (*rows, depth), dtype, _CPU)
    if multiplies_on_tiles(dtype):
        return _on_tiles(x, matrix, bias)
    if matrix.is_contiguous():
        matrix, strides = _wide(checked(matrix, (depth, width), dtype, _CPU)), (width, 1)
    else:
        matrix, strides = _wide(checked(matrix.T, (width, depth), dtype, _CPU)), (1, depth)
    addend = None if bias is None or bias.dim() == 1 else checked(bias, (*rows, width), dtype, _CPU)
    bias = None if bias is None or bias.dim() != 1 else _wide(checked(bias, (width,), dtype, _CPU))
    y = empty((*rows, width), dtype, _CPU)
    _run(toolchain, "product", dtype, (depth, width), rows.numel(), *strides, x, matrix, bias, addend, y)
    return y


def _on_tiles(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """torch's own, but into huge pages: small ones would take longer to fault in than the product takes."""
    y = empty((*x.shape[:-1], matrix.shape[1]), x.dtype, _CPU)
    if bias is None:
        torch.mm(x.flatten(0, -2), matrix, out=y.flatten(0, -2))
    else:
        torch.addmm(bias, x.flatten(0, -2), matrix, out=y.flatten(0, -2))
    return y


def transposed(
    toolchain: Toolchain, x: Tensor, y: Tensor, *, by_columns: bool, with_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """`x.T @ y`, laid out by rows or by columns, and `y.sum(0)` if it is asked for."""
    rows, depth, width, dtype = x.shape[:-1], x.shape[-1], y.shape[-1], x.dtype
    x, y = checked(x, (*rows, depth), dtype, _CPU), checked(y, (*rows, width), dtype, _CPU)
    strides = (1, depth) if by_columns else (width, 1)
    matrix = x.new_empty_strided((depth, width), strides, dtype=accumulation_type(dtype))
    total = matrix.new_empty(width) if with_sum else None
    _run(toolchain, "transposed", dtype, (depth, width), rows.numel(), *strides, x, y, matrix, total)
    return matrix.to(dtype), total if total is None else total.to(dtype)


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.itemsize == 2 else x


def _run(
    toolchain: Toolchain, name: str, dtype: torch.dtype, shape: tuple[int, int], *args: int | Tensor | None
) -> None:
    library = shipped_for(toolchain, "dense.c", dtype)
    operands = (0 if x is None else x for x in args)
    if call(getattr(library, name), torch.get_num_threads(), storage_of(dtype), *shape, *operands):
        raise MemoryError("a matrix product could not allocate its working memory")
