"""A compiler for graph neural networks."""

from gnnopt import function, ops
from gnnopt.capture.dgl_support import import_dgl
from gnnopt.errors import CaptureError, FallbackWarning
from gnnopt.graph.graph import Graph
from gnnopt.ir.domain import Domain
from gnnopt.runtime.explain import explain
from gnnopt.runtime.module import compile

__all__ = ["CaptureError", "Domain", "FallbackWarning", "Graph", "compile", "explain", "function", "import_dgl", "ops"]
