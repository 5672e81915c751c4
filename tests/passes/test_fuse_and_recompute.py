import pytest
import torch
from helpers import Layer, assert_matches, edge_softmax, fn, propagate, randn, random_graph
from layers import build, inputs
from torch import nn

import gnnopt
from gnnopt import Domain


def report(passes, name="gatv2"):
    return gnnopt.explain(gnnopt.compile(build(name), passes=passes), *inputs(name, random_graph()))


def sweeps(report, direction):
    return [
        (kernel.walks, kernel.sweeps) for kernel in report.kernels if kernel.sweeps and kernel.direction == direction
    ]


@pytest.mark.parametrize("name", ["gat", "gatv2", "dot"])
def test_attention_takes_two_sweeps_forward_and_one_each_way_backward(name):
    fused = report(None, name)
    assert sweeps(fused, "forward") == [("CSR", 2)]
    assert sweeps(fused, "backward") == [("CSR", 1), ("CSC", 1)]


def test_without_fusion_edge_values_reach_memory():
    assert report(("reorder", "recompute")).materialised
    assert not report(("fuse",)).materialised


def test_without_recompute_edge_values_are_saved():
    kept, rebuilt = report(("reorder", "fuse")), report(None)
    assert any(value.domain is Domain.EDGE for value in kept.saved)
    assert not any(value.domain is Domain.EDGE for value in kept.recomputed + rebuilt.saved)
    assert any(value.domain is Domain.EDGE for value in rebuilt.recomputed)


def test_a_narrow_edge_value_is_saved_in_place_of_a_wide_one():
    def forward(self, g, x, e):
        g.edata["gate"] = self.fc(e).cumsum(0).sum(-1, keepdim=True).sigmoid()
        return propagate(g, x, lambda edges: edges.src["x"] * edges.data["gate"])

    model, args = Layer(forward, fc=nn.Linear(30, 30)), (random_graph(), randn(30, 4), randn(230, 30))
    assert_matches(model, *args)
    assert [value.shape for value in gnnopt.explain(model, *args).saved if value.domain is Domain.EDGE] == [(1,)]


def test_a_product_too_large_for_a_kernel_reaches_memory_only_without_recompute():
    def forward(self, g, x):
        return propagate(g, x, lambda e: self.fc(e.src["x"] * e.dst["x"]) * e.src["x"], fn.max)

    model, args = Layer(forward, fc=nn.Linear(260, 260)), (random_graph(), randn(30, 260))
    assert_matches(model, *args)
    report = gnnopt.explain(model, *args)
    assert not report.materialised and any("left to the library" in x.rule for x in report.rewrites)
    whole = gnnopt.compile(model, passes=["reorder", "fuse"])
    assert [value.name for value in gnnopt.explain(whole, *args).materialised] == ["mul", "linear"]


def test_reductions_on_both_sides_feed_each_other():
    def forward(self, g, x, e):
        g.edata["a"] = edge_softmax(g, edge_softmax(g, e, norm_by="src") * 3)
        return propagate(
            g, propagate(g, x, lambda e: e.src["x"] * e.data["a"]).tanh(), lambda e: e.src["x"] - e.data["a"]
        )

    assert_matches(Layer(forward), random_graph(loops=False, hub=1100), randn(30, 3), randn(2400, 1))


def test_an_unused_output_sends_no_gradient():
    def forward(self, g, x):
        y = propagate(g, x)
        return y * self.a, y * self.b

    model = Layer(forward, a=(4,), b=(4,))
    gnnopt.compile(model, strict=True)(random_graph(), randn(30, 4))[0].sum().backward()
    assert model.a.grad is not None and model.b.grad is None


@pytest.mark.usefixtures("kernels_at_any_size")
def test_outputs_may_be_edited_in_place():
    def forward(self, g, x):
        y = propagate(g, x)
        return y, y.clone(), (y + 1) * self.w

    model = Layer(forward, w=(4,))
    edited = nn.ModuleList([model])

    def run(inner):
        edited.forward = lambda g, x: [y.relu_() if i == 0 else y for i, y in enumerate(inner(g, x))]
        torch.manual_seed(0)
        x = randn(30, 4)
        outputs = edited(random_graph(), x)
        return outputs, torch.autograd.grad(sum(y.sum() for y in outputs), [x, model.w])

    torch.testing.assert_close(run(gnnopt.compile(model, strict=True)), run(model))
