"""Node classification, recommendation and knowledge graphs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg

from workloads.inputs import Built, Inputs, normalised


class SparseGCN(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = F.dropout(torch.sparse.mm(adjacency, layer(x)).relu(), 0.5, self.training)
        return torch.sparse.mm(adjacency, self.layers[-1](x)).log_softmax(1)


def sparse_gcn(inputs: Inputs) -> Built:
    """GCN as its first implementations write it, on a COO adjacency."""
    index, nodes = inputs.edges("amazon_computers")
    args = inputs.rows(inputs.arrays("amazon_computers")["feat"], nodes), normalised(index, nodes)
    return SparseGCN(767, 64, 10), lambda step: args


class Recommender(nn.Module):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.table = nn.Embedding(nodes, 64)

    def forward(self, adjacency: Tensor, user: Tensor, liked: Tensor, other: Tensor) -> Tensor:
        hops = [self.table.weight]
        for _ in range(3):
            hops.append(adjacency @ hops[-1])
        h = torch.stack(hops, 1).mean(1)
        return F.softplus((h[user] * (h[other] - h[liked])).sum(1))


def light_gcn(inputs: Inputs) -> Built:
    """LightGCN on a CSR adjacency, with a ranking loss on 2,048 triples."""
    index, nodes = inputs.edges("slashdot")
    adjacency = normalised(index, nodes).to_sparse_csr()

    def batch(step: int) -> tuple[Tensor, ...]:
        triples = torch.randint(nodes, (3, inputs.scaled(2048)), generator=torch.Generator().manual_seed(step))
        return adjacency, *inputs.tensor(triples)

    return Recommender(nodes), batch


class Sampled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = pyg.GraphSAGE(100, 256, 3, 47, dropout=0.5)

    def forward(self, x: Tensor, edge_index: Tensor, seeds: int) -> Tensor:
        return self.net(x, edge_index)[:seeds].log_softmax(1)


def sampled_sage(inputs: Inputs) -> Built:
    """GraphSAGE on a fresh neighbour sample. Only the seeds' rows are used."""
    x, seeds = inputs.tensor(torch.randn(inputs.edges("github")[1], 100)), inputs.scaled(512)

    def batch(step: int) -> tuple[Tensor, Tensor, int]:
        nodes, index = inputs.sample(step, "github", seeds, (15, 10, 5))
        return x[nodes], index, seeds

    return Sampled(), batch


class Relational(nn.Module):
    def __init__(self, nodes: int, kinds: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(nodes, 100))
        self.layers = nn.ModuleList(pyg.RGCNConv(100, 100, kinds, num_blocks=5) for _ in range(2))

    def forward(self, edge_index: Tensor, kind: Tensor) -> Tensor:
        return self.layers[1](self.layers[0](self.table, edge_index, kind).relu(), edge_index, kind)


def rgcn(inputs: Inputs) -> Built:
    """PyG's RGCNConv with block-diagonal weights, on 40 relations and their inverses."""
    index, kind, nodes, kinds = inputs.relations(40)
    return Relational(nodes, kinds), lambda step: (index, kind)


class PathReasoner(nn.Module):
    def __init__(self, nodes: int, kinds: int, width: int = 32, depth: int = 3) -> None:
        super().__init__()
        self.nodes, self.query = nodes, nn.Embedding(kinds, width)
        self.relations = nn.ModuleList(nn.Linear(width, kinds * width) for _ in range(depth))
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width), nn.ReLU()) for _ in range(depth)
        )
        self.score = nn.Linear(width, 1)

    def forward(self, edge_index: Tensor, kind: Tensor, head: Tensor, asked: Tensor) -> Tensor:
        query = self.query(asked)
        start = query.new_zeros(self.nodes, *query.shape)
        start[head, torch.arange(len(head))] = query
        h = start
        for relation, update in zip(self.relations, self.updates, strict=True):
            table = relation(query).view(len(query), -1, query.shape[1]).transpose(0, 1)
            h = h + update(torch.cat([h, start.index_add(0, edge_index[1], h[edge_index[0]] * table[kind])], -1))
        return self.score(h).squeeze(-1)


def nbfnet(inputs: Inputs) -> Built:
    """Neural Bellman-Ford: four queries at once, each message scaled by its relation's vector."""
    index, kind, nodes, kinds = inputs.relations()

    def batch(step: int) -> tuple[Tensor, ...]:
        picked = torch.randint(len(kind), (4,), generator=torch.Generator().manual_seed(step))
        return index, kind, index[0, picked], kind[picked]

    return PathReasoner(nodes, kinds), batch
