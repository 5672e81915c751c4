"""The stock layers that the benchmarks use, by name."""

import torch
from helpers import dglnn, randn
from torch import nn

LAYERS = {
    "gcn": lambda n, width, heads, **kw: dglnn.GraphConv(n, width * heads, **kw),
    "sage": lambda n, width, heads, **kw: dglnn.SAGEConv(n, width * heads, "mean"),
    "gin": lambda n, width, heads, **kw: dglnn.GINConv(nn.Linear(n, width * heads), learn_eps=True),
    "gat": lambda n, width, heads, **kw: dglnn.GATConv(n, width, heads, **kw),
    "gatv2": lambda n, width, heads, **kw: dglnn.GATv2Conv(n, width, heads, **kw),
    "dot": lambda n, width, heads, **kw: dglnn.DotGatConv(n, width, heads, **kw),
    "edgeconv": lambda n, width, heads, **kw: dglnn.EdgeConv(n, width * heads, **kw),
    "gmm": lambda n, width, heads, **kw: dglnn.GMMConv(n, width * heads, 2, 3, **kw),
}


def build(name, features=10, width=4, heads=3, dtype=torch.float64, **options):
    return LAYERS[name](features, width, heads, **options).to(dtype)


def inputs(name, graph, features=10, dtype=torch.float64):
    pseudo = [randn(graph.num_edges(), 2, dtype=dtype)] if name == "gmm" else []
    return graph, randn(graph.num_src_nodes(), features, dtype=dtype), *pseudo
