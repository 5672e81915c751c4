"""The layers that the networks use, for a `gnnopt.Graph` where DGL is absent.

Each has the parameters and the results of DGL's layer of the same name, so a `state_dict` serves both.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gnnopt import function as fn
from gnnopt.ops import edge_softmax


def _glorot(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_normal_(torch.empty(shape)))


def _aggregate(graph: Any, x: Tensor, reducer: Any, weight: Tensor | None = None) -> Tensor:
    with graph.local_scope():
        graph.ndata["x"] = x
        if weight is not None:
            graph.edata["w"] = weight
        graph.update_all(fn.copy_u("x", "m") if weight is None else fn.u_mul_e("x", "w", "m"), reducer("m", "y"))
        return graph.ndata["y"]


def _pair_sum(graph: Any, at_src: Tensor, at_dst: Tensor) -> Tensor:
    with graph.local_scope():
        graph.ndata["u"], graph.ndata["v"] = at_src, at_dst
        graph.apply_edges(fn.u_add_v("u", "v", "e"))
        return graph.edata["e"]


class GraphConv(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = _glorot(features, width), nn.Parameter(torch.zeros(width))

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        out_norm, in_norm = (d.to(x).clamp(min=1).rsqrt()[:, None] for d in (graph.out_degrees(), graph.in_degrees()))
        return _aggregate(graph, (x * out_norm) @ self.weight, fn.sum) * in_norm + self.bias


class SAGEConv(nn.Module):
    def __init__(self, features: int, width: int, reducer: str) -> None:
        super().__init__()
        self.fc_neigh, self.fc_self = nn.Linear(features, width, bias=False), nn.Linear(features, width)
        self.reducer = reducer

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        return self.fc_self(x) + _aggregate(graph, self.fc_neigh(x), getattr(fn, self.reducer))


class GINConv(nn.Module):
    def __init__(self, apply_func: nn.Module, reducer: str, learn_eps: bool) -> None:
        super().__init__()
        self.apply_func, self.reducer = apply_func, reducer
        self.eps = nn.Parameter(torch.zeros(1), requires_grad=learn_eps)

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        return self.apply_func((1 + self.eps) * x + _aggregate(graph, x, getattr(fn, self.reducer)))


class EdgeConv(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.theta, self.phi = nn.Linear(features, width), nn.Linear(features, width)

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        with graph.local_scope():
            graph.ndata["x"], graph.ndata["phi"] = x, self.phi(x)
            graph.apply_edges(fn.v_sub_u("x", "x", "difference"))
            graph.edata["theta"] = self.theta(graph.edata["difference"])
            graph.update_all(fn.e_add_v("theta", "phi", "m"), fn.max("m", "y"))
            return graph.ndata["y"]


class GMMConv(nn.Module):
    def __init__(self, features: int, width: int, dim: int, kernels: int) -> None:
        super().__init__()
        self.mu, self.inv_sigma = nn.Parameter(0.1 * torch.randn(kernels, dim)), nn.Parameter(torch.ones(kernels, dim))
        self.fc, self.bias = nn.Linear(features, kernels * width, bias=False), nn.Parameter(torch.zeros(width))

    def forward(self, graph: Any, x: Tensor, pseudo: Tensor) -> Tensor:
        offset = (pseudo.unsqueeze(1) - self.mu) * self.inv_sigma
        weight = torch.exp(-0.5 * offset.pow(2).sum(-1, keepdim=True))
        projected = self.fc(x).view(-1, len(self.mu), len(self.bias))
        return _aggregate(graph, projected, fn.sum, weight).sum(1) + self.bias


class GATConv(nn.Module):
    def __init__(self, features: int, width: int, heads: int, feat_drop: float, attn_drop: float) -> None:
        super().__init__()
        self.fc, self.bias = nn.Linear(features, heads * width, bias=False), nn.Parameter(torch.zeros(heads * width))
        self.attn_l, self.attn_r = _glorot(1, heads, width), _glorot(1, heads, width)
        self.feat_drop, self.attn_drop = nn.Dropout(feat_drop), nn.Dropout(attn_drop)

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        z = self.fc(self.feat_drop(x)).view(-1, *self.attn_l.shape[1:])
        scores = _pair_sum(graph, (z * self.attn_l).sum(-1, keepdim=True), (z * self.attn_r).sum(-1, keepdim=True))
        attention = self.attn_drop(edge_softmax(graph, F.leaky_relu(scores, 0.2)))
        return _aggregate(graph, z, fn.sum, attention) + self.bias.view(self.attn_l.shape)


class GATv2Conv(nn.Module):
    def __init__(self, features: int, width: int, heads: int, feat_drop: float, attn_drop: float) -> None:
        super().__init__()
        self.fc_src, self.fc_dst = nn.Linear(features, heads * width), nn.Linear(features, heads * width)
        self.attn = _glorot(1, heads, width)
        self.feat_drop, self.attn_drop = nn.Dropout(feat_drop), nn.Dropout(attn_drop)

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        x = self.feat_drop(x)
        src, dst = (fc(x).view(-1, *self.attn.shape[1:]) for fc in (self.fc_src, self.fc_dst))
        scores = (F.leaky_relu(_pair_sum(graph, src, dst), 0.2) * self.attn).sum(-1, keepdim=True)
        return _aggregate(graph, src, fn.sum, self.attn_drop(edge_softmax(graph, scores)))
