"""Graphs to measure on."""

import numpy as np

from gnnopt.graph.graph import Graph


def power_law(num_nodes: int, num_edges: int, seed: int = 0) -> Graph:
    """A Chung-Lu graph whose in- and out-degrees follow a power law of exponent 2.5."""
    rng = np.random.default_rng(seed)
    weights = rng.permutation(np.arange(1, num_nodes + 1) ** (-2 / 3))
    src, dst = rng.choice(num_nodes, size=(2, num_edges), p=weights / weights.sum())
    return Graph(src, dst, num_nodes)
