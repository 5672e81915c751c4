"""The Binarized Row Slice format, after BerryBees (Niu and Casas, PPoPP 2025).

Sources are cut into groups of WIDTH. For each group, a destination with an edge from it has one slice: its id, and a
mask of those sources. A search tests a slice against the group's bits of the frontier.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.graph.grouping import offsets_of
from gnnopt.graph.structure import SIDES, Structure

WIDTH = 16
"""A one-bit MMA then tests 64 slices, one for each number that it returns."""
_BITS = WIDTH.bit_length() - 1
_CPU = torch.device("cpu")


class Slices(NamedTuple):
    offsets: Tensor
    """Where each group's slices begin."""
    rows: Tensor
    masks: Tensor
    """int16. Both end with a vector's worth of padding."""

    @property
    def size(self) -> int:
        return len(self.rows) - WIDTH


def slices_of(graph: Structure, device: torch.device = _CPU) -> Slices:
    return graph.cache.get(("slices", device), lambda: _build(graph, device))


def _build(graph: Structure, device: torch.device) -> Slices:
    src, dst = (graph.ids(side, device) for side in SIDES)
    keys = (src >> _BITS).long().bitwise_left_shift_(31).bitwise_or_(dst).mul_(WIDTH).bitwise_or_(src & WIDTH - 1)
    # On the host NumPy sorts over twice as fast.
    keys = (torch.from_numpy(np.sort(keys.numpy())) if keys.is_cpu else keys.sort().values).unique_consecutive()
    pairs, which = (keys >> _BITS).unique_consecutive(return_inverse=True)
    masks = src.new_zeros(len(pairs) + WIDTH).index_add_(0, which, 1 << (keys.int() & WIDTH - 1))
    offsets = offsets_of(pairs >> 31, -(-graph.counts["src"] // WIDTH))
    return Slices(offsets, F.pad(pairs.int() & 2**31 - 1, (0, WIDTH)), masks.short())
