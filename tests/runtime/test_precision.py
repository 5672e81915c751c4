"""Half types and autocast."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import (
    DEVICE,
    Layer,
    Plain,
    any_graph,
    dgl,
    dglnn,
    edge_softmax,
    fn,
    propagate,
    randn,
    random_graph,
    results,
)
from layers import LAYERS, any_layer, inputs
from torch import nn

import gnnopt

HALVES = [torch.bfloat16, torch.float16]


def assert_near(ours, exact, dtype):
    for a, b in zip(ours, exact, strict=True):
        assert (a.cpu().double() - b).norm() <= 16 * torch.finfo(dtype).eps * b.norm().clamp(min=1)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_hub_gets_the_fp32_answer_rounded_once(dtype, backend):
    def forward(self, g, x):
        g.edata["a"] = edge_softmax(g, x.new_zeros(g.num_edges(), 1))
        return propagate(g, x), propagate(g, x, reduce=fn.mean), propagate(g, x, lambda e: e.data["a"])

    edges, device = (400, DEVICE) if backend == "triton" else (20_000, "cpu")
    graph = dgl.graph((torch.arange(edges), torch.zeros(edges, dtype=torch.int64)))
    x = torch.randint(4, (edges, 3)).to(device, dtype)
    total, mean, weights = gnnopt.compile(Layer(forward), backend=backend, strict=True)(graph, x)
    assert torch.equal(total[0], x.float().sum(0).to(dtype))
    assert torch.equal(mean[0], x.float().mean(0).to(dtype))
    assert abs(weights[0].item() - 1) <= torch.finfo(dtype).eps


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("dtype", "backend"), [(torch.bfloat16, "cpu"), (torch.float16, "triton")])
def test_layers_in_a_half_type(name, dtype, backend):
    model, device = any_layer(name, dtype=dtype), DEVICE if backend == "triton" else "cpu"
    graph, *tensors = inputs(name, any_graph(10, 20), dtype=dtype)
    exact = results(copy.deepcopy(model).double(), (graph, *(x.double() for x in tensors)))
    compiled = gnnopt.compile(model.to(device), backend=backend, strict=True)
    ours = results(compiled, (graph, *(x.to(device) for x in tensors)))
    assert {x.dtype for x in ours} == {dtype}
    assert_near(ours, exact, dtype)


def message_mlp():
    return nn.Sequential(nn.Linear(48, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 24))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GCNConv(24, 8),
        lambda: pyg.GATv2Conv(24, 4, 2),
        lambda: pyg.EdgeConv(message_mlp(), "mean"),
        lambda: dglnn.SAGEConv(24, 24, "mean"),
    ],
)
def test_autocast_switched_between_calls_gives_eagers_types(make, dtype, work):
    model, graph, x = make(), random_graph(), randn(30, 24, dtype=torch.float32)
    args = (x, torch.stack(graph.edges())) if isinstance(model, pyg.MessagePassing) else (graph, x)
    exact = results(copy.deepcopy(model).double(), [y.double() if y is x else y for y in args])
    compiled = gnnopt.compile(model, strict=True)
    for enabled in (True, False, True, False):
        with torch.autocast("cpu", dtype, enabled):
            ours, theirs = results(compiled, args), results(model, args)
        assert [y.dtype for y in ours] == [y.dtype for y in theirs]
        assert_near(ours, exact, dtype if enabled else torch.float32)
    assert work.count("capture") == 2


def test_autocast_inside_forward():
    def forward(self, x, index):
        with torch.autocast("cpu"):
            x = self.a(x, index)
        return x, self.b(x.float(), index)

    model = Plain(forward, a=pyg.SAGEConv(4, 4), b=pyg.SAGEConv(4, 4)).float()
    ours = gnnopt.compile(model, strict=True)(torch.randn(9, 4), torch.randint(9, (2, 30)))
    assert [x.dtype for x in ours] == [torch.bfloat16, torch.float32]


def test_overflow_reaches_the_gradient_scaler():
    model, args = pyg.GATv2Conv(4, 2), (torch.randn(9, 4), torch.randint(9, (2, 30)))
    compiled, optimiser = gnnopt.compile(model, strict=True), torch.optim.SGD(model.parameters(), 0.1)
    for scale, skipped in [(2.0**30, True), (2.0, False)]:
        scaler, before = torch.amp.GradScaler("cpu", scale), model.att.detach().clone()
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = compiled(*args).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        assert torch.equal(model.att, before) == skipped


def test_under_a_gpus_autocast_only_dgls_built_in_operators_cast(monkeypatch):
    def forward(self, g, x):
        g.ndata["x"] = x
        g.apply_edges(lambda e: {"own": e.src["x"] - e.dst["x"]})
        g.apply_edges(fn.u_add_v("x", "x", "built in"))
        g.update_all(fn.copy_e("own", "m"), fn.sum("m", "sum"))
        return g.edata["own"], g.edata["built in"], g.ndata["sum"], edge_softmax(g, g.edata["own"])

    monkeypatch.setattr("gnnopt.frontends.dgl.stand_in.AUTOCAST_DEVICE", "cpu")
    graph, x = random_graph(), torch.randn(30, 3) + 100
    with torch.autocast("cpu"):
        own, *others = gnnopt.compile(Layer(forward), strict=True)(graph, x)
        without_dgl = gnnopt.compile(Layer(forward), strict=True)(gnnopt.Graph.from_dgl(graph), x)
    assert torch.equal(own, x[graph.edges()[0]] - x[graph.edges()[1]])
    assert {y.dtype for y in others} == {torch.bfloat16} and {y.dtype for y in without_dgl} == {torch.float32}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "use",
    [
        lambda m, narrow: m - narrow.float(),
        lambda m, narrow: m - narrow,
        lambda m, narrow: (m[:, :2] - narrow[:, :2].clone()) * 1000,
        lambda m, narrow: (narrow == 1).float(),
    ],
)
def test_a_cast_rounds_where_that_shows(use, dtype):
    def forward(self, g, x):
        return propagate(g, x, lambda e: use(m := e.src["x"] * e.dst["x"], m.to(dtype)))

    args = random_graph(), 1 + torch.randn(30, 4) / 500
    torch.testing.assert_close(
        gnnopt.compile(Layer(forward), strict=True)(*args), Layer(forward)(*args), rtol=1e-4, atol=1e-7
    )
