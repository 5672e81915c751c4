"""The tile format for tensor cores, after FastSpMM (Wang et al., CF 2025).

Rows are reordered so that similar ones are close, and cut into windows. A window keeps only the columns in which it has
an edge, and each run of kept columns is a tile. A parallel edge takes another copy of its column.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.graph.grouping import Grouped, copies, offsets_of, places, runs, table

TILE = 16
UNIT_TILES = 32
_HASHES = (0x2C1B3C6D, 0x297A2D39, 0x21F0AAAD, 0x735A2D97)
"""An odd multiplier for each."""
_LOW_BITS = 2**31 - 1
_SAMPLES = 256


class Tiles(NamedTuple):
    order: Tensor
    """The row at each position."""
    columns: Tensor
    """TILE for each tile. Padding is column 0 with an empty mask."""
    masks: Tensor
    """For each kept column, a bit for each of the window's rows."""
    starts: Tensor
    """For each kept column, where its edges begin in `edge_ids`."""
    edge_ids: Tensor
    units: Tensor
    """[window, first tile, last tile + 1, slot] of each piece of work. The slot is -1 unless the window is split."""
    splits: Tensor
    """[window, first slot, last slot + 1] of each window with more than UNIT_TILES tiles."""
    slots: int


class Ordering(NamedTuple):
    order: Tensor
    density: float
    """Edges per kept column, padding included: how often a feature row is used for each time that it is loaded."""


def best_ordering(edges: Grouped) -> Ordering:
    """The stored order or MinHash's, whichever makes the denser tiles in a sample of windows."""
    orders = places(edges.offsets[1:]), _minhash_order(edges)
    return max((Ordering(x.int(), _density(edges, x)) for x in orders), key=lambda x: x.density)


def _minhash_order(edges: Grouped) -> Tensor:
    """Two rows agree in each hash as often as their Jaccard similarity, so sorting by all of them nests LSH buckets."""
    degrees = edges.offsets.diff()
    rows, order = runs(degrees)[0], places(degrees)
    columns = torch.arange(int(edges.neighbours.max()) + 1 if len(rows) else 0, device=rows.device)
    for multiplier in _HASHES:
        # Arithmetic and not a generator, so that every device finds the same order.
        hashes = columns + multiplier
        for _ in range(3):
            hashes = (hashes ^ hashes >> 15) * multiplier & _LOW_BITS
        signatures = torch.full_like(degrees, _LOW_BITS)
        signatures.scatter_reduce_(0, rows, hashes.int()[edges.neighbours], "amin")
        order = order[signatures[order].argsort(stable=True)]
    return order


class _Entries(NamedTuple):
    """Edges sorted by window, kept column and row."""

    places: Tensor
    """In the adjacency."""
    rows: Tensor
    """Within the window."""
    is_first: Tensor
    """Whether an entry begins a kept column."""
    kept: Tensor
    """The number of columns that each window keeps."""


def _entries(edges: Grouped, rows: Tensor) -> _Entries:
    position, step = runs(edges.offsets.diff()[rows])
    where = edges.offsets[rows][position] + step
    keys, by_key = ((position // TILE << 31 | edges.neighbours[where]) * TILE + position % TILE).sort(stable=True)
    where, copy = where[by_key], copies(keys)
    if copy.any():
        by_copy = copy.argsort(stable=True)
        by_copy = by_copy[(keys // TILE)[by_copy].argsort(stable=True)]
        keys, where, copy = keys[by_copy], where[by_copy], copy[by_copy]
    before = keys.new_full((1,), -1)
    is_first = ((keys // TILE).diff(prepend=before) | copy.diff(prepend=before)) != 0
    kept = offsets_of(keys[is_first] // TILE >> 31, -(-len(rows) // TILE)).diff().long()
    return _Entries(where, keys % TILE, is_first, kept)


def _density(edges: Grouped, order: Tensor) -> float:
    """Windows are sampled in proportion to their edges, since a few with hubs may hold most of them."""
    if not (count := len(edges.neighbours)):
        return 0.0
    sizes = F.pad(edges.offsets.diff()[order], (0, -len(order) % TILE)).view(-1, TILE).sum(1)
    samples = (2 * torch.arange(_SAMPLES, device=order.device) + 1) * count // (2 * _SAMPLES)
    windows, hits = torch.searchsorted(sizes.cumsum(0), samples, right=True).unique_consecutive(return_counts=True)
    positions = (TILE * windows[:, None] + torch.arange(TILE, device=order.device)).flatten()
    kept = -(-_entries(edges, order[positions[positions < len(order)]]).kept // TILE) * TILE
    return _SAMPLES / float(((hits * kept).double() / sizes[windows]).sum())


def build_tiles(edges: Grouped, order: Tensor) -> Tiles:
    entries = _entries(edges, order)
    counts, firsts = -(-entries.kept // TILE), entries.is_first.nonzero()[:, 0]
    ends = counts.cumsum(0)
    begins, (window, column) = ends - counts, runs(entries.kept)
    slots = TILE * begins[window] + column
    columns, masks, starts = (order.new_zeros(TILE * int(counts.sum())) for _ in range(3))
    columns[slots], starts[slots] = edges.neighbours[entries.places[firsts]], firsts.int()
    masks.index_add_(0, slots[entries.is_first.cumsum(0) - 1], (1 << entries.rows).int())

    long, short = (counts > UNIT_TILES).nonzero()[:, 0], (counts <= UNIT_TILES).nonzero()[:, 0]
    pieces = -(-counts[long] // UNIT_TILES)
    owner, number = runs(pieces)
    begin = begins[long][owner] + UNIT_TILES * number
    split = table(long[owner], begin, torch.minimum(begin + UNIT_TILES, ends[long][owner]), places(owner))
    units = torch.cat([split, table(short, begins[short], ends[short], torch.full_like(short, -1))])
    splits = table(long, pieces.cumsum(0) - pieces, pieces.cumsum(0))
    return Tiles(order, columns, masks, starts, edges.edge_ids[entries.places], units, splits, len(owner))


def decode(tiles: Tiles) -> tuple[Tensor, Tensor]:
    """The row and the column of each of `edge_ids`."""
    units = tiles.units[tiles.units[:, 1].argsort()]
    window = units[runs(units[:, 2] - units[:, 1])[0], 0]
    bits = torch.arange(TILE, dtype=torch.int32, device=units.device)
    slot, row = (tiles.masks[:, None] >> bits & 1).nonzero().unbind(1)
    return tiles.order[window[slot // TILE] * TILE + row], tiles.columns[slot]
