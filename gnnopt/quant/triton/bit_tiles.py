"""The adjacency as one-bit tiles of 8 x 128, the operand of a one-bit MMA. Tiles with no edge are left out."""

from typing import NamedTuple

import numpy as np

from gnnopt.graph.formats import Adjacency, Ids

ROWS, COLUMNS = 8, 128


class BitTiles(NamedTuple):
    offsets: Ids
    """Where the tiles of each group of rows begin."""
    blocks: Ids
    """Which run of COLUMNS columns each tile covers. A parallel edge lies in a further tile over the same run."""
    words: Ids
    """32 for each tile: four for each row in turn."""


def build_bit_tiles(edges: Adjacency) -> BitTiles:
    degrees = np.diff(edges.offsets)
    keys = np.sort(np.repeat(np.arange(len(degrees)), degrees) << 31 | edges.neighbours[: edges.offsets[-1]])
    rows, columns = keys >> 31, keys & 2**31 - 1
    copy = np.arange(len(keys)) - np.searchsorted(keys, keys)
    places, tile = np.unique(rows // ROWS << 24 | columns // COLUMNS, return_inverse=True)
    copies = np.zeros(len(places), np.int64)
    np.maximum.at(copies, tile, copy + 1)
    tile, places = (np.cumsum(copies) - copies)[tile] + copy, np.repeat(places, copies)
    words = np.zeros(32 * max(len(places), 1), np.uint32)
    np.add.at(words, tile * 32 + rows % ROWS * 4 + columns % COLUMNS // 32, (1 << columns % 32).astype(np.uint32))
    offsets = np.searchsorted(places >> 24, np.arange(-(-len(degrees) // ROWS) + 1))
    return BitTiles(offsets.astype(np.int32), np.append(places & 2**24 - 1, 0).astype(np.int32), words.view(np.int32))
