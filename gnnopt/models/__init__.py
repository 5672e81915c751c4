"""Reference models in DGL's style, as users write them. The compiler knows nothing of them."""

from gnnopt.models import layers
from gnnopt.models.naive import NaiveEdgeConv, NaiveGATConv, NaiveGMMConv
from gnnopt.models.networks import GAT, GCN, GIN, EdgeConvNet, GATv2, GraphSAGE, MoNet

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
    "layers",
]
