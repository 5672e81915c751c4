"""What the models are built from: DGL where it imports, and otherwise this package's own layers."""

import importlib
from functools import partial
from typing import Any

from gnnopt.graph.dgl_graphs import import_dgl

try:
    DGL: Any = import_dgl()
except ImportError:
    DGL = None

layers: Any = importlib.import_module("dgl.nn" if DGL else "gnnopt.models.layers")
fn: Any = importlib.import_module("dgl.function" if DGL else "gnnopt.function")
edge_softmax: Any = importlib.import_module("dgl.nn.functional" if DGL else "gnnopt.ops").edge_softmax


def for_any_graph(kind: Any) -> Any:
    """Some of DGL's layers would refuse a node with no in-edge, which this package's own take."""
    return partial(kind, allow_zero_in_degree=True) if kind.__module__.startswith("dgl.") else kind
