"""Stock DGL layers and their targets, PyG layers that compute the same, and the graphs that they run on."""

import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import softmax

import gnnopt
from gnnopt.graph.generate import power_law

dgl = gnnopt.import_dgl()
dglnn = importlib.import_module("dgl.nn")

WIDTH, HEADS = 64, 4
Row = dict[str, Any]


class DotAttention(pyg.MessagePassing):
    """DGL's DotGatConv. PyG's own TransformerConv would pay for three projections where this has one."""

    def __init__(self, features: int, width: int, heads: int) -> None:
        super().__init__("add", node_dim=0)
        self.fc, self.heads = nn.Linear(features, heads * width, bias=False), heads

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=self.fc(x).view(x.shape[0], self.heads, -1))

    def message(self, x_i: Tensor, x_j: Tensor, index: Tensor, ptr: Any, size_i: Any) -> Tensor:
        return x_j * softmax((x_i * x_j).sum(-1, keepdim=True) / math.sqrt(x_j.shape[-1]), index, ptr, size_i)


def _pyg_gmm(features: int, width: int, heads: int) -> nn.Module:
    layer = pyg.GMMConv(features, width, 2, 3, aggr="add", root_weight=False)
    layer.root = None  # PyG 2.8 reads this, and forgets to set it.
    return layer


class Case(NamedTuple):
    """Builders take the input's width, the width of one head, and the heads."""

    dgl: Callable[[int, int, int], nn.Module]
    pyg: Callable[[int, int, int], nn.Module]
    weights: Callable[[Any], dict[str, Tensor]]
    """PyG's `state_dict`, from DGL's layer."""
    speed_target: float
    memory_target: float
    has_heads: bool = False


CASES = {
    "GraphConv": Case(
        lambda i, o, _: dglnn.GraphConv(i, o),
        lambda i, o, _: pyg.GCNConv(i, o, cached=True, add_self_loops=False),
        lambda m: {"lin.weight": m.weight.T, "bias": m.bias},
        1.3,
        1 / 1.1,
    ),
    "SAGEConv": Case(
        lambda i, o, _: dglnn.SAGEConv(i, o, "mean"),
        lambda i, o, _: pyg.SAGEConv(i, o),
        lambda m: {"lin_l.weight": m.fc_neigh.weight, "lin_l.bias": m.fc_self.bias, "lin_r.weight": m.fc_self.weight},
        1.3,
        1 / 1.1,
    ),
    "GATConv": Case(
        dglnn.GATConv,
        lambda i, o, h: pyg.GATConv(i, o, h, add_self_loops=False),
        lambda m: {"lin.weight": m.fc.weight, "att_src": m.attn_l, "att_dst": m.attn_r, "bias": m.bias},
        6,
        3,
        has_heads=True,
    ),
    "GATv2Conv": Case(
        dglnn.GATv2Conv,
        lambda i, o, h: pyg.GATv2Conv(i, o, h, add_self_loops=False),
        lambda m: (
            m.fc_src.state_dict(prefix="lin_l.")
            | m.fc_dst.state_dict(prefix="lin_r.")
            | {"att": m.attn, "bias": torch.zeros_like(m.fc_src.bias)}
        ),
        15,
        20,
        has_heads=True,
    ),
    "DotGatConv": Case(dglnn.DotGatConv, DotAttention, lambda m: m.state_dict(), 8, 2, has_heads=True),
    "EdgeConv": Case(
        lambda i, o, _: dglnn.EdgeConv(i, o),
        lambda i, o, _: pyg.EdgeConv(nn.Linear(2 * i, o)),
        lambda m: {"nn.weight": torch.cat([m.phi.weight, -m.theta.weight], 1), "nn.bias": m.phi.bias + m.theta.bias},
        25,
        15,
    ),
    "GMMConv": Case(
        lambda i, o, _: dglnn.GMMConv(i, o, 2, 3),
        _pyg_gmm,
        lambda m: {"g": m.fc.weight.T, "mu": m.mu, "sigma": 1 / m.inv_sigma, "bias": m.bias},
        5,
        3,
    ),
}


def equal_layers(
    name: str, features: int = WIDTH, width: int = WIDTH, heads: int = HEADS
) -> tuple[nn.Module, nn.Module]:
    """DGL's layer and PyG's, with equal weights. `width` is rounded up to a multiple of the heads."""
    case = CASES[name]
    sizes = (features, -(-width // heads), heads) if case.has_heads else (features, width, 1)
    first, second = case.dgl(*sizes), case.pyg(*sizes)
    second.load_state_dict(case.weights(first))
    return first, second


class Network(nn.Module):
    """Two layers of either library, with ReLU between them and dropout before each."""

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, a: Any, b: Any) -> Tensor:
        is_pyg = isinstance(self.first, pyg.MessagePassing)
        x, graph = (a, b) if is_pyg else (b, a)
        for layer in (self.first, self.second):
            x = F.dropout(x if layer is self.first else x.relu(), 0.5, self.training)
            x = (layer(x, graph) if is_pyg else layer(graph, x)).flatten(1)
        return x


def edges_of(data: Path, name: str) -> gnnopt.Graph:
    """DATA_DIR/NAME.npz, or for NODESxEDGES a power-law graph with each edge both ways."""
    nodes, _, edges = name.partition("x")
    if not (nodes.isdigit() and edges.isdigit()):
        return gnnopt.load_graph(data / f"{name}.npz")
    half = power_law(int(nodes), int(edges) // 2)
    return gnnopt.Graph(torch.cat([half.src, half.dst]), torch.cat([half.dst, half.src]), half.num_nodes)


def with_loops(edges: gnnopt.Graph) -> Any:
    return dgl.graph((edges.src, edges.dst), num_nodes=edges.num_nodes).add_self_loop()


def inputs(name: str, graph: Any, width: int = WIDTH) -> list[Tensor]:
    """What a layer takes beside the graph."""
    x = torch.randn(graph.num_nodes(), width, requires_grad=True)
    return [x, torch.rand(graph.num_edges(), 2)] if name == "GMMConv" else [x]
