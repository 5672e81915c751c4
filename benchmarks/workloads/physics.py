"""Simulation and point clouds."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg

from workloads.inputs import Built, Inputs


def mlp(*widths: int, act: Callable[[], nn.Module] = nn.SiLU) -> nn.Module:
    return nn.Sequential(*[m for a, b in pairwise(widths) for m in (nn.Linear(a, b), act())][:-1])


def total(values: Tensor, index: Tensor, like: Tensor) -> Tensor:
    return values.new_zeros(len(like), *values.shape[1:]).index_add(0, index, values)


class MeshNet(nn.Module):
    def __init__(self, width: int = 128, depth: int = 4) -> None:
        super().__init__()

        def block(given: int) -> nn.Module:
            return nn.Sequential(mlp(given, width, width, width, act=nn.ReLU), nn.LayerNorm(width))

        self.node_in, self.edge_in, self.out = block(11), block(4), mlp(width, width, 3)
        self.edges = nn.ModuleList(block(3 * width) for _ in range(depth))
        self.nodes = nn.ModuleList(block(2 * width) for _ in range(depth))

    def forward(self, x: Tensor, e: Tensor, edge_index: Tensor) -> Tensor:
        (src, dst), h, e = edge_index, self.node_in(x), self.edge_in(e)
        for edge, node in zip(self.edges, self.nodes, strict=True):
            e = e + edge(torch.cat([e, h[src], h[dst]], 1))
            h = h + node(torch.cat([h, total(e, dst, h)], 1))
        return self.out(h)


def mesh(inputs: Inputs) -> Built:
    """MeshGraphNet on part of a finite-element mesh."""
    index, nodes = inputs.edges("copter2", 6000)
    args = inputs.tensor(torch.randn(nodes, 11)), inputs.tensor(torch.randn(index.shape[1], 4)), index
    return MeshNet(), lambda step: args


class Equivariant(nn.Module):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.species, self.out = nn.Embedding(8, width), mlp(width, width, 1)
        self.messages = nn.ModuleList(mlp(2 * width + 1, width, width) for _ in range(depth))
        self.moves = nn.ModuleList(mlp(width, width, 1) for _ in range(depth))
        self.updates = nn.ModuleList(mlp(2 * width, width, width) for _ in range(depth))

    def forward(self, species: Tensor, pos: Tensor, edge_index: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        (src, dst), h = edge_index, self.species(species)
        for message, move, update in zip(self.messages, self.moves, self.updates, strict=True):
            offset = pos[dst] - pos[src]
            m = F.silu(message(torch.cat([h[dst], h[src], offset.square().sum(1, keepdim=True)], 1)))
            pos = pos + total(offset * move(m).tanh(), dst, pos) / 30
            h = h + update(torch.cat([h, total(m, dst, h) / 30], 1))
        return pyg.global_add_pool(self.out(h), batch), pos


def egnn(inputs: Inputs) -> Built:
    """EGNN, which updates features and coordinates."""
    return Equivariant(), lambda step: inputs.atoms(step, 16, 80)


class Clouds(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (3, 64, 64, 128)) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2 * a, b, 1, bias=False), nn.BatchNorm2d(b), nn.LeakyReLU(0.2))
            for a, b in pairwise(widths)
        )
        self.out = nn.Linear(widths[-1], 40)

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        cloud = torch.arange(len(x))[:, None, None]
        for layer in self.layers:
            other, own = x[cloud, neighbours], x[:, :, None].expand(-1, -1, neighbours.shape[2], -1)
            x = layer(torch.cat([other - own, own], 3).permute(0, 3, 1, 2)).max(3).values.transpose(1, 2)
        return self.out(x.max(1).values)


def dgcnn(inputs: Inputs) -> Built:
    """DGCNN as point-cloud code writes it: a table of 20 neighbours, 1 x 1 convolutions and batch statistics."""
    pos = inputs.rows(inputs.arrays("shapes1024")["pos"].reshape(8, 1024, 3), inputs.scaled(8))
    args = pos, torch.cdist(pos, pos).topk(20, largest=False).indices
    return Clouds(), lambda step: args
