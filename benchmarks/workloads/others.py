"""Kinds of model for which the compiler was not tuned. They show what a new model can expect."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg

from workloads.inputs import Built, Inputs


class BondNetwork(nn.Module):
    def __init__(self, width: int = 200, depth: int = 3) -> None:
        super().__init__()
        self.start, self.update = nn.Linear(3 + 5, width, bias=False), nn.Linear(width, width, bias=False)
        self.readout, self.depth = nn.Linear(3 + width, width), depth
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, atoms: Tensor, bonds: Tensor, edge_index: Tensor, reverse: Tensor, batch: Tensor) -> Tensor:
        src, dst = edge_index

        def incoming(h: Tensor) -> Tensor:
            return h.new_zeros(len(atoms), h.shape[1]).scatter_add(0, dst[:, None].expand_as(h), h)

        first = self.start(torch.cat([atoms[src], bonds], 1))
        h = first.relu()
        for _ in range(self.depth - 1):
            h = (first + self.update(incoming(h)[src] - h[reverse])).relu()
        return self.head(pyg.global_mean_pool(self.readout(torch.cat([atoms, incoming(h)], 1)).relu(), batch))


def dmpnn(inputs: Inputs) -> Built:
    """D-MPNN, whose state is on directed bonds, and where no bond hears from its own reverse."""

    def batch(step: int) -> tuple[Tensor, ...]:
        tags, index, bond, owner = inputs.small_graphs(step, 128)
        forwards, backwards = ((a * len(tags) + b).argsort() for a, b in (index, index.flip(0)))
        reverse = torch.empty_like(forwards).scatter_(0, forwards, backwards)
        return F.one_hot(tags, 3).float(), F.one_hot(bond, 5).float(), index, reverse, owner

    return BondNetwork(), batch


class Diffusion(nn.Module):
    def __init__(self, given: int, width: int, hops: int = 2) -> None:
        super().__init__()
        self.mix, self.hops = nn.Linear(given * (hops + 1), width), hops

    def forward(self, x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
        powers = [x]
        for _ in range(self.hops):
            messages = weight[:, None] * powers[-1][:, edge_index[0]]
            powers.append(torch.zeros_like(x).index_add(1, edge_index[1], messages))
        return self.mix(torch.cat(powers, -1))


class Forecaster(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.gates, self.candidate = Diffusion(2 + width, 2 * width), Diffusion(2 + width, width)
        self.out, self.width = nn.Linear(width, 1), width

    def forward(self, history: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
        h = history.new_zeros(*history.shape[1:3], self.width)
        for x in history:
            reset, keep = self.gates(torch.cat([x, h], -1), edge_index, weight).sigmoid().chunk(2, -1)
            h = keep * h + (1 - keep) * self.candidate(torch.cat([x, reset * h], -1), edge_index, weight).tanh()
        return self.out(h)


def dcrnn(inputs: Inputs) -> Built:
    """A diffusion GRU over six time steps, on a batch of signals `[batch, nodes, width]` that share one mesh."""
    index, nodes = inputs.edges("copter2", 1000)
    weight = 1 / torch.bincount(index[1], minlength=nodes)[index[1]]
    return Forecaster(), lambda step: (
        inputs.tensor(np.random.default_rng(step).normal(size=(6, 8, nodes, 2))),
        index,
        weight,
    )


class SetNetwork(nn.Module):
    def __init__(self, given: int, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.convs = nn.ModuleList(pyg.HypergraphConv(width if i else given, width) for i in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.out = nn.Linear(width, 10)

    def forward(self, x: Tensor, incidence: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.dropout(F.elu(norm(conv(x, incidence))), 0.2, self.training)
        return self.out(x).log_softmax(-1)


def hypergraph(inputs: Inputs) -> Built:
    """Hypergraph convolution. Each product's neighbours form one hyperedge."""
    incidence, nodes = inputs.edges("amazon_computers")
    x = inputs.rows(inputs.arrays("amazon_computers")["feat"], nodes)
    return SetNetwork(x.shape[1]), lambda step: (x, incidence)


class PoolingNetwork(nn.Module):
    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.convs = nn.ModuleList(pyg.GraphConv(width if i else 8, width) for i in range(depth))
        self.pools = nn.ModuleList(pyg.TopKPooling(width, ratio=0.8) for _ in range(depth))
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        summaries = []
        for conv, pool in zip(self.convs, self.pools, strict=True):
            x, edge_index, _, batch, _, _ = pool(conv(x, edge_index).relu(), edge_index, None, batch)
            summaries.append(torch.cat([pyg.global_max_pool(x, batch), pyg.global_mean_pool(x, batch)], 1))
        return self.head(torch.stack(summaries).sum(0))


def topk_pool(inputs: Inputs) -> Built:
    """A classifier that drops a fifth of the nodes after each layer, so that values decide the next layer's graph."""

    def batch(step: int) -> tuple[Tensor, ...]:
        tags, index, _, owner = inputs.small_graphs(step, 256)
        return inputs.tensor(np.random.default_rng(step).normal(size=(len(tags), 8))), index, owner

    return PoolingNetwork(), batch


class Solver(nn.Module):
    def __init__(self, width: int = 64, rounds: int = 6) -> None:
        super().__init__()
        self.literal, self.clause = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(width))
        self.to_clause, self.to_literal, self.vote = (
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, last)) for last in (width, width, 1)
        )
        self.clause_cell, self.literal_cell = nn.LSTMCell(width, width), nn.LSTMCell(2 * width, width)
        self.rounds = rounds

    def forward(self, literals: Tensor, clauses: Tensor, negation: Tensor, num_clauses: int) -> Tensor:
        u, v = self.literal.expand(len(negation), -1), self.clause.expand(num_clauses, -1)
        u_cell, v_cell = torch.zeros_like(u), torch.zeros_like(v)
        for _ in range(self.rounds):
            heard = torch.zeros_like(v).index_add_(0, clauses, self.to_clause(u)[literals])
            v, v_cell = self.clause_cell(heard, (v, v_cell))
            heard = torch.zeros_like(u).index_add_(0, literals, self.to_literal(v)[clauses])
            u, u_cell = self.literal_cell(torch.cat([heard, u[negation]], 1), (u, u_cell))
        return self.vote(u)


def neurosat(inputs: Inputs) -> Built:
    """NeuroSAT: LSTM cells on the literals and the clauses of a fresh random 3-SAT formula."""

    def batch(step: int) -> tuple[Tensor | int, ...]:
        rng = np.random.default_rng(step)
        variables = inputs.scaled(2000 + int(rng.integers(200)))
        count = round(4.2 * variables)
        arrays = rng.integers(0, 2 * variables, 3 * count), np.arange(count).repeat(3), np.arange(2 * variables) ^ 1
        return *map(inputs.tensor, arrays), count

    return Solver(), batch
