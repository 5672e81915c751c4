"""The order in which a large graph's nodes are visited."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, gather_and_sum, randn, results

import gnnopt
from gnnopt.graph.structure import SIDES, Structure, opposite
from gnnopt.kernels.cpu import edges, locality
from gnnopt.kernels.cpu.cache import call
from gnnopt.kernels.cpu.toolchain import find_toolchain

pytestmark = pytest.mark.usefixtures("launch_by_launch")

NODES = 1500


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    for name, size in {"MIN_BYTES": 0, "CACHED_ROWS": 64, "PATCH_ROWS": 32}.items():
        monkeypatch.setattr(locality, name, size)


@pytest.fixture
def orders(monkeypatch):
    """Whether each order that was looked for was taken."""
    taken, visits = [], locality._visits
    monkeypatch.setattr(locality, "_visits", lambda *args: (taken.append(bool(found := visits(*args))), found)[1])
    return taken


def band(*, shuffled=True):
    """Each node is joined to near ones, and one is a hub. The last have no edges."""
    src = torch.arange(NODES - 20).repeat(8)
    dst = src + torch.randint(10, src.shape)
    index = torch.cat([torch.stack([src, dst]), torch.stack([torch.arange(1100), torch.full((1100,), 7)])], 1)
    return torch.randperm(NODES)[index] if shuffled else index


def typed(self, x, index):
    kinds = (index[0] + index[1]) % 3
    messages = self.mix(x[index[0]] * self.table[kinds] + x[index[1]]).tanh()
    return torch.zeros_like(x).index_add(0, index[1], messages), messages.sum(1)


MODELS = {
    "attention": lambda: Plain(
        lambda self, x, index: F.dropout(self.conv(x, index)), conv=pyg.GATConv(24, 8, 3, dropout=0.2)
    ),
    "hops": lambda: Plain(
        lambda self, x, index: F.dropout(self.hops(x * self.gain, index)), hops=pyg.APPNP(4, 0.1), gain=(24,)
    ),
    "typed": lambda: Plain(typed, table=(3, 24), mix=torch.nn.Linear(24, 24)),
    "bipartite": lambda: Plain(
        lambda self, x, index: self.conv((x, x[:-5] * 2), index), conv=pyg.SAGEConv(24, 24, "max")
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_rows_keep_their_bits_once_the_graph_is_ordered(name, orders, monkeypatch):
    moved, inward = [], locality.Renumbered.inward
    monkeypatch.setattr(locality.Renumbered, "inward", lambda *args: moved.append(1) or inward(*args))
    model, index = MODELS[name](), band()
    args = randn(NODES, 24), index[:, index[1] < NODES - 5]
    compiled, runs = gnnopt.compile(model, strict=True), []
    for meeting in range(1, locality.MEETINGS + 2):
        torch.manual_seed(1)
        runs.append(results(compiled, args))
        assert any(orders) == (meeting >= locality.MEETINGS)
    assert bool(moved) == (name == "hops")
    assert all(map(torch.equal, *runs[-2:]))
    assert all(torch.equal(a, b) for a, b in zip(runs[0], runs[-1], strict=True) if len(a) > 1000)
    assert_close(runs[-1], runs[0])
    if name != "attention":
        torch.manual_seed(1)
        assert_close(runs[-1], results(model, args))


def test_it_is_left_where_it_would_not_pay(orders):
    compiled, x = gnnopt.compile(gather_and_sum, strict=True), torch.randn(NODES, 16)
    for index in (band(shuffled=False), torch.randint(NODES, (2, 12_000))):
        for _ in range(5):
            compiled(x, index)
    assert orders == [False, False]
    index = band()
    for _ in range(5):
        compiled(x[:, :3].clone(), index)
    assert len(orders) == 2


def test_deterministic_algorithms_order_at_once_and_the_graph_is_not_kept_alive(orders, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    request.addfinalizer(gc.enable)
    torch.use_deterministic_algorithms(True)
    graph, x = gnnopt.Graph(*(index := band()), NODES), torch.randn(NODES, 16)
    gc.disable()
    assert_close([gnnopt.ops.spmm(graph, x)], [gather_and_sum(x, index)])
    alive = weakref.ref(graph._structure)
    del graph
    assert orders == [True] and alive() is None


@pytest.mark.parametrize("seed", range(30))
def test_an_order_holds_each_row_once(seed):
    rng, toolchain = np.random.default_rng(seed), find_toolchain()
    counts, count = rng.integers(1, 60, 2), rng.choice([0, 5, 50, 400])
    graph = Structure(*(rng.integers(n, size=count) ** rng.integers(1, 3) % n for n in counts), *counts)
    for side in SIDES:
        own, theirs = (edges.adjacency(toolchain, graph, x) for x in (side, opposite(side)))
        rows = graph.counts[side]
        work, order = (theirs.offsets.copy(), np.zeros(rows, np.uint8)), np.full(rows + 1, -1, np.int32)
        call(edges.library(toolchain).order_rows, rows, int(rng.integers(1, 9)), *own[:2], *theirs[:2], *work, order)
        assert sorted(order) == list(range(-1, rows)) and order[-1] == -1
