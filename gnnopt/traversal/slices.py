"""The Binarized Row Slice format, after BerryBees (Niu and Casas, PPoPP 2025).

Sources are cut into groups of WIDTH. For each group, a destination with an edge from it has one slice: its id, and a
mask of those sources. A search tests a slice against the group's bits of the frontier.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnnopt.graph.formats import Ids
from gnnopt.graph.structure import Structure

WIDTH = 16
"""A one-bit MMA then tests 64 slices, one for each number that it returns."""


class Slices(NamedTuple):
    offsets: Ids
    """Where each group's slices begin."""
    rows: Ids
    masks: NDArray[np.int16]
    """Both end with a vector's worth of padding."""


def slices_of(graph: Structure) -> Slices:
    return graph.cache.get("slices", lambda: _build(graph))


def _build(graph: Structure) -> Slices:
    src, dst = (ids.astype(np.int64) for ids in graph.ends.values())
    keys = np.sort((src // WIDTH << 31 | dst) * WIDTH + src % WIDTH)
    starts = np.flatnonzero(np.diff(keys // WIDTH, prepend=-1))
    masks, keys = np.bitwise_or.reduceat(1 << keys % WIDTH, starts), keys[starts] // WIDTH
    offsets = np.searchsorted(keys >> 31, np.arange(-(-graph.counts["src"] // WIDTH) + 1))
    rows, masks = (np.pad(x, (0, WIDTH)) for x in (keys & 2**31 - 1, masks))
    return Slices(offsets.astype(np.int32), rows.astype(np.int32), masks.astype(np.int16))
