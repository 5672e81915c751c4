"""CSR and CSC built by torch's operators, on whichever device holds the ids, and what other formats are made with."""

from typing import NamedTuple

import torch
from torch import Tensor


class Grouped(NamedTuple):
    """An `Adjacency` as int32 tensors, with no padding."""

    offsets: Tensor
    neighbours: Tensor
    edge_ids: Tensor


def offsets_of(ordered: Tensor, count: int) -> Tensor:
    """Where each number up to `count` begins in a sorted vector."""
    numbers = torch.arange(count + 1, dtype=ordered.dtype, device=ordered.device)
    return torch.searchsorted(ordered, numbers, out_int32=True)


def places(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)


def runs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For runs laid end to end: the run that each element is in, and its place there. The host waits for the total."""
    ends = lengths.cumsum(0)
    elements = torch.arange(int(ends[-1]) if len(ends) else 0, device=lengths.device)
    owner = torch.searchsorted(ends, elements, right=True)
    return owner, elements - (ends - lengths)[owner]


def copies(ordered: Tensor) -> Tensor:
    """For each number of a sorted vector, how many equals precede it."""
    return places(ordered) - torch.searchsorted(ordered, ordered)


def table(*columns: Tensor) -> Tensor:
    return torch.stack(columns, 1).int()
