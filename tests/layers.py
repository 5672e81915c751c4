"""The stock layers that the benchmarks use, by name."""

import torch
from helpers import HAS_DGL, dglnn, randn
from torch import nn

from gnnopt.models import layers as own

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
# Their equals, for a machine without DGL.
_OWN = {
    "gcn": lambda n, width, heads: own.GraphConv(n, width * heads),
    "sage": lambda n, width, heads: own.SAGEConv(n, width * heads, "mean"),
    "gin": lambda n, width, heads: own.GINConv(nn.Linear(n, width * heads), "sum", True),
    "gat": lambda n, width, heads: own.GATConv(n, width, heads, 0, 0),
    "gatv2": lambda n, width, heads: own.GATv2Conv(n, width, heads, 0, 0),
    "edgeconv": lambda n, width, heads: own.EdgeConv(n, width * heads),
    "gmm": lambda n, width, heads: own.GMMConv(n, width * heads, 2, 3),
}


def build(name, features=10, width=4, heads=3, dtype=torch.float64, **options):
    return LAYERS[name](features, width, heads, **options).to(dtype)


def any_layer(name, features=10, width=4, heads=3, dtype=torch.float64):
    """DGL's layer, or without DGL its equal."""
    return (LAYERS if HAS_DGL else LAYERS | _OWN)[name](features, width, heads).to(dtype)


def inputs(name, graph, features=10, dtype=torch.float64):
    pseudo = [randn(graph.num_edges(), 2, dtype=dtype)] if name == "gmm" else []
    return graph, randn(graph.num_src_nodes(), features, dtype=dtype), *pseudo
