"""Sizes that depend on features stay inside one plan, unless Python needs them."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import dropout_edge, subgraph

import gnnopt
from gnnopt.runtime.module import compiler_of


def spread(h, index):
    return torch.zeros_like(h).index_add(0, index[1], h[index[0]])


def kept_edges(self, h, index, batch):
    return spread(h, index[:, (h[index[0]] * h[index[1]]).sum(1) > 0])


def kept_nodes(self, h, index, batch):
    mask = h[:, 0] > 0
    return spread(h[mask], subgraph(mask, index, relabel_nodes=True)[0])


def clusters(self, h, index, batch):
    ids, inverse = (h[:, 0] * 3).long().unique(return_inverse=True)
    return spread(h.new_zeros(len(ids), h.shape[1]).index_add(0, inverse, h), inverse[index])


def negatives(self, h, index, batch):
    pairs = torch.randint(len(h), (2, 3 * len(h)))
    pairs = pairs[:, pairs[0] != pairs[1]]
    return (spread(h, index)[pairs[0]] * h[pairs[1]]).sum(1) / pairs.shape[1]


def dropped_edges(self, h, index, batch):
    return spread(h, dropout_edge(index, 0.4)[0])


def top_k(self, h, index, batch):
    for _ in range(2):
        h, index, _, batch, *_ = self.pool(spread(h, index), index, batch=batch)
    return pyg.global_max_pool(h, batch)


def branches(self, h, index, batch):
    index = index[:, h[index[0], 0] > 0]
    return spread(h, index) * (2 if index.shape[1] > 100 else 3)


def returns_a_size(self, h, index, batch):
    index = index[:, h[index[0], 0] > 0]
    self.count = index.shape[1]
    return spread(h, index)


def loops_over_a_size(self, h, index, batch):
    for _ in range(len(h[h[:, 0] > 0]) % 3 + 1):
        h = spread(h, index).tanh()
    return h


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.count = body, None
        self.lin, self.norm, self.pool = nn.Linear(4, 8), nn.BatchNorm1d(8), pyg.TopKPooling(8, 0.6)

    def forward(self, x, index, batch):
        return self.body(self, self.norm(self.lin(x)), index, batch)


def compare(body, sizes):
    """The number of plans, and whether any ends in a break."""
    eager = Net(body).double()
    compiled = gnnopt.compile(copy.deepcopy(eager), strict=True)
    for nodes, edges in sizes:
        given = torch.randn(nodes, 4).double(), torch.randint(nodes, (2, edges)), torch.arange(nodes) * 4 // nodes
        found = []
        for model in (eager, compiled):
            torch.manual_seed(nodes)
            y = model(*given)
            gradients = torch.autograd.grad(y.sin().sum(), [*model.lin.parameters()])
            found.append([y, *gradients, *model.buffers(), torch.rand(1), torch.tensor(model.count or 0)])
        torch.testing.assert_close(*found)
    (recordings,) = (x for table in compiler_of(compiled)._of_modules.values() for x in table.values())
    (plans,) = recordings.roots.values()
    return len(plans), any(plan.stop for plan in plans)


@pytest.mark.parametrize("body", [kept_edges, kept_nodes, clusters, negatives, dropped_edges, top_k])
def test_one_plan_serves_every_size(body):
    assert compare(body, [(40, 200), (57, 310), (31, 90)]) == (1, False)


@pytest.mark.parametrize("body", [returns_a_size, loops_over_a_size])
def test_a_size_that_python_needs_is_a_break(body):
    assert compare(body, [(40, 200), (57, 310)]) == (1, True)


def test_a_branch_is_checked_and_becomes_a_break_once_it_goes_the_other_way():
    assert compare(branches, [(40, 400), (50, 500)]) == (1, False)
    assert compare(branches, [(40, 400), (50, 60), (40, 400)]) == (1, True)


def test_a_mask_that_keeps_no_edge_takes_back_the_calls_effects():
    assert compare(
        lambda self, h, index, batch: spread(h, index[:, h[index[0], 0] > len(index[0]) / -100 + 3]),
        [(40, 400), (9, 4)],
    )[1]
