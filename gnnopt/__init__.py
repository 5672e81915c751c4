"""A compiler for graph neural networks."""

import importlib
from typing import TYPE_CHECKING, Any

# Importing torch takes seconds, so each name is imported at its first use and `gnnopt --help` answers at once.
_HOMES = {
    "CaptureError": "gnnopt.errors",
    "Domain": "gnnopt.ir.domain",
    "FallbackWarning": "gnnopt.errors",
    "Graph": "gnnopt.graph.graph",
    "Potential": "gnnopt.deploy.potential",
    "ase": "gnnopt.ase",
    "compile": "gnnopt.runtime.module",
    "explain": "gnnopt.profiling.explain",
    "export": "gnnopt.deploy.writing",
    "function": "gnnopt.function",
    "import_dgl": "gnnopt.graph.dgl_graphs",
    "infer_nodes": "gnnopt.partition.fields",
    "load": "gnnopt.deploy.loading",
    "load_graph": "gnnopt.io.files",
    "models": "gnnopt.models",
    "ops": "gnnopt.ops",
    "profile": "gnnopt.profiling.run",
    "quantize": "gnnopt.quant.module",
    "shard": "gnnopt.sharding.shards",
}

if TYPE_CHECKING:
    from gnnopt import ase as ase
    from gnnopt import function as function
    from gnnopt import models as models
    from gnnopt import ops as ops
    from gnnopt.deploy.loading import load as load
    from gnnopt.deploy.potential import Potential as Potential
    from gnnopt.deploy.writing import export as export
    from gnnopt.errors import CaptureError as CaptureError
    from gnnopt.errors import FallbackWarning as FallbackWarning
    from gnnopt.graph.dgl_graphs import import_dgl as import_dgl
    from gnnopt.graph.graph import Graph as Graph
    from gnnopt.io.files import load_graph as load_graph
    from gnnopt.ir.domain import Domain as Domain
    from gnnopt.partition.fields import infer_nodes as infer_nodes
    from gnnopt.profiling.explain import explain as explain
    from gnnopt.profiling.run import profile as profile
    from gnnopt.quant.module import quantize as quantize
    from gnnopt.runtime.module import compile as compile
    from gnnopt.sharding.shards import shard as shard
else:
    __all__ = [name for name in _HOMES if name != "ase"]  # It needs an extra, and would hide ASE itself.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gnnopt' has no attribute {name!r}")
        home = importlib.import_module(_HOMES[name])
        globals()[name] = home if home.__name__ == f"gnnopt.{name}" else getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
