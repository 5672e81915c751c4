"""State advances as in eager under checkpoints, `check_every` and `explain`."""

import collections

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, dgl, dglnn, gather_and_sum, needs_dgl, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import gnnopt
from gnnopt.native import segment
from gnnopt.runtime import checking

TOTALS = collections.Counter()
STEPS = 0


def inputs():
    return randn(20, 4), torch.randint(20, (2, 80))


class Slotted:
    __slots__ = ("total",)


class Stateful(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.weight, self.teacher = nn.Parameter(randn(4)), nn.Parameter(randn(4), requires_grad=False)
        self.visits, self.array, self.slotted = torch.zeros(20, dtype=torch.long), np.zeros(2), Slotted()
        self.slotted.total, self.head, self.gradients = 0, self.visits[:10], []

    def forward(self, x, index):
        global STEPS
        STEPS += 1
        TOTALS["calls"] += 1
        Stateful.calls += 1
        self.visits[index[1]] += 1
        self.array += 1
        self.slotted.total += 1
        with torch.no_grad():
            self.teacher.lerp_(self.weight, 0.1)
        h = gather_and_sum(x, index) * self.weight
        h.register_hook(self.gradients.append)
        return h * (self.head.sum() + STEPS + Stateful.calls + TOTALS["calls"])


def test_a_check_advances_every_kind_of_state_once():
    def run(wrap):
        global STEPS
        torch.manual_seed(0), TOTALS.clear()
        STEPS = Stateful.calls = 0
        function = wrap(model := Stateful())
        for _ in range(2):
            function(*inputs()).sum().backward()
        own = [model.teacher, model.visits, model.array.tolist(), model.slotted.total, len(model.gradients)]
        return [*own, model.weight.grad, STEPS, Stateful.calls, TOTALS["calls"]]

    assert_close(run(lambda model: gnnopt.compile(model, check_every=1)), run(lambda model: model))


def test_explain_leaves_a_models_tables_and_frozen_weights_alone():
    model = Stateful()
    before = model.teacher.clone()
    gnnopt.explain(model, *inputs())
    assert_close([model.teacher, model.visits.sum(), model.array.sum()], [before, torch.tensor(0), 0.0])


def test_a_check_finds_a_wrong_gradient(monkeypatch, work):
    compiled, backward = gnnopt.compile(pyg.GATConv(4, 4).double(), check_every=1), segment._Function.backward
    compiled(*inputs()), compiled(*inputs())
    assert work.count("capture") == 2
    wrong = staticmethod(lambda *args: tuple(x if x is None else 2 * x for x in backward(*args)))
    monkeypatch.setattr(segment._Function, "backward", wrong)
    with pytest.raises(RuntimeError, match=r"gradients differ in GATConv\.forward"):
        compiled(*inputs())


def test_where_dgl_cannot_run_the_check_uses_plain_torch(monkeypatch):
    needs_dgl()
    graph, layer = dgl.rand_graph(20, 80), dglnn.SAGEConv(4, 4, "mean").double()
    expected = layer(graph, x := randn(20, 4))
    monkeypatch.setattr(checking, "_dgl_refuses", lambda *args: True)
    monkeypatch.setattr("dgl._sparse_ops._CAPI_DGLKernelSpMM", None)
    assert_close([gnnopt.compile(layer, check_every=1)(graph, x)], [expected])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("counts_last", [False, True])
def test_a_checkpoint_repeats_the_writes_that_eagers_repeats(reentrant, outside, counts_last):
    def block(self, x, index):
        self.calls += 1
        return self.norm(gather_and_sum(x, index)).tanh()

    def run(wrap):
        torch.manual_seed(0)
        if counts_last:
            inner = Plain(lambda self, x, index: (gather_and_sum(x, index).tanh(), self.seen.append(1))[0], seen=[])
        else:
            inner = Plain(block, norm=nn.BatchNorm1d(4).double(), calls=0, seen=[])
        compiled = wrap(inner)
        outer = Plain(lambda self, *args: checkpoint(self.inner, *args, use_reentrant=reentrant), inner=inner)
        model = (lambda *args: checkpoint(compiled, *args, use_reentrant=reentrant)) if outside else wrap(outer)
        for _ in range(2):
            x, index = inputs()
            model(x.requires_grad_(), index).square().sum().backward()
        return [x.grad, *inner.buffers(), getattr(inner, "calls", 0), len(inner.seen)]

    assert_close(run(gnnopt.compile), run(lambda model: model))
