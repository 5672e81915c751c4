"""Graphs and batches for the workloads."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gnnopt.graph.formats import runs

Built = tuple[nn.Module, Callable[[int], tuple[Any, ...]]]
"""A model, and a function from a step's number to its arguments."""


@functools.cache
def _arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)


@functools.lru_cache(1)
def _copies(path: Path, scale: float, nodes: int | None) -> tuple[np.ndarray, np.ndarray, int]:
    """`scale` disjoint copies of a graph's first `nodes`: their edges, each edge's id in the file, and their nodes."""
    arrays = _arrays(path)
    index, nodes = np.stack([arrays["src"], arrays["dst"]]).astype(np.int64), nodes or int(arrays["num_nodes"])
    ids, total = np.flatnonzero((index < nodes).all(0)), max(round(nodes * scale), 1)
    index = np.concatenate([index[:, ids] + copy * nodes for copy in range(math.ceil(scale))], 1)
    kept = (index < total).all(0)
    return index[:, kept], np.tile(ids, math.ceil(scale))[kept], total


@dataclass(frozen=True)
class Inputs:
    """`scale` multiplies the graphs in a batch, or makes that many disjoint copies of a fixed graph."""

    data: Path
    scale: float = 1
    device: str = "cpu"

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        return _arrays(self.data / f"{name}.npz")

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 2)

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        """A new int64 or float32 tensor on the device."""
        x = torch.as_tensor(array)
        dtype = torch.float32 if x.is_floating_point() else torch.int64
        return x.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def rows(self, array: np.ndarray, count: int) -> Tensor:
        """The rows of `array`, repeated until there are `count`."""
        return self.tensor(array).float()[torch.arange(count, device=self.device) % len(array)]

    def edges(self, name: str, nodes: int | None = None) -> tuple[Tensor, int]:
        """`edge_index` and the node count, of the whole graph or of its first `nodes` nodes."""
        index, _, total = _copies(self.data / f"{name}.npz", self.scale, nodes)
        return self.tensor(index), total

    def small_graphs(self, step: int, count: int) -> tuple[Tensor, ...]:
        """`count` protein graphs drawn anew for each step: node tags, `edge_index`, edge tags and `batch`."""
        arrays, rng, count = self.arrays("proteins"), np.random.default_rng(step), self.scaled(count)
        sizes, lengths = np.bincount(arrays["graph_id"]), np.bincount(arrays["graph_id"][arrays["src"]])
        small = np.flatnonzero(sizes <= 100)
        picked = np.sort(rng.choice(small, count, replace=count > len(small)))
        firsts = (np.cumsum(sizes) - sizes)[picked]
        batch, nodes = runs(firsts, sizes[picked])
        owner, edges = runs((np.cumsum(lengths) - lengths)[picked], lengths[picked])
        shifts = np.cumsum(sizes[picked]) - sizes[picked] - firsts
        index, tags = (
            np.stack([arrays["src"][edges], arrays["dst"][edges]]) + shifts[owner],
            arrays["feat"][nodes].argmax(1),
        )
        return tuple(map(self.tensor, (tags, index, tags[index].sum(0), batch)))

    def atoms(self, step: int, count: int, size: int, cutoff: float = 5.0) -> tuple[Tensor, ...]:
        """`count` clusters of about `size` atoms, dense as a liquid: species, positions, `edge_index` and `batch`."""
        rng, parts, pairs, start = np.random.default_rng(step), [], [], 0
        for _ in range(self.scaled(count)):
            n = size + int(rng.integers(-size // 8, size // 8 + 1))
            side = math.ceil(n ** (1 / 3))
            cells = np.stack(np.unravel_index(np.arange(n), (side,) * 3), 1)
            parts.append(pos := 2.2 * cells + rng.uniform(-0.5, 0.5, (n, 3)))
            pairs.append(start + np.argwhere(np.triu(np.linalg.norm(pos[:, None] - pos, axis=2) <= cutoff, 1)).T)
            start += n
        index, batch = np.concatenate(pairs, 1), np.repeat(np.arange(len(parts)), [len(x) for x in parts])
        arrays = rng.integers(0, 8, start), np.concatenate(parts), np.concatenate([index, index[::-1]], 1), batch
        return tuple(map(self.tensor, arrays))

    def sample(self, step: int, name: str, seeds: int, fanouts: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """A neighbour sample as PyG's loader gives it, seeds first: the nodes' ids and `edge_index`."""
        (index, _, total), rng = _copies(self.data / f"{name}.npz", self.scale, None), np.random.default_rng(step)
        start = np.searchsorted(index[0], np.arange(total + 1))
        degrees, pairs = np.diff(start), []
        nodes = frontier = rng.choice(np.flatnonzero(degrees), seeds, replace=False)
        for fanout in fanouts:
            centre = np.repeat(frontier[degrees[frontier] > 0], fanout)
            picked = np.unique(start[centre] + (rng.random(len(centre)) * degrees[centre]).astype(np.int64))
            pairs.append(index[::-1, picked])
            frontier = np.setdiff1d(index[1, picked], nodes)
            nodes = np.concatenate([nodes, frontier])
        local = np.empty(total, np.int64)
        local[nodes] = np.arange(len(nodes))
        return self.tensor(nodes), self.tensor(local[np.concatenate(pairs, 1)])

    def relations(self, kinds: int | None = None) -> tuple[Tensor, Tensor, int, int]:
        """fb15k237 with inverse edges: `edge_index`, edge types, and the node and type counts."""
        types = self.arrays("fb15k237")["etype"]
        ends, ids, nodes = _copies(self.data / "fb15k237.npz", self.scale, None)
        index, kind, kinds = self.tensor(ends), self.tensor(types[ids]), kinds or int(types.max()) + 1
        index, kind = index[:, kind < kinds], kind[kind < kinds]
        return torch.cat([index, index.flip(0)], 1), torch.cat([kind, kind + kinds]), nodes, 2 * kinds


def normalised(index: Tensor, nodes: int) -> Tensor:
    """D^-1/2 (A + I) D^-1/2 as a COO tensor."""
    index = torch.cat([index, torch.arange(nodes, device=index.device).expand(2, -1)], 1)
    scale = torch.bincount(index[1], minlength=nodes).float().rsqrt()
    weights = scale[index[0]] * scale[index[1]]
    return torch.sparse_coo_tensor(index.flip(0), weights, (nodes, nodes), check_invariants=False).coalesce()
