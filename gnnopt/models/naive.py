"""Layers written straight from their formulas, with the dense work on edges: the input that Zhang et al. optimise."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gnnopt.models.library import edge_softmax, fn


class NaiveGATConv(nn.Module):
    """Scores each edge from its endpoints' concatenated features."""

    def __init__(self, features: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.width = heads, width
        self.fc = nn.Linear(features, heads * width, bias=False)
        self.attention = nn.Parameter(nn.init.xavier_normal_(torch.empty(1, heads, 2 * width)))

    def score(self, edges: Any) -> dict[str, Tensor]:
        pair = torch.cat([edges.src["z"], edges.dst["z"]], dim=-1)
        return {"score": F.leaky_relu((pair * self.attention).sum(-1, keepdim=True), 0.2)}

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        with graph.local_scope():
            graph.ndata["z"] = self.fc(x).view(-1, self.heads, self.width)
            graph.apply_edges(self.score)
            graph.edata["a"] = edge_softmax(graph, graph.edata["score"])
            graph.update_all(lambda edges: {"m": edges.src["z"] * edges.data["a"]}, fn.sum("m", "out"))
            return graph.ndata["out"]


class NaiveEdgeConv(nn.Module):
    """Applies both linear layers on every edge."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.theta, self.phi = nn.Linear(features, width), nn.Linear(features, width)

    def message(self, edges: Any) -> dict[str, Tensor]:
        return {"m": self.theta(edges.src["x"] - edges.dst["x"]) + self.phi(edges.dst["x"])}

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        with graph.local_scope():
            graph.ndata["x"] = x
            graph.update_all(self.message, fn.max("m", "out"))
            return graph.ndata["out"]


class NaiveGMMConv(nn.Module):
    """MoNet's convolution, projecting the source's features on every edge."""

    def __init__(self, features: int, width: int, dim: int, kernels: int) -> None:
        super().__init__()
        self.kernels, self.width = kernels, width
        self.fc = nn.Linear(features, kernels * width, bias=False)
        self.mu = nn.Parameter(0.1 * torch.randn(kernels, dim))
        self.inv_sigma = nn.Parameter(torch.ones(kernels, dim))

    def message(self, edges: Any) -> dict[str, Tensor]:
        offset = (edges.data["pseudo"].unsqueeze(1) - self.mu) * self.inv_sigma
        weight = torch.exp(-0.5 * offset.pow(2).sum(-1, keepdim=True))
        return {"m": (weight * self.fc(edges.src["x"]).view(-1, self.kernels, self.width)).sum(1)}

    def forward(self, graph: Any, x: Tensor, pseudo: Tensor) -> Tensor:
        with graph.local_scope():
            graph.ndata["x"], graph.edata["pseudo"] = x, pseudo
            graph.update_all(self.message, fn.sum("m", "out"))
            return graph.ndata["out"]


class EdgeForces(nn.Module):
    """The gradient of an energy that an MLP on edges gives. `gnnopt doctor` trains it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, width))

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        src, dst = graph.edges()
        y = torch.zeros_like(x).index_add(0, dst, self.mlp(x[src] * x[dst]))
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]
