"""Every operator that a kernel can hold, on edges, against torch."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Layer, assert_close, assert_matches, propagate, randn, random_graph

import gnnopt

POINTWISE = [
    *(torch.neg, torch.abs, torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal),
    *(torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.cos, F.relu, F.relu6, F.leaky_relu, F.elu, F.selu),
    *(F.softplus, F.gelu, F.silu, lambda x: F.gelu(x, approximate="tanh"), lambda x: F.prelu(x, x.new_full((5,), 0.3))),
    *(lambda x, p=p: x**p for p in (1, 2, 3, -1, -2, 0.5, 1.7)),
    lambda x: x.clamp(-1, 1),
    lambda x: x.clamp_min(0) + x.clamp_max(1),
    lambda x: torch.maximum(x, -x) + torch.minimum(x, torch.ones_like(x)),
    lambda x: torch.where((x > 0) & ~(x >= 1) | (x == -1), x, 2 * x),
    lambda x: x.masked_fill(x.isnan() | x.isinf(), 4) * (x <= 0) + (x != 0).to(x),
    lambda x: torch.add(1 - x, x, alpha=3) / 2,
]
SHAPED = [
    lambda x: x.sum(1) + x.mean(-2),
    lambda x: x.sum((1, 2)),
    lambda x: x.norm(dim=-1) + x.norm(p=1, dim=2),
    lambda x: F.normalize(x, dim=1),
    lambda x: x[:, 1:, -3:-1] * x[:, :1, 2:3],
    lambda x: x[:, 1] * x[:, -1],
    lambda x: torch.cat([x, x[:, :1] * 2], 1),
    lambda x: torch.stack([x[..., 0], x[..., 3]], -1),
    lambda x: x.transpose(1, 2).flatten(1) * x.permute(0, 2, 1).reshape(-1, 15),
    lambda x: x.unsqueeze(1).expand(-1, 2, 3, 5) * x.repeat(1, 2, 1).view(-1, 2, 3, 5),
    lambda x: x.chunk(2, -1)[1] * x.unbind(1)[0][:, None, :2],
    lambda x: x @ x.transpose(1, 2),
    lambda x: torch.bmm(x.transpose(1, 2), x),
    lambda x: x @ x.new_full((5,), 0.5),
    lambda x: F.linear(x, torch.arange(35.0).view(7, 5).to(x)),
]


def on_edges(functions):
    def forward(self, g, x, *es):
        g.ndata["x"] = x
        g.apply_edges(lambda edges: {"zero": edges.src["x"]})
        return [f(e + g.edata["zero"]) for f, e in zip(functions, es, strict=True)]

    return Layer(forward)


def assert_fused(model, *args):
    """Only the results are written, so every operator ran inside a kernel."""
    assert len(gnnopt.explain(model, *args).materialised) == len(args) - 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pointwise_values_and_gradients_including_kinks(dtype):
    e = torch.cat([3 * torch.randn(95), torch.tensor([0.0, 1, -1, 6, 30])]).view(20, 5).to(dtype)
    args = random_graph(5, 15), torch.zeros(5, 5, dtype=dtype), *(e.clone().requires_grad_() for _ in POINTWISE)
    assert_matches(on_edges(POINTWISE), *args)
    assert_fused(on_edges(POINTWISE), *args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_own_transcendentals_over_the_whole_range(dtype):
    functions, info = [torch.exp, torch.expm1, torch.tanh, torch.sigmoid], torch.finfo(dtype)
    magnitudes = torch.cat(
        [torch.logspace(-30, 3, 2000), torch.linspace(0, 90, 1000), torch.tensor([torch.inf, torch.nan])]
    )
    e = torch.cat([magnitudes, -magnitudes]).to(dtype)
    args = random_graph(2, len(e), loops=False), torch.zeros(2, dtype=dtype), *[e] * 4
    for ours, function in zip(gnnopt.compile(on_edges(functions), strict=True)(*args), functions, strict=True):
        torch.testing.assert_close(ours, function(e), rtol=4 * info.eps, atol=4 * info.tiny, equal_nan=True)


def test_layout_operators():
    args = random_graph(5, 15), torch.zeros(5, 3, 5, dtype=torch.float64), *(randn(20, 3, 5) for _ in SHAPED)
    assert_matches(on_edges(SHAPED), *args)
    assert_fused(on_edges(SHAPED), *args)


def test_distance_has_zero_gradient_on_a_self_loop():
    model = Layer(lambda self, g, x: propagate(g, x, lambda e: (e.src["x"] - e.dst["x"]).norm(dim=1)))
    assert_matches(model, random_graph(), randn(30, 3))


def test_boolean_and_integer_features():
    def forward(self, g, x, mask, label):
        g.ndata.update(mask=mask, label=label)
        g.apply_edges(lambda e: {"keep": e.src["mask"] & (e.src["label"] != e.dst["label"])})
        return propagate(g, x, lambda e: e.src["x"] * e.data["keep"][:, None]), g.edata["keep"]

    assert_matches(Layer(forward), random_graph(), randn(30, 3), torch.rand(30) > 0.5, torch.randint(3, (30,)))


@pytest.mark.parametrize("width", [3, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_edge_dropout_is_fair_and_the_same_on_every_back_end(width, dtype):
    model = on_edges([lambda e: F.dropout(e, 0.25)])
    args = random_graph(5, 4000, loops=False), torch.zeros(5, width, dtype=dtype), torch.ones(4000, width, dtype=dtype)
    outputs = []
    for options in ({}, {"backend": "reference"}, {"passes": ()}):
        torch.manual_seed(5)
        outputs += gnnopt.compile(model, strict=True, **options)(*args)
    assert_close(outputs[1:], outputs[:1] * 2)
    kept = (outputs[0] > 0).double()
    assert outputs[0].unique().tolist() == pytest.approx([0, 4 / 3])
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert (kept[1:] * kept[:-1]).mean() == pytest.approx(0.75**2, abs=0.02)
    assert (kept[:, 1:] * kept[:, :-1]).mean() == pytest.approx(0.75**2, abs=0.02)
