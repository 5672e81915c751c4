"""Fits a polynomial to a function of one number on each of some intervals, and checks it against the function.

The polynomial's derivative meets the function's at Chebyshev nodes, so that no slope comes from a difference of values.
It is checked where its error peaks: between those nodes, and at both ends.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

Function = Callable[[Tensor], Sequence[Tensor]]
"""From n numbers to some matrices of n rows, in the numbers' type."""

_SLACK = {torch.float32: 4, torch.float64: 16}
"""A fit is exact to rounding if it errs by at most this many times what the function itself does.

In float64, the values that it is made from and checked with have that error too.
"""
_DEGREES = ((1e-4, 3), (1e-7, 5), (0.0, 9))
"""The least relative error that each reaches with a hundred or so intervals."""


def degree_for(dtype: torch.dtype, tolerance: float) -> int:
    return next(degree for least, degree in _DEGREES if max(tolerance, torch.finfo(dtype).eps) >= least)


def fit(
    function: Function, centres: Tensor, radii: Tensor, dtype: torch.dtype, tolerance: float
) -> tuple[list[Tensor], Tensor]:
    """For each result, its coefficients [intervals, powers * width] in (x - centre) / radius. Then which fits hold."""
    degree = degree_for(dtype, tolerance)
    nodes, peaks = chebyshev.chebpts1(degree), chebyshev.chebpts2(degree + 1)
    centres, radii = centres[:, None], radii[:, None]
    # As one matrix, these two would cost a float64 fit three digits.
    series = torch.from_numpy(np.linalg.inv(chebyshev.chebvander(nodes, degree - 1)))
    powers = [np.pad(chebyshev.cheb2poly(np.eye(i + 1)[i]), (0, degree - 1 - i)) for i in range(degree)]
    integral = torch.from_numpy(np.stack(powers, 1) / np.c_[1 : degree + 1])
    # Both precisions see the same points.
    points = (centres + radii * torch.from_numpy(peaks)).float()
    exponents, t = torch.arange(degree + 1), ((points - centres) / radii)[..., None]
    bases = t**exponents, exponents * t ** (exponents - 1).clamp(min=0) / radii[..., None]
    samples = _with_slopes(function, torch.cat([centres + radii * torch.from_numpy(nodes), points.double()], 1))
    eps, tables, holds = torch.finfo(dtype).eps, [], torch.ones(len(centres), dtype=torch.bool)
    for (y, slope), rounded in zip(samples, _with_slopes(function, points), strict=True):
        table = torch.cat([y[:, degree // 2, None], integral @ (series @ slope[:, :degree]) * radii[..., None]], 1)
        wanted = y[:, degree:], slope[:, degree:]
        sizes = [x.abs().amax(1) for x in wanted]
        # A flat function has no slope to measure an error by.
        sizes[1] += sizes[0] / (centres.abs() + radii)
        for basis, exact, single, size in zip(bases, wanted, rounded, sizes, strict=True):
            noise = (single - exact).abs().amax(1) * (eps / torch.finfo(torch.float32).eps)
            allowed = torch.maximum(_SLACK[dtype] * (noise + eps * size), tolerance / 2 * exact.abs().amax(1))
            error = (basis @ table - exact).abs().amax(1)
            holds &= ((error <= allowed + torch.finfo(dtype).tiny) & allowed.isfinite()).all(1)
        tables.append(table.flatten(1).to(dtype))
    return tables, holds


@torch.enable_grad()
def _with_slopes(function: Function, points: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each row depends on one number, so two backward passes give every slope. Forward mode takes a second to load."""
    x = points.flatten().requires_grad_()
    results = function(x)
    seeds = [torch.zeros_like(y, requires_grad=True) for y in results]
    total = torch.stack([(y * seed).sum() for y, seed in zip(results, seeds, strict=True)]).sum()
    (weighted,) = torch.autograd.grad(total, x, create_graph=True)
    slopes = torch.autograd.grad(weighted.sum(), seeds, materialize_grads=True)
    shape = (*points.shape, -1)
    return [(y.detach().reshape(shape), slope.reshape(shape)) for y, slope in zip(results, slopes, strict=True)]
