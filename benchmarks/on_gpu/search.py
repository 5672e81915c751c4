"""Breadth-first search, by the persistent kernel and by a loop over levels."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import gnnopt
from gnnopt.traversal.search import traced
from gnnopt.traversal.workers import Policy
from on_gpu.contest import Entrant, Figures, check, contest
from on_gpu.graphs import csr_matrix, edge_index, graph_on, small

_SOURCES = 4


def _sources(graph: gnnopt.Graph) -> list[int]:
    """Each has an out-edge."""
    return graph.src[torch.randint(graph.num_edges, (_SOURCES,), generator=torch.Generator().manual_seed(0))].tolist()


def _by_levels(matrix: Tensor, source: int) -> Tensor:
    hops = torch.full(matrix.shape[:1], -1, dtype=torch.int32, device=matrix.device)
    hops[source] = 0
    frontier = hops == 0
    for level in itertools.count(1):
        frontier = (torch.mv(matrix, frontier.float()) > 0) & (hops < 0)
        if not frontier.any():
            break
        hops.masked_fill_(frontier, level)
    return hops


def search_parity(device: str, load_per_worker: int) -> Iterator[Figures]:
    """A low load for each worker makes the kernel ask for more through its mailbox."""
    graph = small(device)
    source = _sources(graph)[0]
    hops, levels = traced(graph, source, backend="triton", policy=Policy(4, load_per_worker))
    expected = gnnopt.ops.bfs(graph, source, backend="reference")
    yield {"relative_error": check([hops], [expected], 0), "workers": [level.workers for level in levels]}


def search_speed(device: str, name: str) -> Iterator[Figures]:
    graph = graph_on(device, name)
    sources = _sources(graph)

    def cusparse() -> Entrant:
        matrix = csr_matrix(edge_index(graph), graph.num_nodes)
        return Entrant.of(lambda: [_by_levels(matrix, source) for source in sources])

    ours = Entrant.of(lambda: [gnnopt.ops.bfs(graph, source, backend="triton") for source in sources])
    yield from contest(device, ours, {"cusparse": cusparse}, 0)
