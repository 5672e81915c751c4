"""Two-layer node classifiers of stock `dgl.nn` layers, or their equals without DGL.

Each is called as `model(graph, features)`. `layers` is the module that supplies the layers' classes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gnnopt.models.library import for_any_graph
from gnnopt.models.library import layers as LAYERS


class _TwoLayers(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module, dropout: float) -> None:
        super().__init__()
        self.first, self.second, self.dropout = first, second, nn.Dropout(dropout)

    def forward(self, graph: Any, x: Tensor, *edge_inputs: Tensor) -> Tensor:
        x = F.relu(self.first(graph, self.dropout(x), *edge_inputs))
        return self.second(graph, self.dropout(x), *edge_inputs)


class GCN(_TwoLayers):
    """Kipf and Welling, 2017."""

    def __init__(self, features: int, hidden: int, classes: int, dropout: float = 0.5, *, layers: Any = LAYERS) -> None:
        layer = for_any_graph(layers.GraphConv)
        super().__init__(layer(features, hidden), layer(hidden, classes), dropout)


class GraphSAGE(_TwoLayers):
    """Hamilton, Ying and Leskovec, 2017, with the mean aggregator."""

    def __init__(self, features: int, hidden: int, classes: int, dropout: float = 0.5, *, layers: Any = LAYERS) -> None:
        super().__init__(layers.SAGEConv(features, hidden, "mean"), layers.SAGEConv(hidden, classes, "mean"), dropout)


class GIN(_TwoLayers):
    """Xu, Hu, Leskovec and Jegelka, 2019."""

    def __init__(self, features: int, hidden: int, classes: int, dropout: float = 0.5, *, layers: Any = LAYERS) -> None:
        def layer(inputs: int, outputs: int) -> nn.Module:
            mlp = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
            return layers.GINConv(mlp, "sum", learn_eps=True)

        super().__init__(layer(features, hidden), layer(hidden, classes), dropout)


class EdgeConvNet(_TwoLayers):
    """The convolution of Wang et al., 2019, on a fixed graph."""

    def __init__(self, features: int, hidden: int, classes: int, dropout: float = 0.5, *, layers: Any = LAYERS) -> None:
        layer = for_any_graph(layers.EdgeConv)
        super().__init__(layer(features, hidden), layer(hidden, classes), dropout)


class MoNet(_TwoLayers):
    """Monti et al., 2017, with pseudo-coordinates learned from the endpoints' degrees."""

    def __init__(
        self, features: int, hidden: int, classes: int, dropout: float = 0.5, kernels: int = 3, *, layers: Any = LAYERS
    ) -> None:
        layer = for_any_graph(layers.GMMConv)
        first, second = layer(features, hidden, 2, kernels), layer(hidden, classes, 2, kernels)
        super().__init__(first, second, dropout)
        self.project = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

    def forward(self, graph: Any, x: Tensor, *edge_inputs: Tensor) -> Tensor:
        with graph.local_scope():
            graph.ndata["norm"] = graph.in_degrees().to(x).clamp(min=1).rsqrt()
            graph.apply_edges(lambda edges: {"u": torch.stack([edges.src["norm"], edges.dst["norm"]], dim=1)})
            pseudo = self.project(graph.edata["u"])
        return super().forward(graph, x, pseudo)


class GAT(nn.Module):
    """Veličković et al., 2018. `hidden` is the width of all heads together."""

    layer = "GATConv"

    def __init__(
        self, features: int, hidden: int, classes: int, dropout: float = 0.6, heads: int = 8, *, layers: Any = LAYERS
    ) -> None:
        super().__init__()
        if hidden % heads:
            raise ValueError(f"hidden must be a multiple of the {heads} heads, not {hidden}")
        layer = for_any_graph(getattr(layers, self.layer))
        self.first = layer(features, hidden // heads, heads, feat_drop=dropout, attn_drop=dropout)
        self.second = layer(hidden, classes, 1, feat_drop=dropout, attn_drop=dropout)

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        x = F.elu(self.first(graph, x).flatten(1))
        return self.second(graph, x).mean(1)


class GATv2(GAT):
    """Brody, Alon and Yahav, 2022."""

    layer = "GATv2Conv"
