"""A softmax and its weighted sum take one sweep in Triton, however the maximum is written."""

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import DEVICE, Plain, any_graph, assert_close, assert_matches_on_triton, randn
from torch_geometric.utils import scatter, softmax

import gnnopt

pytest.importorskip("triton")


@pytest.fixture
def index(monkeypatch):
    """Node 0 is a hub, and node 11 has no edge."""
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 8)
    return torch.stack(any_graph(12, 20, hub=12, loops=False, isolated=1).edges())


def forward_sweeps(model, *args):
    report = gnnopt.explain(gnnopt.compile(model.to(DEVICE), backend="triton"), *(x.to(DEVICE) for x in args))
    return [kernel.sweeps for kernel in report.kernels if kernel.direction == "forward" and kernel.sweeps]


@pytest.mark.parametrize("layer", [pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv])
def test_pygs_attention(layer, index):
    model, x = layer(6, 4, 3).double(), randn(12, 6)
    assert_matches_on_triton(model, x, index)
    assert forward_sweeps(model, x, index) == [1]


def attend(self, x, scores, index):
    src, dst = index
    weights = (scores - self.shift(scores, dst, len(x))[dst]).exp()
    weights = weights / scatter(weights, dst, 0, len(x))[dst]
    return scatter(weights * x[src], dst, 0, len(x))


SHIFTS = {
    "the maximum": (1, lambda e, dst, n: scatter(e, dst, 0, n, "max")),
    "the maximum, detached": (1, lambda e, dst, n: scatter(e, dst, 0, n, "max").detach()),
    "another score's maximum": (2, lambda e, dst, n: scatter(e.detach().abs(), dst, 0, n, "max")),
    "a capped maximum": (2, lambda e, dst, n: scatter(e.detach(), dst, 0, n, "max").clamp(max=1)),
}


@pytest.mark.parametrize("name", SHIFTS)
def test_only_a_scores_own_maximum_runs_along(name, index):
    sweeps, shift = SHIFTS[name]
    model, args = Plain(attend, shift=shift), (randn(12, 2, 3), randn(index.shape[1], 2, 1), index)
    assert_matches_on_triton(model, *args)
    assert forward_sweeps(model, *args) == [sweeps]


def test_extreme_scores_in_pygs_softmax(index):
    def forward(self, x, scores, index):
        return scatter(softmax(scores, index[1], num_nodes=len(x)) * x[index[0]], index[1], 0, len(x))

    scores = 300 * torch.randn(index.shape[1], 3, dtype=torch.float64)
    scores[::3, 0], scores[index[1] == 4, 0], scores[5, 1], scores[7, 2] = -torch.inf, -torch.inf, torch.nan, torch.inf
    model, args = Plain(forward), (randn(12, 3).detach(), scores, index)
    ours = gnnopt.compile(model, backend="triton", strict=True)(*(x.to(DEVICE) for x in args))
    assert_close([ours.cpu()], [model(*args)])
    assert forward_sweeps(model, *args) == [1]
