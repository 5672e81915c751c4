"""SpMM on CSR and on tiles, and the formats that it reads."""

from collections.abc import Iterator

import torch

import gnnopt
from gnnopt.graph.structure import Structure
from gnnopt.kernels.products import MIN_DENSITY
from on_gpu.contest import Entrant, Figures, check, contest, measure
from on_gpu.graphs import csr_matrix, edge_index, graph_on, small


def spmm_parity(device: str, method: str) -> Iterator[Figures]:
    graph, runs = small(device), []
    x, weight = torch.randn(graph.num_nodes, 130, device=device), torch.randn(graph.num_edges, device=device)
    for backend, dtype in (("triton", torch.float32), ("reference", torch.float64)):
        leaves = [y.to(dtype, copy=True).requires_grad_() for y in (x, weight)]
        options = {"backend": backend, "method": method if backend == "triton" else "csr"}
        outputs = [gnnopt.ops.spmm(graph, leaves[0], w, **options) for w in (None, leaves[1])]
        runs.append([*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, [x.to(dtype)] * 2)])
    yield {"relative_error": check(runs[0], runs[1], 1e-5)}


def spmm_speed(device: str, name: str, width: int) -> Iterator[Figures]:
    """`speed` is that of "auto"."""
    graph = graph_on(device, name)
    x = torch.randn(graph.num_nodes, width, device=device)

    def product(method: str) -> Entrant:
        return Entrant.of(lambda: [gnnopt.ops.spmm(graph, x, method=method, backend="triton")])

    def cusparse() -> Entrant:
        matrix = csr_matrix(edge_index(graph), len(x))
        return Entrant.of(lambda: [matrix @ x])

    yield from contest(device, product("auto"), {"cusparse": cusparse}, 1e-5)
    density = graph._structure.ordering("dst", x.device).density
    yield {"density": density, "on_tiles": density >= MIN_DENSITY}
    # Both sides of the threshold are timed, so that it can be corrected.
    check(product("tiles").results(), product("csr").results(), 1e-5)
    for method in ("csr", "tiles"):
        yield {method: measure(device, product(method))}


def formats_speed(device: str, name: str) -> Iterator[Figures]:
    """What a new graph costs, and then one that comes back. Each stage includes those before it."""
    graph = graph_on(device, name)
    (src, dst), nodes = edge_index(graph), graph.num_nodes

    def validated() -> Structure:
        return Structure(src, dst, nodes, nodes)

    stages = {
        "validated": validated,
        "tasks": lambda: ((edges := validated()).grouped("dst", src.device), edges.end("dst", src.device).tasks()),
        "ordering": lambda: validated().ordering("dst", src.device),
        "tiles": lambda: validated().tiles("dst", src.device),
    }
    for stage, build in stages.items():
        yield {stage: measure(device, Entrant(list, lambda number, build=build: build))}  # type: ignore[misc]
