"""Many slices of one tensor, read or written at once. None has a shape rule: the pass that emits one gives it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from gnnopt.ir.ops import Unsuited

Bounds = Sequence[tuple[int | None, int | None]]


def _cuts(bounds: Bounds, length: int) -> tuple[list[int], list[int]] | None:
    """The sizes of the slices and the gaps round them, in order, and each slice's place there. None if two overlap."""
    spans = [range(length)[start:end] for start, end in bounds]
    order = sorted(range(len(spans)), key=lambda i: (spans[i].start, len(spans[i])))
    ends = [0, *(x for i in order for x in (spans[i].start, spans[i].start + len(spans[i]))), length]
    sizes, places = [b - a for a, b in pairwise(ends)], {i: 2 * place + 1 for place, i in enumerate(order)}
    return None if min(sizes) < 0 else (sizes, [places[i] for i in range(len(spans))])


def read_slices(x: Tensor, dim: int, bounds: Bounds) -> list[Tensor]:
    """Their gradients are joined once, where each by itself would be padded to the whole."""
    if (cuts := _cuts(bounds, x.shape[dim])) is None:
        return [torch.ops.aten.slice(x, dim, *ends) for ends in bounds]
    parts = x.split(cuts[0], dim)
    return [parts[place] for place in cuts[1]]


def are_apart(bounds: Bounds, length: int) -> bool:
    return _cuts(bounds, length) is not None


def read_apart(x: Tensor, dim: int, bounds: Bounds) -> list[Tensor]:
    """As `read_slices`, for a rewrite which holds only if no two overlap."""
    if not are_apart(bounds, x.shape[dim]):
        raise Unsuited
    return read_slices(x, dim, bounds)


def write_slices(x: Tensor, dim: int, bounds: Bounds, values: Sequence[Tensor]) -> Tensor:
    if (cuts := _cuts(bounds, x.shape[dim])) is None:
        for ends, part in zip(bounds, values, strict=True):
            x = x.slice_scatter(part, dim, *ends)
        return x
    written = dict(zip(cuts[1], values, strict=True))
    return torch.cat([written.get(place, part) for place, part in enumerate(x.split(cuts[0], dim))], dim)
