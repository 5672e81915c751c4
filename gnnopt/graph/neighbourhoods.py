"""Sets of nodes and the edges that touch them."""

from typing import Any

import numpy as np
import torch

from gnnopt.graph.formats import Adjacency, Ids, runs
from gnnopt.graph.structure import checked_ids


def node_ids(name: str, nodes: Any, count: int) -> Ids:
    """One id, a sequence of them, or a mask over all nodes."""
    nodes = np.atleast_1d(nodes.numpy(force=True) if isinstance(nodes, torch.Tensor) else np.asarray(nodes))
    return checked_ids(name, np.flatnonzero(nodes) if nodes.dtype == bool and nodes.shape == (count,) else nodes, count)


def edges_of(edges: Adjacency, rows: np.ndarray) -> Ids:
    return edges.edge_ids[runs(edges.offsets[rows], edges.offsets[rows + 1] - edges.offsets[rows])[1]]
