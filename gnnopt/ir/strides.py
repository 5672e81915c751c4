"""How a tensor lies in memory, apart from its sizes. It decides whether `contiguous` and `reshape` copy.

x                 ()                                   x[:, :4]          ((1, DENSE), (0, GAP))
x.T               ((0, DENSE), (1, DENSE))             x[:1].expand(...) ((0, REPEAT), (1, DENSE))
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

DENSE, GAP, REPEAT = range(3)
Order = tuple[tuple[int, int], ...]
"""Each axis that is longer than one, the innermost first, and how it follows on those before. Empty if contiguous."""


def order_of(x: Tensor) -> Order:
    return () if x.is_contiguous() else order_for(x.shape, x.stride())


def order_for(shape: Sequence[int], strides: Sequence[int]) -> Order:
    found, extent = [], 1
    for axis in sorted((i for i, size in enumerate(shape) if size > 1), key=lambda i: (strides[i], -i)):
        found.append((axis, DENSE if strides[axis] == extent else GAP if strides[axis] else REPEAT))
        extent = strides[axis] * shape[axis] or extent
    axes = [axis for axis, kind in found if kind == DENSE]
    return () if 0 in shape or (len(axes) == len(found) and axes == sorted(axes, reverse=True)) else tuple(found)


def strides_for(shape: Sequence[Any], order: Order) -> list[Any]:
    strides: list[Any] = [0] * len(shape)
    extent, kinds = 1, dict(order)
    for axis in [*kinds, *(i for i in reversed(range(len(shape))) if i not in kinds)]:
        if (kind := kinds.get(axis, DENSE)) != REPEAT:
            strides[axis] = extent * (1 + kind)
            extent = strides[axis] * shape[axis]
    return strides


def in_order(x: Tensor, order: Order) -> Tensor:
    """The same numbers, laid out so. Along an axis that repeats, they must all be equal."""
    if not order:
        return x.contiguous()
    if not x.numel() or order_of(x) == order:
        return x
    part = x[tuple(slice(1 if (axis, REPEAT) in order else None) for axis in range(x.dim()))]
    made = torch.empty_strided(part.shape, strides_for(part.shape, order), dtype=x.dtype, device=x.device)
    return made.copy_(part).expand(x.shape) if part.shape != x.shape else made.copy_(part)
