import pytest
import torch
import torch_geometric.nn as pyg
from helpers import Layer, Plain, assert_close, dgl, dglnn, edge_softmax, propagate, randn, random_graph

import gnnopt
from gnnopt.partition.fields import localise
from gnnopt.runtime.module import compiler_of


def stack(*layers):
    def forward(self, g, x):
        for layer in self.layers:
            x = layer(g, x).flatten(1).tanh()
        return x

    return Plain(forward, layers=torch.nn.ModuleList(layers))


def by_source(self, g, x, e):
    g.edata["a"] = edge_softmax(g, e, norm_by="src")
    return propagate(g, x, lambda edges: edges.src["x"] * edges.data["a"])


CASES = {
    "gcn": (lambda: stack(dglnn.GraphConv(4, 4), dglnn.GraphConv(4, 2)), "g x", 2),
    "mixed": (lambda: stack(dglnn.GATConv(4, 2, 2), dglnn.SAGEConv(4, 4, "gcn"), dglnn.EdgeConv(4, 3)), "g x", 3),
    "by source": (lambda: Layer(by_source), "g x e", 2),
    "pyg gcn": (lambda: pyg.GCN(4, 4, 2, norm="batch_norm", dropout=0.5), "x index", 2),
    "pyg appnp": (lambda: pyg.APPNP(3, 0.1), "x index", 3),
    "pyg both ways": (lambda: pyg.DirGNNConv(pyg.SAGEConv(4, 2)), "x index", 1),
    "pyg typed": (lambda: pyg.RGCNConv(4, 2, 2), "x index types", 1),
}


@pytest.mark.parametrize("name", CASES)
def test_chosen_nodes_get_the_whole_graphs_results_from_a_small_field(name):
    build, names, depth = CASES[name]
    graph, model = random_graph(400, 700), build().double().eval()
    given = {"g": graph, "x": randn(400, 4), "e": randn(1100, 1), "index": torch.stack(graph.edges())}
    args = [(given | {"types": torch.arange(1100) % 2})[x] for x in names.split()]
    compiled, nodes = gnnopt.compile(model, strict=True), torch.tensor([7, 300, 7, 2])
    assert_close([gnnopt.infer_nodes(compiled, nodes, *args)], [model(*args)[nodes]])
    with torch.no_grad():
        local, inputs = localise(compiler_of(compiled), model, args, {})
    assert local.depth == depth
    assert len(local.field(inputs, nodes.numpy()).nodes) < 100


def test_an_isolated_node_and_a_quantised_model():
    model, args = pyg.GraphSAGE(4, 4, 2), (torch.randn(20, 4), torch.randint(19, (2, 50)))
    assert_close([gnnopt.infer_nodes(model, [19], *args)], [model(*args)[19:]])
    quantised = gnnopt.quantize(model, args)
    assert torch.equal(gnnopt.infer_nodes(quantised, [3, 19], *args), quantised(*args)[[3, 19]])


def pooled(self, g, x):
    g.ndata["y"] = propagate(g, x)
    return dgl.sum_nodes(g, "y")


@pytest.mark.parametrize(
    "forward",
    [pooled, lambda self, g, x: propagate(g, x).softmax(0), lambda self, g, x: (y := propagate(g, x)) - y.mean(0)],
)
def test_a_model_that_needs_the_whole_graph_is_refused(forward):
    with pytest.raises(gnnopt.CaptureError, match=r"neighbourhood|pooling"):
        gnnopt.infer_nodes(Layer(forward), [0], random_graph(), randn(30, 4))
