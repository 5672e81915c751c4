import pytest
import torch
import torch.nn.functional as F
from helpers import Layer, assert_close, assert_matches, dglnn, edge_softmax, fn, propagate, randn, random_graph
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gnnopt
from gnnopt.ir import subgraph_loop
from gnnopt.ir.rewrites import RewriteKind

W = 24


@pytest.fixture(autouse=True)
def small_subgraphs(monkeypatch):
    monkeypatch.setattr(subgraph_loop, "_NUMBERS", {"cpu": 1})
    monkeypatch.setattr(subgraph_loop, "_MIN_EDGES", 32)
    monkeypatch.setattr("gnnopt.runtime.executable.MAX_PASSED_ON", 0)


def mlp(self, e):
    return F.linear((e.src["x"] * e.dst["x"]).tanh(), self.w)


def attention(self, g, x, side="dst"):
    g.ndata["x"] = x
    g.apply_edges(lambda e: {"m": mlp(self, e)})
    g.edata["a"] = edge_softmax(g, g.edata["m"].sum(1, keepdim=True), norm_by=side)
    return propagate(g, x, lambda e: e.data["m"] * e.data["a"]), g.edata["a"]


def centred(self, g, x):
    g.ndata["mean"] = propagate(g, x, lambda e: mlp(self, e), fn.mean) + 1
    return propagate(g, x, lambda e: (mlp(self, e) - e.dst["mean"]).square() * e.src["x"]), g.ndata["mean"]


def two_hops(self, g, x):
    g.ndata["x"] = x
    g.apply_edges(lambda e: {"m": mlp(self, e)})
    return propagate(
        g, propagate(g, x, lambda e: e.data["m"]), lambda e: F.linear(e.src["x"] * e.data["m"], self.w).sin()
    )


PROGRAMS = {
    "sum": lambda self, g, x: propagate(g, x, lambda e: mlp(self, e).sin(), fn.sum),
    "max": lambda self, g, x: propagate(g, x, lambda e: mlp(self, e).sin(), fn.max),
    "attention": attention,
    "other side": lambda self, g, x: attention(self, g, x, "src"),
    "centred": centred,
    "two hops": two_hops,
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_subgraphs_give_eagers_results(name, backend):
    model, args = Layer(PROGRAMS[name], w=(W, W)), (random_graph(loops=False, hub=70, isolated=2), randn(30, W))
    assert_matches(model, *args, backend=backend)
    assert any(rewrite.kind is RewriteKind.SUBGRAPHS for rewrite in gnnopt.explain(model, *args).rewrites)


def test_a_small_product_is_fused_instead():
    report = gnnopt.explain(Layer(PROGRAMS["sum"], w=(4, 4)), random_graph(), randn(30, 4))
    assert not any(rewrite.kind is RewriteKind.SUBGRAPHS for rewrite in report.rewrites)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_large_graph_a_gradient_keeps_less_and_has_the_same_derivatives(name, monkeypatch):
    model, graph, x = Layer(PROGRAMS[name], w=(W, W)), random_graph(30, 600), (randn(30, W) / 4).detach()
    compiled, kept = assert_matches(model, graph, x.requires_grad_()), []

    def derivatives(model):
        y, saved = ys[0] if isinstance(ys := model(graph, x), tuple) else ys, []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            (force,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        kept.append(sum(saved))
        return force, *torch.autograd.grad(force.square().sum(), [x, model.w])

    expected = derivatives(compiled)
    monkeypatch.setattr(subgraph_loop, "MOST_KEPT", 0)
    assert_close(derivatives(compiled), expected)
    assert kept[1] < kept[0]
    # Differences are the reference, since DGL's softmax has no second derivative.
    assert torch.autograd.gradgradcheck(lambda x: compiled(graph, x), [x], fast_mode=True)


@pytest.mark.parametrize("most_kept", [0, 2**24])
def test_first_and_second_derivatives_with_dropout(most_kept, monkeypatch):
    monkeypatch.setattr(subgraph_loop, "MOST_KEPT", most_kept)

    def forward(self, g, x):
        return propagate(g, x, lambda e: F.dropout(mlp(self, e), 0.3).sin())

    compiled, graph = gnnopt.compile(Layer(forward, w=(W, W)), strict=True), random_graph(8, 70)

    def seeded(x):
        torch.manual_seed(0)
        return compiled(graph, x)

    assert torch.autograd.gradcheck(seeded, [randn(8, W)], fast_mode=True)
    assert torch.autograd.gradgradcheck(seeded, [randn(8, W)], fast_mode=True)


def test_nnconvs_matrices_are_never_whole_even_at_a_hub(monkeypatch):
    monkeypatch.undo()
    graph, sizes = random_graph(50, 500, hub=2000), []
    model = dglnn.NNConv(64, 64, nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 64 * 64), nn.Tanh()), "mean")
    args = graph, randn(50, 64, dtype=torch.float32), randn(graph.num_edges(), 3, dtype=torch.float32)
    compiled = assert_matches(model, *args)

    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest():
        compiled(*args).sum().backward()
    assert max(sizes) <= 512 * 64 * 64
