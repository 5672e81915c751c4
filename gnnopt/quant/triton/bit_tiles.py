"""The adjacency as one-bit tiles of 8 x 128, the operand of a one-bit MMA. Tiles with no edge are left out."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from gnnopt.graph.grouping import copies, offsets_of, runs

ROWS, COLUMNS = 8, 128


class BitTiles(NamedTuple):
    offsets: Tensor
    """Where the tiles of each group of rows begin."""
    blocks: Tensor
    """Which run of COLUMNS columns each tile covers. A parallel edge lies in a further tile over the same run."""
    words: Tensor
    """32 for each tile: four for each row in turn."""


def build_bit_tiles(rows: Tensor, columns: Tensor, num_rows: int) -> BitTiles:
    """From validated edges, on their device."""
    rows, columns = rows.long(), columns.long()
    keys = (rows // ROWS << 24 | columns // COLUMNS) * (ROWS * COLUMNS) + rows % ROWS * COLUMNS + columns % COLUMNS
    keys = keys.sort().values
    bit, copy = keys % (ROWS * COLUMNS), copies(keys)
    places, tile = (keys // (ROWS * COLUMNS)).unique_consecutive(return_inverse=True)
    layers = places.new_zeros(len(places)).scatter_reduce_(0, tile, copy + 1, "amax")
    tile, places = (layers.cumsum(0) - layers)[tile] + copy, places[runs(layers)[0]]
    blocks = F.pad(places & 2**24 - 1, (0, 1)).int()
    words = blocks.new_zeros(32 * max(len(places), 1)).index_add_(0, 32 * tile + bit // 32, (1 << bit % 32).int())
    return BitTiles(offsets_of(places >> 24, -(-num_rows // ROWS)), blocks, words)
