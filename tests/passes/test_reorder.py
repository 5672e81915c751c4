"""Each rule, where it fires and where it must not."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import Layer, assert_close, assert_matches, dglnn, fn, propagate, randn, random_graph, results
from torch import nn
from torch_geometric.nn import NNConv, SAGEConv

import gnnopt
from gnnopt.models import NaiveEdgeConv, NaiveGATConv, NaiveGMMConv


def layer(message, reduce=fn.sum, after=lambda self, y: y, before=lambda self, x: x):
    def forward(self, g, x, w):
        g.edata["w"] = w
        return after(
            self, propagate(g, before(self, x), lambda e: message(self, e.src["x"], e.dst["x"], e.data["w"]), reduce)
        )

    return Layer(
        forward,
        same=nn.Linear(8, 8),
        narrow=nn.Linear(8, 3),
        wide=nn.Linear(8, 20, bias=False),
        pair=nn.Linear(16, 5),
        mixed=nn.Linear(9, 5),
        short=nn.Linear(3, 5),
        norm=nn.BatchNorm1d(8),
        maker=nn.Linear(3, 8 * 5),
        a=(8,),
        matrix=(16, 4),
    )


def cat(*parts):
    return torch.cat(parts, -1)


def made(self, u, w):
    """Each edge's own matrix, flat."""
    return self.maker(cat(w, w.sin(), u[:, :1]).tanh())


GENERATED = [
    (True, lambda s, u, v, w: (u[:, None] @ made(s, v, w).view(-1, 8, 5)).squeeze(1)),
    (True, lambda s, u, v, w: torch.bmm(made(s, u, w).view(-1, 5, 8), v[:, :, None]).tanh()),
    (True, lambda s, u, v, w: (made(s, u, w).view(-1, 8, 5) * u[:, :, None]).sum(1)),
    (True, lambda s, u, v, w: torch.einsum("eoi,ei->eo", (cat(w, w * w) @ s.maker.weight.T[1:]).view(-1, 5, 8), u)),
    (False, lambda s, u, v, w: u[:, None] @ made(s, v, w).tanh().view(-1, 8, 5)),
    (False, lambda s, u, v, w: (u * v)[:, None] @ made(s, v, w).view(-1, 8, 5)),
    (False, lambda s, u, v, w: (made(s, u, w).view(-1, 8, 5) * u[:, :, None]).sum(2)),
]
REDUCERS = fn.sum, fn.mean, fn.max, fn.min
CASES = [
    ("hoist_rowwise", True, layer(lambda s, u, v, w: F.layer_norm(s.same(u).tanh(), [8]).softmax(-1) * w)),
    ("hoist_rowwise", False, layer(lambda s, u, v, w: s.norm(u).tanh())),
    ("hoist_rowwise", False, layer(lambda s, u, v, w: u.softmax(0) + u.cumsum(0))),
    ("hoist_rowwise", False, layer(lambda s, u, v, w: u * v)),
    ("split_concatenation", True, layer(lambda s, u, v, w: s.pair(cat(u, v)).tanh())),
    ("split_concatenation", True, layer(lambda s, u, v, w: (cat(v, u - v) @ s.matrix).tanh())),
    ("split_concatenation", True, layer(lambda s, u, v, w: s.mixed(cat(u, w)).tanh())),
    ("split_concatenation", False, layer(lambda s, u, v, w: s.mixed(cat(u * v, w)).tanh())),
    ("distribute_over_terms", True, layer(lambda s, u, v, w: s.same(u + v).tanh())),
    ("distribute_over_terms", True, layer(lambda s, u, v, w: ((s.same(u) - s.same(v).sin()) * s.a).sum(-1).tanh())),
    ("distribute_over_terms", True, layer(lambda s, u, v, w: s.pair(cat(v, u - v)).tanh())),
    ("distribute_over_terms", False, layer(lambda s, u, v, w: s.same(u - v).tanh())),
    ("distribute_over_terms", False, layer(lambda s, u, v, w: s.same(u + w).tanh())),
    ("distribute_over_terms", False, layer(lambda s, u, v, w: s.short(u[:, :3] - v[:, :3]).tanh())),
    ("cross_scale", True, layer(lambda s, u, v, w: s.same(w * u).tanh())),
    ("cross_scale", False, layer(lambda s, u, v, w: s.same(v * u).tanh())),
    *[("multiply_before_mixing", fires, layer(message)) for fires, message in GENERATED],
    ("multiply_before_mixing", True, layer(GENERATED[0][1], fn.max)),
    ("group_terms", True, layer(lambda s, u, v, w: (s.a - s.same(v) + w - s.same(v).sin() + s.same(u)).tanh())),
    ("group_terms", False, layer(lambda s, u, v, w: (u - v + v.sin()).tanh())),
    *[("extract_own_terms", True, layer(lambda s, u, v, w: s.same(v) - u * w, r)) for r in REDUCERS],
    ("extract_own_terms", False, layer(lambda s, u, v, w: v - u * w)),
    ("extract_own_terms", False, layer(lambda s, u, v, w: u - v)),
    ("extract_own_terms", False, layer(lambda s, u, v, w: u * v, fn.max)),
    ("project_first", True, layer(lambda s, u, v, w: u * w, fn.mean, lambda s, y: s.narrow(y))),
    ("project_first", True, layer(lambda s, u, v, w: u, fn.sum, lambda s, y: s.narrow(y / s.a[:1].exp()))),
    ("project_first", False, layer(lambda s, u, v, w: u, fn.sum, lambda s, y: s.narrow(y / s.a.exp()))),
    ("project_first", False, layer(lambda s, u, v, w: u, fn.max, lambda s, y: s.narrow(y))),
    ("project_first", False, layer(lambda s, u, v, w: u, fn.sum, lambda s, y: s.wide(y))),
    ("project_last", True, layer(lambda s, u, v, w: u * w, before=lambda s, x: s.wide(x))),
    *[("project_last", True, layer(lambda s, u, v, w: s.same(u * v), r)) for r in (fn.sum, fn.mean)],
    ("project_last", False, layer(lambda s, u, v, w: s.same(u * v), fn.max)),
    ("scale_last", True, layer(lambda s, u, v, w: u, before=lambda s, x: (x * x[:, :1]) @ s.matrix[:8])),
    ("scale_last", False, layer(lambda s, u, v, w: u, before=lambda s, x: (x * s.a) @ s.matrix[:8])),
    ("scale_last", False, layer(lambda s, u, v, w: u, before=lambda s, x: s.narrow(x * x[:, :1]))),
    ("accumulate_product", True, layer(lambda s, u, v, w: u, before=lambda s, x: s.same(x) + s.same(x.sin()))),
    ("accumulate_product", True, layer(lambda s, u, v, w: u, before=lambda s, x: x @ s.same.weight + s.same(-x))),
    ("accumulate_product", False, layer(lambda s, u, v, w: u, before=lambda s, x: s.same(x) - s.same(x.sin()))),
    ("accumulate_product", False, layer(lambda s, u, v, w: (s.same(u * v) + s.same(u * v + w)).tanh())),
    ("sum_columns_first", True, layer(lambda s, u, v, w: u * w, after=lambda s, y: y.sum(1))),
    ("sum_columns_first", False, layer(lambda s, u, v, w: u * w, fn.max, lambda s, y: y.sum(1))),
]


@pytest.mark.parametrize(("rule", "fires", "model"), CASES, ids=[f"{rule}-{fires}" for rule, fires, _ in CASES])
def test_rule(rule, fires, model):
    args = random_graph(loops=False, isolated=3), randn(30, 8), randn(200, 1)
    compiled = assert_matches(model, *args, backend="reference")
    assert (rule in [rewrite.rule for rewrite in gnnopt.explain(compiled, *args).rewrites]) == fires


@pytest.mark.parametrize("is_pygs", [True, False])
def test_generated_matrices_are_not_made_and_an_unread_row_makes_no_nan(is_pygs):
    graph, x, maker = random_graph(loops=False, isolated=3), randn(30, 8), nn.Linear(2, 8 * 5)
    x.data[-1] = torch.nan
    model = NNConv(8, 5, maker, root_weight=False) if is_pygs else dglnn.NNConv(8, 5, maker, "mean")
    args = *((x, torch.stack(graph.edges())) if is_pygs else (graph, x)), randn(200, 2)
    compiled = assert_matches(model.double(), *args)
    assert "multiply_before_mixing" in [rewrite.rule for rewrite in gnnopt.explain(compiled, *args).rewrites]
    assert all(tensor.isfinite().all() for tensor in results(compiled, args))


def test_pygs_mean_is_taken_after_a_narrowing_product_and_reads_one_count_for_each_node():
    model, args = SAGEConv(40, 6).double(), (randn(30, 40), torch.randint(27, (2, 200)))
    report = gnnopt.explain(assert_matches(model, *args), *args)
    assert "project_first" in [rewrite.rule for rewrite in report.rewrites]
    assert re.findall(r"in\d = .* node x (\d+)", report.kernels[0].source).count("1") == 1


def test_dropout_stays_on_edges():
    def forward(self, g, x):
        g.ndata["x"] = x
        g.apply_edges(lambda e: {"m": F.dropout(e.src["x"], 0.5)})
        return g.edata["m"]

    graph = random_graph(2, 400)
    kept = gnnopt.compile(Layer(forward), strict=True)(graph, torch.ones(2, 1)) > 0
    assert 0.3 < kept[graph.edges()[0] == 0].float().mean() < 0.7


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.usefixtures("kernels_at_any_size")
def test_rows_that_no_edge_reads_make_no_nan(backend):
    def forward(self, g, x):
        g.ndata["degree"] = g.out_degrees().to(x)[:, None]
        return propagate(
            g, x, lambda e: self.fc(self.w * e.src["x"] / e.src["degree"]) + self.fc(e.src["x"] - e.dst["x"])
        )

    x = randn(30, 8)
    x.data[-1] = torch.nan
    args, model = (random_graph(loops=False, isolated=3), x), Layer(forward, w=(8,), fc=nn.Linear(8, 8))
    compiled = assert_matches(model, *args, backend=backend)
    assert all(tensor.isfinite().all() for tensor in results(compiled, args))


def test_a_maximum_skips_nan_in_a_term_that_left_it():
    x = torch.randn(30, 8, dtype=torch.float64)
    x[3] = torch.nan
    with torch.no_grad():
        assert_matches(dglnn.EdgeConv(8, 4).double(), random_graph(), x)


@pytest.mark.parametrize("width", [3, 16])
@pytest.mark.parametrize("reduce", [fn.sum, fn.max])
def test_coordinates_far_from_the_origin_keep_their_digits(width, reduce):
    model = Layer(
        lambda self, g, p: propagate(g, p, lambda e: self.fc(e.src["x"] - e.dst["x"]), reduce), fc=nn.Linear(width, 8)
    )
    graph, points = random_graph(), (torch.randn(30, width) + 1e6).requires_grad_()
    exact = results(model, (graph, points.detach().double().requires_grad_()))
    assert_close(results(gnnopt.compile(model.float(), strict=True), (graph, points)), exact)


@pytest.mark.parametrize(
    ("naive", "split"),
    [
        (NaiveGATConv(64, 16, 4), dglnn.GATConv(64, 16, 4)),
        (NaiveEdgeConv(64, 64), dglnn.EdgeConv(64, 64)),
        (NaiveGMMConv(64, 64, 2, 3), dglnn.GMMConv(64, 64, 2, 3)),
    ],
    ids=["gat", "edgeconv", "monet"],
)
def test_naive_layers_do_no_more_per_edge_than_the_stock_ones(naive, split):
    args = [random_graph(), randn(30, 64)] + [randn(230, 2)] * isinstance(naive, NaiveGMMConv)
    assert_matches(naive.double(), *args)
    before = gnnopt.explain(gnnopt.compile(naive, passes=("fuse", "recompute")), *args).edge_work
    after, stock = (gnnopt.explain(model, *args).edge_work for model in (naive, split.double()))
    assert before > 2 * after
    assert after == stock if isinstance(naive, NaiveGATConv) else after <= stock


@pytest.mark.parametrize(("nodes", "moves"), [(100, True), (2000, False)])
def test_work_stays_on_the_edges_of_a_large_graph_with_more_nodes(nodes, moves):
    model, given = CASES[0][2], (random_graph(nodes, 400, loops=False), randn(nodes, 8), randn(400, 1))
    compiled = assert_matches(model, *given, backend="reference")
    assert ("hoist_rowwise" in str(gnnopt.explain(compiled, *given))) == moves


@pytest.mark.parametrize(
    ("fires", "between", "use"),
    [
        (True, 32, lambda s, h: s.second(s.first(h))),
        (True, 32, lambda s, h: (s.first(h) * 0.3) @ s.second.weight.T),
        (True, 32, lambda s, h: s.second(h @ s.first.weight.T)),
        (False, 2, lambda s, h: s.second(s.first(h))),
        (False, 32, lambda s, h: s.second(s.first(h).tanh())),
        (False, 32, lambda s, h: s.second(y := s.first(h)) + y.sum()),
    ],
)
def test_neighbouring_maps_become_one_where_that_is_less_work(fires, between, use):
    model = Layer(lambda s, g, x: use(s, propagate(g, x)), first=nn.Linear(16, between), second=nn.Linear(between, 16))
    given = random_graph(600, 2000), randn(600, 16)
    assert_matches(model, *given)
    assert any(x.rule == "join_maps" for x in gnnopt.explain(model, *given).rewrites) == fires
