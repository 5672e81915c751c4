"""`ops.spmm`."""

from typing import Any

from torch import Tensor

from gnnopt.graph.kinds import structure_of
from gnnopt.kernels.products import METHODS
from gnnopt.runtime.spmm import spmm_on
from gnnopt.switches import check_backend


def spmm(graph: Any, x: Tensor, weight: Tensor | None = None, *, method: str = "auto", backend: str = "auto") -> Tensor:
    """For each node, the sum over its in-edges of the source's row of `x` times the edge's weight. Differentiable.

    Args:
        graph: a `gnnopt.Graph`, or a `DGLGraph` with one edge type.
        weight: a number for each edge, in the graph's edge order.
        method: "csr", "tiles" (tensor cores), or "auto" to choose from the graph's tile density.
        backend: as for `gnnopt.compile`. Except in Triton, "tiles" runs in plain torch.
    """
    check_backend(backend)
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    return spmm_on(structure_of(graph), x, weight, method, backend)
