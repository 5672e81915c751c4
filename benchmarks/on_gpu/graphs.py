"""Graphs by name, made on the device."""

import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor

import gnnopt

_INSIDE = 0.95
"""The share of edges that stay within a community."""


@functools.lru_cache(1)
def graph_on(device: str, name: str) -> gnnopt.Graph:
    """An .npz file; NODESxEDGES for a power law; or NODESxEDGESxSIZE for communities of that size, dense in tiles."""
    if name.endswith(".npz"):
        return gnnopt.load_graph(Path(name)).to(device)
    nodes, edges, *size = map(int, name.split("x"))
    generator = torch.Generator(device).manual_seed(0)

    def uniform() -> Tensor:
        return torch.rand(edges, dtype=torch.float64, generator=generator, device=device)

    if not size:
        # The node of rank r is drawn in proportion to r ** (-2 / 3), so degrees have the exponent 2.5.
        shuffle = torch.randperm(nodes, generator=generator, device=device)
        return gnnopt.Graph(shuffle[(nodes * uniform() ** 3).long()], shuffle[(nodes * uniform() ** 3).long()], nodes)
    dst = (nodes * uniform()).long()
    near = (dst - dst % size[0] + (size[0] * uniform()).long()) % nodes
    pairs = (torch.where(uniform() < _INSIDE, near, (nodes * uniform()).long()) * nodes + dst).unique()
    return gnnopt.Graph(pairs // nodes, pairs % nodes, nodes)


def small(device: str) -> gnnopt.Graph:
    """With hubs on a GPU, and small enough for the interpreter on a CPU."""
    return graph_on(device, "12x30" if device == "cpu" else "2000x60000")


def edge_index(graph: gnnopt.Graph) -> Tensor:
    return torch.stack([graph.src, graph.dst])


def csr_matrix(index: Tensor, nodes: int, weights: Tensor | None = None) -> Tensor:
    """With a row for each destination, as cuSPARSE likes it best: made once, with 32-bit ids."""
    weights = torch.ones(index.shape[1], device=index.device) if weights is None else weights
    matrix = torch.sparse_coo_tensor(index.flip(0), weights, (nodes, nodes), check_invariants=False)
    with warnings.catch_warnings(action="ignore"):  # That CSR is in beta.
        matrix = matrix.coalesce().to_sparse_csr()
    parts = matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values()
    return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)
