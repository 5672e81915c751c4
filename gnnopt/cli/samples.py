"""For `gnnopt doctor`: small work that takes each kind of kernel, beside the same work in plain torch."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gnnopt
from gnnopt import models, ops
from gnnopt.graph.graph import Graph
from gnnopt.models import layers, naive
from gnnopt.profiling.measure import relative_error
from gnnopt.profiling.steps import training_step
from gnnopt.runtime import probation, trial

_WIDTH = 32


def _network(kind: Any, dropout: float = 0.0) -> Callable[[], nn.Module]:
    return partial(kind, _WIDTH, _WIDTH, _WIDTH, dropout, layers=layers)


def _trained(make: Callable[[], nn.Module], dtype: torch.dtype, graph: Graph, x: Tensor, backend: str) -> list[Tensor]:
    """Plain torch takes the same rounded numbers, in float32."""
    types = dtype, torch.float32 if backend == "reference" else dtype
    model = make().to(x.device, types[0]).to(types[1])
    x = x.to(types[0]).to(types[1]).detach().requires_grad_()
    y, *gradients = training_step(gnnopt.compile(model, backend=backend, strict=True), (graph, x))()
    return [y, torch.cat([gradient.flatten() for gradient in gradients])]


def _product(method: str, graph: Graph, x: Tensor, backend: str) -> list[Tensor]:
    given = x.detach().requires_grad_(), torch.rand(graph.num_edges).to(x).requires_grad_()
    y = ops.spmm(graph, *given, method=method, backend=backend)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), given)]


def _quantised(bits: int, graph: Graph, x: Tensor, backend: str) -> list[Tensor]:
    return [gnnopt.quantize(_network(models.GCN)().to(x), (graph, x), bits=bits, backend=backend)(graph, x)]


def _bit_product(graph: Graph, x: Tensor, backend: str) -> list[Tensor]:
    a, b = torch.randint(4, (2, 40, 200)).to(x.device)
    return [ops.bitmm(a, b.T, 2, 2, backend=backend)]


SAMPLES: dict[str, tuple[Callable[[Graph, Tensor, str], list[Tensor]], float]] = {
    "sums": (partial(_trained, _network(models.GraphSAGE), torch.float32), 1e-3),
    "attention": (partial(_trained, _network(models.GAT, 0.25), torch.float32), 1e-3),
    "maxima": (partial(_trained, _network(models.EdgeConvNet), torch.float32), 1e-3),
    "edge MLP": (partial(_trained, partial(naive.EdgeForces, _WIDTH), torch.float32), 1e-3),
    "float16": (partial(_trained, _network(models.GAT), torch.float16), 0.03),
    "bfloat16": (partial(_trained, _network(models.GAT), torch.bfloat16), 0.1),
    "spmm on CSR": (partial(_product, "csr"), 1e-3),
    "spmm on tiles": (partial(_product, "tiles"), 1e-2),
    "8 bits": (partial(_quantised, 8), 0.03),
    "2 bits": (partial(_quantised, 2), 0.1),
    "bit product": (_bit_product, 0),
    "search": (lambda graph, x, backend: [ops.bfs(graph, 0, backend=backend)], 0),
}
"""Each with the relative error that it may have. The search is last, since its kernel waits for others."""


def examine(name: str, device: torch.device) -> tuple[bool, str]:
    """Whether anything is wrong, and what was found. Kernels have their trials again, whatever is stored."""
    (work, allowed), edges = SAMPLES[name], trial.small_graph()
    graph = Graph(edges.ends["src"], edges.ends["dst"], trial.NODES).to(device)

    def results(backend: str) -> list[Tensor]:
        torch.manual_seed(0)
        return [y.cpu().double() for y in work(graph, torch.randn(trial.NODES, _WIDTH).to(device), backend)]

    with probation.afresh(), warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", gnnopt.FallbackWarning)
        error = relative_error(results("auto"), results("reference"))
    if caught:
        return True, str(caught[0].message).partition(". Its work")[0]
    return not error <= allowed, f"relative error {error:.1g} on {device}; the limit is {allowed:g}"
