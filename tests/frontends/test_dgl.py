"""DGL beyond one graph with built-in reducers."""

import math

import numpy as np
import pytest
import torch
from helpers import Layer, Plain, assert_falls_back, assert_matches, dgl, dglnn, fn, propagate, randn, random_graph
from torch import nn

import gnnopt

REDUCERS = {
    "sum": lambda m, x: m.sum(1) + m.mean((1, 2))[:, None],
    "extremes": lambda m, x: m.max(1).values * m.amin(1) + torch.min(m, dim=1, keepdim=True)[0].squeeze(1),
    "attention": lambda m, x: ((m * x.unsqueeze(1)).sum(-1, keepdim=True).softmax(1) * m).sum(1),
    "centred": lambda m, x: (m - m.mean(1, keepdim=True)).pow(3).mean(1) + m.var(1, unbiased=False),
    "deviation": lambda m, x: m.std(1, correction=0) + m.logsumexp(1),
    "columns": lambda m, x: torch.cat([m[:, :, 0, None], m[..., 2:]], -1).view(*m.shape[:2], 3, 1).sum(1).flatten(1),
    "degree": lambda m, x: (m / m.size(1)).sum(1) * (2 / np.log(m.shape[1] + 1)) + m.shape[1] ** -0.5,
    "singular": lambda m, x: m.square().sum(1).sqrt() / m.abs().sum(1),
}


def reducing(reducer):
    def forward(self, g, x):
        g.ndata["x"] = x
        g.update_all(fn.u_mul_v("x", "x", "m"), lambda n: {"y": reducer(n.mailbox["m"], n.data["x"])})
        return g.ndata["y"]

    return Layer(forward)


@pytest.mark.parametrize("name", REDUCERS)
def test_reducers_over_the_mailbox(name, work):
    model = reducing(REDUCERS[name])
    compiled = gnnopt.compile(model, strict=True)
    for nodes, edges in [(30, 200), (20, 25)]:
        graph = random_graph(nodes, edges, loops=False, isolated=2).to_simple()
        assert_matches(model, graph, randn(nodes, 4), compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.parametrize(
    ("reason", "reducer"),
    [
        ("edge order", lambda m, x: m.cumsum(1).sum(1)),
        ("edge order", lambda m, x: m.max(1).indices * x),
        ("mailbox", lambda m, x: m[:, 0]),
        ("mixes the nodes", lambda m, x: m.sum(1) - x.mean(0)),
        ("mixes the nodes", lambda m, x: m.sum(1) / m.shape[0]),
        ("size of its mailbox", lambda m, x: m.sum(1) * (2 if m.shape[1] > 5 else 3)),
        ("size of its mailbox", lambda m, x: m.sum(1) * math.exp(-m.shape[1])),
    ],
)
def test_reducers_that_depend_on_order_or_buckets_fall_back(reason, reducer):
    assert_falls_back(reducing(reducer), random_graph(), randn(30, 4), match=reason)


@pytest.mark.parametrize("name", ["copy_u_max", "copy_e_mean", "u_div_e_min", "u_sub_e_sum", "v_dot_e", "copy_v"])
def test_dgl_ops(name):
    graph = random_graph(loops=False, isolated=2)
    operands = [randn(200 if x == "e" else 30, 3) for x in name.split("_") if x in "uve"]
    # DGL sends the gradient of an empty maximum to edge 0, so the clamp keeps any from reaching one.
    assert_matches(Plain(lambda self, *args: getattr(dgl.ops, name)(*args).clamp(-99, 99)), graph, *operands)


def test_readouts_follow_each_batch(work):
    def forward(self, g, x, e):
        g.ndata["x"], g.edata["e"] = propagate(g, x), e
        pooled = dgl.mean_nodes(g, "x") + dgl.max_edges(g, "e")
        return pooled, dgl.broadcast_nodes(g, pooled) * dgl.softmax_nodes(g, "x") / g.batch_size

    model = Layer(forward)
    compiled = gnnopt.compile(model, strict=True)
    for count in (3, 7, 2, 1):
        graph = dgl.batch([random_graph(n, 9) for n in range(3, 3 + count)])
        assert_matches(model, graph, randn(graph.num_nodes(), 3), randn(graph.num_edges(), 3), compiled=compiled)
    assert work.count("capture") == 1


def heterograph(users=9, items=6, follows=20):
    ends = {
        ("user", "buys", "item"): (torch.randint(users, (25,)), torch.randint(items - 1, (25,))),
        ("item", "bought", "user"): (torch.randint(items, (15,)), torch.randint(users, (15,))),
        ("user", "follows", "user"): tuple(torch.randint(users, (2, follows))),
    }
    return dgl.heterograph(ends, {"user": users, "item": items})


def features(graph):
    return {name: randn(graph.num_src_nodes(name), 4) for name in graph.srctypes}


def relational(aggregate="sum"):
    layers = {
        "buys": dglnn.GraphConv(4, 4, allow_zero_in_degree=True),
        "bought": dglnn.SAGEConv(4, 4, "mean"),
        "follows": dglnn.GINConv(nn.Linear(4, 4)),
    }
    return dglnn.HeteroGraphConv(layers, aggregate).double()


@pytest.mark.parametrize("aggregate", ["sum", "stack", "max"])
def test_hetero_graph_conv_with_sizes_that_change_and_an_empty_relation(aggregate, work):
    model = relational(aggregate)
    compiled = gnnopt.compile(model, strict=True)
    for graph in (heterograph(), heterograph(7, 7, 31), heterograph(follows=0)):
        assert_matches(model, graph, features(graph), compiled=compiled)
    assert work.count("capture") == 1
    assert gnnopt.explain(compiled, graph, features(graph)).kernels


@pytest.mark.parametrize("across", ["sum", "mean", "max", "stack", lambda parts: parts[0] - parts[-1]])
@pytest.mark.parametrize("reduce", [fn.mean, fn.max])
def test_multi_update_all(across, reduce):
    def forward(self, g, x):
        g.ndata["x"] = x
        g.apply_edges(fn.u_dot_v("x", "x", "w"))
        g.edges["buys"].data["w"] = g.edges["buys"].data["w"].tanh()
        functions = dict.fromkeys(reversed(g.etypes), (fn.u_mul_e("x", "w", "m"), reduce("m", "y")))
        g.multi_update_all(functions, across, lambda nodes: {"y": nodes.data["y"] + 1})
        g.update_all(fn.copy_u("x", "m"), fn.sum("m", "z"))
        return g.nodes["user"].data["y"], [g.ndata[key][name] for key in "yz" for name in g.ntypes]

    graph = heterograph()
    assert_matches(Layer(forward), graph, features(graph), tolerance=1e-7)


@pytest.mark.parametrize("hetero", [False, True])
def test_blocks_from_a_sampler_compile_once(hetero, work):
    def forward(self, blocks, x):
        return self.second(blocks[1], self.first(blocks[0], x))

    graph, sampler = (
        heterograph(40, 30, 300) if hetero else random_graph(200, 2000),
        dgl.dataloading.NeighborSampler([4, 3]),
    )
    layers = (relational(), relational()) if hetero else (dglnn.SAGEConv(4, 4, "gcn"), dglnn.GATConv(4, 2, 2))
    model = Plain(forward, first=layers[0], second=layers[1])
    compiled = gnnopt.compile(model, strict=True)
    for size in (20, 12, 25):
        seeds = torch.arange(size)
        blocks = sampler.sample_blocks(graph, dict.fromkeys(graph.ntypes, seeds) if hetero else seeds)[2]
        assert_matches(model, blocks, features(blocks[0]) if hetero else features(blocks[0])["_N"], compiled=compiled)
    assert work.count("capture") == 1


def test_a_block_with_no_destination_and_weights_on_a_block():
    model = Plain(
        lambda self, g, x, w: self.conv(g, x, edge_weight=self.norm(g, w)), norm=dglnn.EdgeWeightNorm("right")
    )
    model.conv = dglnn.GraphConv(4, 2, allow_zero_in_degree=True).double()
    block = dgl.create_block(([0, 1, 4, 4], [0, 1, 1, 2]), 5, 3)
    compiled = assert_matches(model, block, randn(5, 4), randn(4))
    x = randn(5, 4)
    y = compiled(dgl.create_block(([], []), 5, 0), x, randn(0))
    assert y.shape == (0, 2)
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_a_bad_edge_weight_raises_dgls_own_error():
    model, graph = dglnn.APPNPConv(2, 0.1), random_graph()
    compiled = assert_matches(model, graph, randn(30, 3), randn(230).abs())
    with pytest.raises(dgl.DGLError, match="Non-positive edge weight"):
        compiled(graph, randn(30, 3), randn(230))


def test_a_graph_built_in_forward_leaves_its_layers_compiled(work):
    def forward(self, x):
        for conv in self.convs:
            x = conv(self.knn(x), x.flatten(0, 1)).view(*x.shape[:2], -1).tanh()
        return x.max(1)[0]

    model = Plain(forward, knn=dglnn.KNNGraph(4), convs=nn.ModuleList([dglnn.EdgeConv(3, 8), dglnn.EdgeConv(8, 2)]))
    compiled = assert_matches(model, randn(2, 15, 3))
    work.clear()
    assert_matches(model, randn(2, 15, 3), compiled=compiled)
    assert not work
    assert (
        sum(k.direction == "forward" and k.walks == "CSR" for k in gnnopt.explain(model, randn(2, 9, 3)).kernels) == 2
    )


def test_a_type_out_of_range():
    with pytest.raises(IndexError, match="weights for 2"):
        gnnopt.compile(dglnn.RelGraphConv(4, 4, 2).double())(random_graph(), randn(30, 4), torch.arange(230) % 3)
