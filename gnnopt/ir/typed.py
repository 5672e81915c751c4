"""Operators for products whose matrix depends on a type. None has a shape rule: the pass that emits one gives it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.grouping import offsets_of, places
from gnnopt.graph.structure import Structure, checked_later
from gnnopt.ir.ops import Unsuited, check_types

_TILE_ROWS = (256, 128, 64, 32, 16, 8, 4, 2, 1)


class Pairs(NamedTuple):
    """The (type, row) pairs that occur, sorted by type and cut into equal tiles that each have one type."""

    of_items: Tensor
    """The place of each item's pair."""
    rows: Tensor
    """The row at each place. Spare places repeat their type's last."""
    types: Tensor
    """Of each tile."""


def pairs(types: Tensor, rows: Tensor | None, num_types: int) -> Pairs:
    """Each item has a type and reads a row; without `rows`, one of its own."""
    if not len(types):
        raise Unsuited
    rows = places(types) if rows is None else rows.long()
    bound = int(rows.max()) + 1
    if int(rows.min()) < 0:
        raise Unsuited
    least, greatest = torch.stack(types.aminmax()).tolist()
    check_types(least, greatest, num_types)
    keys, inverse = (types.long() * bound + rows).unique(return_inverse=True)
    starts = offsets_of(kinds := keys // bound, num_types).long()
    counts = starts.diff()
    # The tallest tiles that waste no more than an eighth.
    waste = torch.stack([(-counts % height).sum() for height in _TILE_ROWS]).tolist()
    height = next(height for height, spare in zip(_TILE_ROWS, waste, strict=True) if 8 * spare <= len(keys))
    tiles = (counts + height - 1) // height
    shifts = (tiles.cumsum(0) - tiles) * height - starts[:-1]
    of_tiles = places(counts).repeat_interleave(tiles)
    of_places = of_tiles.repeat_interleave(height)
    sources = torch.minimum(places(of_places) - shifts[of_places], starts[of_places + 1] - 1)
    return Pairs((places(keys) + shifts[kinds])[inverse], (keys % bound)[sources], of_tiles)


def tiled_product(x: Tensor, matrices: Tensor) -> Tensor:
    """Rows [places, blocks, m, k] times the matrices [tiles, blocks, k, n] of their tiles."""
    tiles, (_, blocks, m, k) = len(matrices), x.shape
    y = x.reshape(tiles, -1, blocks, m, k).transpose(1, 2).reshape(tiles, blocks, -1, k) @ matrices
    return y.view(tiles, blocks, -1, m, y.shape[-1]).transpose(1, 2).reshape(len(x), blocks, m, -1)


def union(graphs: Sequence[Structure], device: torch.device) -> Structure:
    """The edges of one graph after another's."""
    if not any(graph.num_edges for graph in graphs):
        raise Unsuited
    src, dst = (torch.cat([graph.ids(side, device) for graph in graphs]) for side in ("src", "dst"))
    return checked_later(src, dst, graphs[0].counts["src"], graphs[0].counts["dst"])


def origins(graphs: Sequence[Structure], device: torch.device) -> Tensor:
    """Which graph each edge of their union comes from."""
    return torch.repeat_interleave(torch.tensor([graph.num_edges for graph in graphs], device=device))


def edge_scales(
    graphs: Sequence[Structure],
    scales: Sequence[Sequence[tuple[Tensor | None, bool, bool]]],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """For each edge of a union, the product of its graph's scales.

    A scale is its numbers, or None for the degree; whether it is on destinations; and whether it divides.
    """
    parts = []
    for graph, own in zip(graphs, scales, strict=True):
        parts.append(torch.ones(graph.num_edges, dtype=dtype, device=device))
        for numbers, is_on_nodes, divides in own:
            numbers = graph.degree("dst", dtype, device).clamp(min=1) if numbers is None else numbers
            factor = (1 / numbers if divides else numbers).reshape(-1)
            # On a node with no edge it would have made NaN.
            if is_on_nodes and not factor.isfinite().all():
                raise Unsuited
            parts[-1] = parts[-1] * (factor.index_select(0, graph.ids("dst", device)) if is_on_nodes else factor)
    return torch.cat(parts)
