"""A difference keeps eager's digits on every edge, however it is spelled and however short the edge."""

import copy

import pytest
import torch
from helpers import Plain, assert_matches, assert_matches_on_triton, dgl, dglnn, randn, results
from torch import nn
from torch_geometric.nn import EdgeConv

import gnnopt
from gnnopt.runtime.executable import Executable


def graded(width):
    """A coarse cloud, and a fine one far from the origin. Every node has a self loop."""
    x = torch.cat([torch.rand(60, width) * 100, torch.rand(30, width) * 1e-2 + 70])
    near = torch.cdist(x.double(), x.double()).topk(5, largest=False).indices
    return x, torch.stack([near.flatten(), torch.arange(len(x)).repeat_interleave(5)])


def total(message, index, x):
    return message.new_zeros(len(x), message.shape[1]).index_add(0, index[1], message)


DIFFERENCES = {
    "minus": lambda x, i, j: x[j] - x[i],
    "plus negated": lambda x, i, j: (-x)[i] + x[j],
    "times minus one": lambda x, i, j: x[j] + -1 * x[i],
    "halves": lambda x, i, j: 0.5 * x[j] + x[i] / -2,
    "alpha": lambda x, i, j: torch.add(x[j], x[i], alpha=-1),
    "shifted": lambda x, i, j: x[j] + torch.zeros_like(x[j]) - x[i],
    "reversed": lambda x, i, j: x.flip(1)[j] - x[i].flip(1),
    "stacked": lambda x, i, j: x[torch.stack([i, j])].diff(dim=0)[0],
}
USES = {
    "direction": lambda self, x, d, i: (self.a(d) / (d.norm(dim=1, keepdim=True) + 1e-9)).tanh(),
    "bare": lambda self, x, d, i: d + self.c * 1e-3,
    "mapped": lambda self, x, d, i: self.a(d),
    "beside its row": lambda self, x, d, i: (self.a(d) * 50 + self.b(x[i]) * 0).tanh(),
    "concatenated": lambda self, x, d, i: self.pair(torch.cat([x[i], d], 1)),
}


def assert_as_exact_as_eager(model, x, index, **options):
    """In the fine cloud alone, node by node, and in each gradient that reaches back from there."""

    def fine(function):
        return lambda *args: function(*args)[60:]

    exact = results(twin := copy.deepcopy(model).double(), (x.double(), index), fine(twin))
    found = [results(model, (x, index), fine(y)) for y in (gnnopt.compile(model, strict=True, **options), model)]
    for ours, eager, truth in zip(*found, exact, strict=True):
        if truth is not None:
            errors = [((y - truth).norm(dim=-1) / (truth.norm(dim=-1) + 1e-30)).max() for y in (ours, eager)]
            assert errors[0] <= 4 * errors[1] + 2e-6


@pytest.mark.parametrize("width", [3, 12])
@pytest.mark.parametrize("spelling", DIFFERENCES)
def test_every_edge_keeps_its_digits(spelling, width):
    for use in USES.values():

        def forward(self, x, index, use=use):
            return total(use(self, x, DIFFERENCES[spelling](x, index[1], index[0]), index[1]), index, x)

        layers = {"a": nn.Linear(width, 200, False), "b": nn.Linear(width, 200), "pair": nn.Linear(2 * width, 200)}
        assert_as_exact_as_eager(Plain(forward, c=(width,), **layers).float(), *graded(width), backend="reference")


def test_an_edges_own_numbers_less_its_nodes():
    model = Plain(lambda self, x, index: total(self.midpoints - x[index[1]], index, x)).float()
    x, index = graded(8)
    model.register_buffer("midpoints", x[index].mean(0))
    assert_as_exact_as_eager(model, x, index)


def test_dgls_layer_on_short_edges():
    def forward(self, x, index):
        return self.conv(self.graph, x)

    x, index = graded(16)
    model = Plain(forward, conv=dglnn.EdgeConv(16, 8), graph=dgl.graph(tuple(index))).float()
    model.conv.phi.weight.data.zero_(), model.conv.phi.bias.data.zero_(), model.conv.theta.bias.data.zero_()
    assert_as_exact_as_eager(model, x, index)


def test_the_work_stays_on_nodes_while_no_edge_is_short(monkeypatch):
    asked, variant = [], Executable.variant
    monkeypatch.setattr(Executable, "variant", lambda self, name, call: asked.append(name) or variant(self, name, call))
    model, (x, index) = EdgeConv(nn.Linear(24, 8)).double(), graded(12)
    compiled = assert_matches(model, randn(90, 12), index)
    assert set(asked) == {"usual"}
    assert_matches(model, x.double() + 1e6, index, compiled=compiled, tolerance=1e-12)
    assert asked[-1] == "in_order"
    assert_matches_on_triton(model, randn(90, 12), index)


def test_a_difference_of_products_needs_no_check():
    model = Plain(lambda self, x, index: self.conv(self.fc(x).relu(), index), fc=nn.Linear(3, 12))
    model.conv = EdgeConv(nn.Linear(24, 8)).double()
    report = gnnopt.explain(model, randn(90, 3), graded(3)[1])
    assert "distribute_over_terms" in [x.rule for x in report.rewrites]
    assert sum(x.direction == "forward" and x.sweeps > 0 for x in report.kernels) == 1
