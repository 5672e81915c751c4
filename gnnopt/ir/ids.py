"""Operators that make and check vectors of ids. Each function is its reference implementation and shape rule."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.fakes import is_fake
from gnnopt.graph.structure import IdOutOfRange


def within(ids: Tensor, count: int, name: str = "the index") -> Tensor:
    """The same ids, once they are known to lie under `count`."""
    if not is_fake(ids) and ids.numel():
        least, greatest = torch.stack(ids.aminmax()).cpu().tolist()
        if least < 0 or greatest >= count:
            raise IdOutOfRange(f"{name} {least if least < 0 else greatest} is out of range for a size of {count}")
    return ids.detach()


def covers(offsets: Tensor, count: int) -> bool:
    """Whether they cut exactly `count` rows into segments."""
    return bool(len(offsets) and (offsets[0] == 0) & (offsets[-1] == count) & (offsets.diff() >= 0).all())


def members(offsets: Tensor, count: int, name: str) -> Tensor:
    """The segment of each of `count` rows."""
    if is_fake(offsets):
        return offsets.new_empty(count, dtype=torch.int64)
    if not covers(offsets, count):
        raise IdOutOfRange(f"{name} must rise from 0 to {count} and never fall, but they are {offsets.cpu().numpy()}")
    return torch.repeat_interleave(offsets.diff().long(), output_size=count)


def flat_ids(indices: Sequence[Tensor], sizes: Sequence[int], may_be_negative: bool) -> Tensor:
    """The place of `x[i, j, ...]` among the rows of `x.flatten(0, len(sizes) - 1)`, for each element of i and j."""
    total: Any = 0
    for index, size in zip(indices, sizes, strict=True):
        index = index.long()
        if may_be_negative and not is_fake(index):
            index = torch.where((index < 0) & (index >= -size), index + size, index)
        total = total * size + within(index, size, "the index")
    return total.reshape(-1)


def kept_ids(sizes: Sequence[int], kept: Sequence[int], device: torch.device) -> Tensor:
    """For each element of a tensor of these sizes: its place in a sum over all but the `kept` axes."""
    shape = [size if axis in kept else 1 for axis, size in enumerate(sizes)]
    return torch.arange(math.prod(shape), device=device).view(shape).expand(*sizes).reshape(-1)


def are_same(a: Tensor, b: Tensor) -> bool:
    return bool((a == b).all())


def has_no_negative(ids: Tensor) -> bool:
    return bool((ids >= 0).all())


def wrapped(ids: Tensor, count: int) -> Tensor:
    return ids.clone() if is_fake(ids) else ids.add(ids < 0, alpha=count)
