"""Stock DGL layers end to end."""

import copy
import itertools

import dense
import pytest
import torch
from helpers import assert_close, assert_matches, dataset, dgl, dglnn, randn, random_graph, results
from layers import LAYERS, build, inputs
from torch import nn

import gnnopt
from gnnopt import Domain
from gnnopt.switches import PASSES

every_layer = pytest.mark.parametrize("name", LAYERS)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matches_eager_and_dense_float64(name, dtype):
    model, (graph, *tensors) = build(name, dtype=dtype), inputs(name, random_graph(hub=1100), dtype=dtype)
    compiled = assert_matches(model, graph, *tensors)
    exact, doubles = copy.deepcopy(model).double(), [x.detach().double().requires_grad_() for x in tensors]
    expected = results(exact, doubles, lambda *xs: getattr(dense, name)(exact, dense.Dense(graph), *xs))
    assert_close(results(compiled, (graph, *tensors)), expected)


@pytest.mark.parametrize("name", ["gat", "edgeconv", pytest.param("gmm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("passes", [c for n in range(3) for c in itertools.combinations(PASSES, n)], ids="+".join)
def test_each_subset_of_passes(name, passes):
    assert_matches(build(name), *inputs(name, random_graph()), passes=passes)


@every_layer
def test_reference_backend_builds_nothing(name, work):
    assert_matches(build(name), *inputs(name, random_graph()), backend="reference")
    assert work == ["capture"]


@every_layer
def test_first_and_second_derivatives_by_finite_differences(name):
    graph, *tensors = inputs(name, random_graph(5, 9), 5)
    compiled = gnnopt.compile(build(name, 5, 2, 2), strict=True)
    assert torch.autograd.gradcheck(lambda *xs: compiled(graph, *xs), tensors)
    assert torch.autograd.gradgradcheck(lambda *xs: compiled(graph, *xs), tensors, fast_mode=True)


@pytest.mark.parametrize("name", ["gat", "gatv2"])
def test_gradcheck_with_attention_dropout(name):
    graph, x = inputs(name, random_graph(6, 20), 5)
    compiled = gnnopt.compile(build(name, 5, 2, 2, attn_drop=0.4), strict=True)

    def seeded(x, seed=3):
        torch.manual_seed(seed)
        return compiled(graph, x)

    assert torch.autograd.gradcheck(seeded, [x])
    assert not torch.equal(seeded(x), seeded(x, seed=4))


@every_layer
def test_no_dgl_kernel_runs_and_nothing_edge_sized_is_saved(name, monkeypatch):
    for kernel in [key for key in vars(dgl._sparse_ops) if key.startswith("_CAPI_DGLKernel")]:
        monkeypatch.setattr(dgl._sparse_ops, kernel, None)
    model, args = build(name, **({"attn_drop": 0.5} if "gat" in name else {})), inputs(name, random_graph(30, 2000))
    with pytest.raises(TypeError, match="not callable"):
        model(*args)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results(gnnopt.compile(model, strict=True), args)
    given = {x.data_ptr() for x in args[1:]}
    assert saved and all(x.numel() < 2000 for x in saved if x.data_ptr() not in given)
    report = gnnopt.explain(model, *args)
    assert report.kernels and not report.materialised
    assert not any(value.domain is Domain.EDGE for value in report.saved)


@every_layer
def test_a_new_size_compiles_nothing(name, work):
    model = build(name, allow_zero_in_degree=True)
    compiled = assert_matches(model, *inputs(name, random_graph(10, 0)))
    work.clear()
    for nodes, edges in [(50, 300), (1, 1), (1, 7), (2, 1), (12, 12), (10, 64), (400, 3)]:
        assert_matches(model, *inputs(name, random_graph(nodes, edges, loops=False)), compiled=compiled)
    assert work == []


@every_layer
@pytest.mark.parametrize("nodes", [0, 1, 5])
def test_no_edges(name, nodes):
    model, args = build(name, allow_zero_in_degree=True), inputs(name, random_graph(nodes, 0, loops=False))
    ours = results(gnnopt.compile(model, strict=True), args)
    assert_close(ours[:1], [model(*args)])
    # DGL's gradient of a maximum over no edges is wrong.
    assert_close(ours, [0 * x for x in ours] if name == "edgeconv" else results(model, args))


@every_layer
def test_blocks(name, work):
    model = build(name, allow_zero_in_degree=True)
    compiled = gnnopt.compile(model, strict=True)
    for seeds in (7, 1, 20):
        block = dgl.to_block(dgl.sampling.sample_neighbors(random_graph(60, 500), range(seeds), 4), torch.arange(seeds))
        assert_matches(model, *inputs(name, block), compiled=compiled)
    assert work.count("capture") == 1


@every_layer
def test_gnnopt_graph_and_int32_ids_give_the_same_bits(name):
    graph, *tensors = inputs(name, random_graph())
    compiled = gnnopt.compile(build(name), strict=True)
    for other in (gnnopt.Graph.from_dgl(graph), graph.int(), graph.formats("csc")):
        assert_close([compiled(other, *tensors)], [compiled(graph, *tensors)], 1e-14)


def _mlp(n):
    return nn.Sequential(nn.Linear(n, 6), nn.ReLU(), nn.Linear(6, 6))


VARIANTS = {
    "sage-pool": lambda g, x: (dglnn.SAGEConv(6, 3, "pool"), x),
    "sage-gcn": lambda g, x: (dglnn.SAGEConv(6, 9, "gcn", feat_drop=0.3), x),
    "gcn-weighted": lambda g, x: (dglnn.GraphConv(6, 3, activation=torch.relu), x, None, randn(g.num_edges())),
    "gat-weights-returned": lambda g, x: (dglnn.GATConv(6, 3, 2, residual=True), x, randn(g.num_edges()), True),
    "gat-pair": lambda g, x: (dglnn.GATConv((6, 4), 3, 2), (x, randn(30, 4))),
    "gat-time-axis": lambda g, x: (dglnn.GATConv(6, 3, 2), randn(30, 2, 6)),
    "gin-max": lambda g, x: (dglnn.GINConv(_mlp(6), "max"), x),
    "gine": lambda g, x: (dglnn.GINEConv(_mlp(6)), x, randn(g.num_edges(), 6)),
    "edgeconv-batch-norm": lambda g, x: (dglnn.EdgeConv(6, 5, batch_norm=True), x),
    "gmm-max": lambda g, x: (dglnn.GMMConv(6, 5, 3, 2, "max", residual=True), x, randn(g.num_edges(), 3)),
    "agnn": lambda g, x: (dglnn.AGNNConv(), x),
    "appnp": lambda g, x: (dglnn.APPNPConv(4, 0.1), x.float().detach().requires_grad_()),
    "sg": lambda g, x: (dglnn.SGConv(6, 3, k=2), x),
    "tag": lambda g, x: (dglnn.TAGConv(6, 3), x),
    "gcn2": lambda g, x: (dglnn.GCN2Conv(6, 1), x, randn(30, 6)),
    "nn": lambda g, x: (dglnn.NNConv(6, 3, nn.Linear(2, 18)), x, randn(g.num_edges(), 2)),
    "egat": lambda g, x: (dglnn.EGATConv(6, 2, 3, 4, 2), x, randn(g.num_edges(), 2)),
    "cf": lambda g, x: (dglnn.CFConv(6, 2, 4, 3), x, randn(g.num_edges(), 2)),
    "egnn": lambda g, x: (dglnn.EGNNConv(6, 8, 3), x, randn(30, 3)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_stock_layers(variant):
    graph = random_graph()
    model, *args = VARIANTS[variant](graph, randn(30, 6))
    assert_matches(model.double(), graph, *args)


@pytest.mark.parametrize("name", ["gcn", "gat", "edgeconv"])
def test_a_real_graph_with_hubs(name):
    data = dataset("github")
    graph = dgl.graph((data["src"], data["dst"])).add_self_loop()
    assert_matches(build(name), *inputs(name, graph))
