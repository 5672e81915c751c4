"""The tile format for tensor cores, after FastSpMM (Wang et al., CF 2025).

Rows are reordered so that similar ones are close, and cut into windows. A window keeps only the columns in which it has
an edge, and each run of kept columns is a tile. A parallel edge takes another copy of its column.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnnopt.graph.formats import Adjacency, Ids, cut, runs, table

TILE = 16
UNIT_TILES = 32
_HASHES = 4
_SAMPLES = 256


class Tiles(NamedTuple):
    order: Ids
    """The row at each position."""
    columns: Ids
    """TILE for each tile. Padding is column 0 with an empty mask."""
    masks: Ids
    """For each kept column, a bit for each of the window's rows."""
    starts: Ids
    """For each kept column, where its edges begin in `edge_ids`."""
    edge_ids: Ids
    units: Ids
    """[window, first tile, last tile + 1, slot] of each piece of work. The slot is -1 unless the window is split."""
    splits: Ids
    """[window, first slot, last slot + 1] of each window with more than UNIT_TILES tiles."""


class Ordering(NamedTuple):
    order: Ids
    density: float
    """Edges per kept column, padding included: how often a feature row is used for each time that it is loaded."""


def best_ordering(edges: Adjacency) -> Ordering:
    """The stored order or MinHash's, whichever makes the denser tiles in a sample of windows."""
    stored = np.arange(len(edges.offsets) - 1, dtype=np.int32)
    return max((Ordering(x, _density(edges, x)) for x in (stored, _minhash_order(edges))), key=lambda x: x.density)


def _minhash_order(edges: Adjacency) -> Ids:
    """Two rows agree in each hash as often as their Jaccard similarity, so sorting by all of them nests LSH buckets."""
    neighbours, filled = edges.neighbours[: edges.offsets[-1]], np.diff(edges.offsets) > 0
    signatures = np.zeros((_HASHES, len(filled)), np.uint32)
    rng = np.random.default_rng(0)
    for signature in signatures if len(neighbours) else ():
        hashes = rng.integers(1, 2**32, int(neighbours.max()) + 1, dtype=np.uint32)
        signature[filled] = np.minimum.reduceat(hashes[neighbours], edges.offsets[:-1][filled])
    return np.lexsort(signatures).astype(np.int32)


class _Entries(NamedTuple):
    """Edges sorted by window, kept column and row."""

    places: NDArray[np.int64]
    """In the adjacency."""
    rows: NDArray[np.int64]
    """Within the window."""
    starts: NDArray[np.int64]
    """The first entry of each kept column."""
    kept: NDArray[np.int64]
    """The number of columns that each window keeps."""


def _entries(edges: Adjacency, rows: Ids) -> _Entries:
    position, places = runs(edges.offsets[rows], np.diff(edges.offsets)[rows])
    keys = (position // TILE << 31 | edges.neighbours[places]) * TILE + position % TILE
    by_key = np.argsort(keys, kind="stable")
    keys, places = keys[by_key], places[by_key]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    copy = np.zeros_like(keys)
    if len(firsts) < len(keys):
        copy = np.arange(len(keys)) - np.repeat(firsts, np.diff(firsts, append=len(keys)))
        by_copy = np.lexsort((copy, keys // TILE))
        keys, places, copy = keys[by_copy], places[by_copy], copy[by_copy]
    starts = np.flatnonzero(np.diff(keys // TILE, prepend=-1) | np.diff(copy, prepend=0))
    return _Entries(
        places, keys % TILE, starts, np.bincount(keys[starts] // TILE >> 31, minlength=-(-len(rows) // TILE))
    )


def _density(edges: Adjacency, order: Ids) -> float:
    """Windows are sampled in proportion to their edges, since a few with hubs may hold most of them."""
    if not edges.offsets[-1]:
        return 0.0
    sizes = np.add.reduceat(np.diff(edges.offsets)[order], np.arange(0, len(order), TILE))
    picked = np.searchsorted(np.cumsum(sizes), (np.arange(_SAMPLES) + 0.5) * (edges.offsets[-1] / _SAMPLES))
    windows, hits = np.unique(picked, return_counts=True)
    positions = (TILE * windows[:, None] + np.arange(TILE)).ravel()
    kept = -(-_entries(edges, order[positions[positions < len(order)]]).kept // TILE) * TILE
    return float(_SAMPLES / (hits * kept / sizes[windows]).sum())


def build_tiles(edges: Adjacency, order: Ids) -> Tiles:
    entries = _entries(edges, order)
    counts = -(-entries.kept // TILE)
    ends = np.cumsum(counts)
    slots = runs(TILE * (ends - counts), entries.kept)[1]
    columns, masks, starts = np.zeros((3, TILE * int(counts.sum())), np.int32)
    columns[slots], starts[slots] = edges.neighbours[entries.places[entries.starts]], entries.starts
    masks[slots] = np.add.reduceat(1 << entries.rows, entries.starts)

    long, short = np.flatnonzero(counts > UNIT_TILES), np.flatnonzero(counts <= UNIT_TILES)
    first, pieces, owner, begin, end = cut((ends - counts)[long], ends[long], np.full(len(long), UNIT_TILES))
    whole = table(short, (ends - counts)[short], ends[short], np.full(len(short), -1))
    units = np.concatenate([table(long[owner], begin, end, np.arange(len(owner))), whole])
    return Tiles(
        order, columns, masks, starts, edges.edge_ids[entries.places], units, table(long, first, first + pieces)
    )


def decode(tiles: Tiles) -> tuple[Ids, Ids]:
    """The row and the column of each of `edge_ids`."""
    window = np.zeros(len(tiles.columns) // TILE, np.int64)
    unit, tile = runs(tiles.units[:, 1], tiles.units[:, 2] - tiles.units[:, 1])
    window[tile] = tiles.units[unit, 0]
    slot, row = np.nonzero(np.unpackbits(tiles.masks.astype("<u2").view(np.uint8), bitorder="little").reshape(-1, TILE))
    return tiles.order[window[slot // TILE] * TILE + row], tiles.columns[slot]
