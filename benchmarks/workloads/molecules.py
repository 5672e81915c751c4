"""Graph-level prediction, on a fresh batch of small graphs at every step."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg

from workloads.inputs import Built, Inputs


def mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, width))


class VirtualNodeGIN(nn.Module):
    def __init__(self, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.atom, self.out = nn.Embedding(3, width), nn.Linear(width, 1)
        self.bonds = nn.ModuleList(nn.Embedding(5, width) for _ in range(depth))
        self.convs = nn.ModuleList(pyg.GINEConv(mlp(width, 2 * width), train_eps=True) for _ in range(depth))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(depth))
        self.virtual = nn.ModuleList(mlp(width, 2 * width) for _ in range(depth))

    def forward(self, tags: Tensor, edge_index: Tensor, bond: Tensor, batch: Tensor) -> Tensor:
        h = self.atom(tags)
        virtual = h.new_zeros(batch[-1].item() + 1, h.shape[1])
        for table, conv, norm, update in zip(self.bonds, self.convs, self.norms, self.virtual, strict=True):
            h = F.dropout(norm(conv(h + virtual[batch], edge_index, table(bond))).relu(), 0.5, self.training)
            virtual = update(pyg.global_add_pool(h, batch) + virtual)
        return self.out(pyg.global_mean_pool(h, batch))


def gin_virtual(inputs: Inputs) -> Built:
    """GINE with a virtual node, the Open Graph Benchmark's baseline."""
    return VirtualNodeGIN(), lambda step: inputs.small_graphs(step, 128)


class Stack(nn.Module):
    def __init__(self, width: int, layers: Iterable[nn.Module], wants_batch: bool = False) -> None:
        super().__init__()
        self.atom, self.bond, self.out = nn.Embedding(3, width), nn.Embedding(5, width), nn.Linear(width, 1)
        self.layers, self.wants_batch = nn.ModuleList(layers), wants_batch

    def forward(self, tags: Tensor, edge_index: Tensor, bond: Tensor, batch: Tensor) -> Tensor:
        h, e = self.atom(tags), self.bond(bond)
        for layer in self.layers:
            h = layer(h, edge_index, batch, edge_attr=e) if self.wants_batch else layer(h, edge_index, e).relu()
        return self.out(pyg.global_add_pool(h, batch))


def gps(inputs: Inputs) -> Built:
    """GraphGPS: GINE beside attention within each graph, which PyG pads to the largest."""
    layers = [pyg.GPSConv(64, pyg.GINEConv(mlp(64, 64)), heads=4) for _ in range(4)]
    return Stack(64, layers, wants_batch=True), lambda step: inputs.small_graphs(step, 128)


def pna(inputs: Inputs) -> Built:
    """PNA with four aggregators, three scalers and four towers."""
    degrees = torch.from_numpy(np.bincount(np.bincount(inputs.arrays("proteins")["dst"])))
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    layers = [pyg.PNAConv(64, 64, aggregators, scalers, degrees, edge_dim=64, towers=4) for _ in range(3)]
    return Stack(64, layers), lambda step: inputs.small_graphs(step, 128)


class GatedLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.value, self.edge, self.sender, self.receiver = (nn.Linear(width, width) for _ in range(5))
        self.node_norm, self.edge_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(width)

    def forward(self, h: Tensor, e: Tensor, src: Tensor, dst: Tensor) -> tuple[Tensor, Tensor]:
        score = self.sender(h)[src] + self.receiver(h)[dst] + self.edge(e)
        gate, zero = score.sigmoid(), torch.zeros_like(h)
        mean = zero.index_add(0, dst, gate * self.value(h)[src]) / (zero.index_add(0, dst, gate) + 1e-6)
        return h + self.node_norm(self.own(h) + mean).relu(), e + self.edge_norm(score).relu()


class GatedGCN(Stack):
    def forward(self, tags: Tensor, edge_index: Tensor, bond: Tensor, batch: Tensor) -> Tensor:
        h, e = self.atom(tags), self.bond(bond)
        for layer in self.layers:
            h, e = layer(h, e, *edge_index)
        return self.out(pyg.global_mean_pool(h, batch))


def gated_gcn(inputs: Inputs) -> Built:
    """GatedGCN, whose edges carry a state with batch statistics."""
    return GatedGCN(96, [GatedLayer(96) for _ in range(4)]), lambda step: inputs.small_graphs(step, 128)
