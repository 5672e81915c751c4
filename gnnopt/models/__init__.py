"""Reference models in DGL's style, as users write them. The compiler knows nothing of them. They need DGL."""

from gnnopt import import_dgl

import_dgl()

from gnnopt.models.naive import NaiveEdgeConv, NaiveGATConv, NaiveGMMConv  # noqa: E402
from gnnopt.models.networks import GAT, GCN, GIN, EdgeConvNet, GATv2, GraphSAGE, MoNet  # noqa: E402

__all__ = [
    "GAT",
    "GCN",
    "GIN",
    "EdgeConvNet",
    "GATv2",
    "GraphSAGE",
    "MoNet",
    "NaiveEdgeConv",
    "NaiveGATConv",
    "NaiveGMMConv",
]
