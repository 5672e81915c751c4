"""DGL's interface as the stand-in graph offers it."""

import contextlib
import itertools
import sys

import pytest
import torch
from helpers import (
    Layer,
    Plain,
    assert_falls_back,
    assert_matches,
    dgl,
    dglnn,
    edge_softmax,
    fn,
    line_of,
    propagate,
    randn,
    random_graph,
)
from torch import nn

import gnnopt

REDUCERS = (fn.sum, fn.mean, fn.max, fn.min)
PAIRS = list(itertools.permutations("uve", 2))


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "dot"])
@pytest.mark.parametrize("reducer", REDUCERS)
def test_every_builtin(op, reducer):
    def forward(self, g, u, v, e):
        g.ndata.update(u=u, v=v)
        g.edata["e"] = e
        messages = [getattr(fn, f"{a}_{op}_{b}")(a, b, "m") for a, b in PAIRS] + [
            fn.copy_u("u", "m"),
            fn.copy_e("e", "m"),
        ]
        outputs = []
        for message in messages:
            g.update_all(message, reducer("m", "y"))
            g.apply_edges(message)
            outputs += [g.ndata["y"], g.edata["m"]]
        return outputs

    graph = random_graph(loops=False, isolated=3)
    assert_matches(Layer(forward), graph, randn(30, 2, 3), randn(30, 1, 3), randn(200, 3))


def test_scalar_features():
    def forward(self, g, x, w):
        g.ndata["x"], g.edata["w"] = x, w
        g.update_all(fn.u_mul_e("x", "w", "m"), fn.sum("m", "y"))
        g.apply_edges(fn.u_dot_v("x", "y", "d"))
        return g.edata["d"]

    assert_matches(Layer(forward), random_graph(loops=False), randn(30), randn(200))


@pytest.mark.parametrize("side", ["src", "dst"])
def test_softmax_keeps_the_users_edge_order_and_survives_extreme_scores(side):
    graph = random_graph(loops=False, hub=1200)
    scores = 1e4 * torch.randn(graph.num_edges(), 3, dtype=torch.float64)
    scores[::50] = -torch.inf
    assert_matches(Layer(lambda self, g, e: edge_softmax(g, e, norm_by=side)), graph, scores.requires_grad_())


@pytest.mark.parametrize("reducer", [fn.max, fn.min])
def test_extremes_with_ties_infinities_nan_and_isolated_nodes(reducer):
    x = -torch.randint(1, 4, (30, 5)).double()
    x[0], x[1], x[2] = torch.inf, -torch.inf, torch.nan
    model = Layer(lambda self, g, x: propagate(g, x, reduce=reducer))
    for backend in ("cpu", "reference"):
        assert_matches(model, random_graph(loops=False, hub=2500, isolated=2), x.requires_grad_(), backend=backend)


@pytest.mark.parametrize("reducer", REDUCERS)
def test_node_functions(reducer):
    def forward(self, g, x):
        g.ndata["x"] = x
        g.update_all(fn.copy_u("x", "m"), reducer("m", "y"), lambda n: {"z": n.data["y"] + n.data["x"]})
        g.apply_nodes(lambda n: {"z": n.data["z"] * g.out_degrees()[:, None]})
        return g.ndata["z"], "y" in g.ndata, g.in_degrees(), g.num_edges()

    assert_matches(Layer(forward), random_graph(loops=False, isolated=2), randn(30, 3))


def test_features_on_the_graph_are_read_afresh_and_writes_reach_the_caller():
    class Model(nn.Module):
        def forward(self, g):
            g.update_all(fn.copy_u("feat", "m"), fn.sum("m", "out"))
            with g.local_scope():
                g.ndata["hidden"] = g.ndata.pop("out")
            g.local_var().ndata["hidden"] = g.ndata["out"]
            if "extra" in g.ndata:
                g.ndata["out"] = g.ndata["out"] + g.ndata.pop("extra")
            return g

    compiled = gnnopt.compile(Model(), strict=True)
    for width, extra in [(3, False), (3, False), (3, True), (5, False)]:
        graph = random_graph()
        graph.ndata.update({key: randn(30, width) for key in ["feat", "extra"][: 1 + extra]})
        expected = Model()(graph.local_var()).ndata
        assert compiled(graph) is graph
        torch.testing.assert_close(dict(graph.ndata), dict(expected))


def test_the_zero_in_degree_check_follows_each_graph(work):
    model, x = dglnn.GATConv(4, 2, 2).double(), randn(30, 4)
    compiled = assert_matches(model, random_graph(), x)
    with pytest.raises(dgl.DGLError, match="0-in-degree"):
        compiled(random_graph(loops=False, isolated=1), x)
    work.clear()
    assert_matches(model, random_graph(), x, compiled=compiled)
    assert work == []


def test_a_graph_held_by_the_model_and_embeddings_as_features():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.graph, self.table, self.conv = random_graph(), nn.Embedding(30, 30), dglnn.GraphConv(30, 30)

        def forward(self):
            return self.conv(self.graph, self.table.weight)

    model = Model().double()
    compiled = assert_matches(model)
    model.graph = random_graph(edges=90)
    assert_matches(model, compiled=compiled)
    assert gnnopt.explain(model).kernels


def test_two_graphs_on_the_same_nodes():
    def forward(self, g, other, x):
        return self.first(g, x).relu() + self.second(other, self.first(other, x)).flatten(1)

    model = Layer(forward, first=dglnn.GraphConv(4, 4), second=dglnn.GATConv(4, 2, 2))
    assert_matches(model, random_graph(), random_graph(edges=70), randn(30, 4))


def test_isinstance_sees_the_real_graph_type():
    model = Layer(lambda self, g, x: propagate(g, x) * (2 if isinstance(g, dgl.DGLGraph) else 3))
    assert_matches(model, random_graph(), randn(30, 2))


@pytest.mark.parametrize("rows", [0, 1, 29, 31])
@pytest.mark.parametrize("wrap", [lambda g: g, gnnopt.Graph.from_dgl], ids=["dgl", "gnnopt"])
def test_wrong_row_count_is_an_error_even_after_a_good_call(rows, wrap):
    graph, compiled = wrap(random_graph()), gnnopt.compile(dglnn.GATConv(4, 2, 2).double())
    compiled(graph, randn(30, 4))
    with pytest.raises((dgl.DGLError, ValueError), match=f"has {rows} rows .* nodes is 30"):
        compiled(graph, randn(rows, 4))


def test_wrong_row_count_names_the_rows_when_torch_meets_it_first():
    with pytest.raises((dgl.DGLError, RuntimeError), match=r"(?s)rows.*29|29.*rows"):
        gnnopt.compile(dglnn.GraphConv(4, 2).double(), strict=True)(random_graph(), randn(29, 4))


def test_a_mailbox_reducer_falls_back_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([dglnn.GraphConv(4, 4), dglnn.SAGEConv(4, 4, "lstm"), dglnn.GraphConv(4, 2)])

        def forward(self, g, x):
            for layer in self.layers[:-1]:
                x = layer(g, x).relu()
            return self.layers[-1](g, x)

    model, args = Model().double(), (random_graph(), randn(30, 4))
    assert assert_falls_back(model, *args, match="mailbox").startswith(line_of(Model, "x = layer(g, x)"))
    report = gnnopt.explain(model, *args)
    assert sum(k.walks == "CSR" and k.direction == "forward" for k in report.kernels) == 2 + 1, (
        "and the messages' gather"
    )
    assert len(report.fallbacks) == 1


GLOBAL_GRAPH = random_graph()

BETWEEN = {
    "some of the graph": lambda self, g, x: propagate(g, x)[g.in_degrees([0, 1]) % 30],
    "needs real data": lambda self, g, x: propagate(dgl.knn_graph(x, 3), x),
    "add_self_loop": lambda self, g, x: propagate(GLOBAL_GRAPH.local_var().add_self_loop(), propagate(g, x)),
    "reads a tensor's value": lambda self, g, x: propagate(g, x if x.sum() > 0 else -x),
    "depends on a tensor's values": lambda self, g, x: propagate(g, x).sum() * x.detach().unique(),
    "leave torch": lambda self, g, x: propagate(g, x) * float(x.detach().numpy().max()),
}


@pytest.mark.parametrize("reason", BETWEEN)
@pytest.mark.usefixtures("launch_by_launch")
def test_what_cannot_be_captured_runs_between_compiled_plans(reason):
    model, args = Layer(BETWEEN[reason]), (random_graph(), randn(30, 4))
    assert_matches(model, *args, compiled=assert_matches(model, *args))
    report = gnnopt.explain(model, *args)
    assert report.kernels and not report.fallbacks
    assert [x.where.startswith(__file__) for x in report.breaks[:1] if reason in x.reason] == [True]


@pytest.mark.parametrize("scoped", [False, True])
def test_an_opaque_call_sees_and_changes_the_graph_as_in_eager(scoped):
    def forward(self, g, x):
        with g.local_scope() if scoped else contextlib.nullcontext():
            before = g.local_var()
            g.ndata["h"] = propagate(g, x)
            g.send_and_recv([0, 1, 2], fn.copy_u("h", "m"), fn.sum("m", "z"))
            return propagate(g, g.ndata["z"]), "h" in before.ndata

    model, graph, x = Plain(forward), random_graph(), randn(30, 4)
    compiled = gnnopt.compile(model)
    with pytest.warns(gnnopt.FallbackWarning, match="send_and_recv") as caught:
        for _ in range(2):
            ours, theirs = graph.local_var(), graph.local_var()
            torch.testing.assert_close(compiled(ours, x), model(theirs, x))
            torch.testing.assert_close(dict(ours.ndata), dict(theirs.ndata))
    assert len(caught) == 1


def test_edges_added_in_forward_are_seen():
    def forward(self, g, x):
        first = propagate(g, x)
        g.add_edges([0, 1], [2, 3])
        return propagate(g, first)

    model, x = Plain(forward), randn(30, 4)
    compiled, ours = gnnopt.compile(model, strict=True), random_graph()
    theirs = ours.clone()
    for _ in range(3):
        torch.testing.assert_close(compiled(ours, x), model(theirs, x))


def test_a_message_function_may_make_an_opaque_call(capsys):
    def message(edges):
        print(edges.src["x"].shape[1], type(edges.dst["x"]).__name__, file=sys.stdout, flush=True)
        return edges.src["x"] * edges.dst["x"].sum().item()

    model, args = Layer(lambda self, g, x: propagate(g, x, message)), (random_graph(), randn(30, 4))
    assert_matches(model, *args, compiled=assert_matches(model, *args))
    assert capsys.readouterr().out == "4 Tensor\n" * 4


def test_a_model_that_passes_no_message_simply_runs():
    assert_matches(nn.Linear(3, 2).double(), randn(4, 3))
