"""Importing DGL and reading its graphs."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any, NamedTuple

from gnnopt.graph.cache import Cache, digest
from gnnopt.graph.structure import Structure


def import_dgl() -> ModuleType:
    """Import DGL so that it works on a current torch. GraphBolt and `dgl.sparse` stay unavailable."""
    # With no backend chosen, DGL prints a notice to stdout and writes to the home directory.
    os.environ.setdefault("DGLBACKEND", "pytorch")
    if sys.modules.get("dgl") is None:
        # A failed `import dgl` leaves submodules behind that the next attempt would not bind to the package.
        for name in [name for name in sys.modules if name.startswith("dgl.")]:
            del sys.modules[name]
        # GraphBolt loads a library built for one torch version, and nothing else in DGL needs it.
        sys.modules["dgl.graphbolt"] = ModuleType("dgl.graphbolt")
    try:
        return importlib.import_module("dgl")
    except Exception as error:
        raise ImportError(
            f"DGL cannot be imported ({type(error).__name__}: {error}). "
            "Install gnnopt with its dgl extra, on Python 3.11 or 3.12: pip install '.[dgl]'"
        ) from error


def is_dgl_graph(candidate: object) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("dgl"), "DGLGraph", ()))


class Topology(NamedTuple):
    counts: list[int]
    """The nodes of each type."""
    structures: list[Structure]


def dgl_topology(graph: Any) -> Topology:
    """The validated copy of a graph's edges, kept with the index that DGL shares among its views."""
    store = vars(graph._graph)
    cache = store.get("_gnnopt") or store.setdefault("_gnnopt", Cache())
    ends = cache.get("ends", lambda: _ends(graph))

    def build() -> Topology:
        counts = [graph._graph.num_nodes(i) for i in range(len(graph.ntypes))]
        types = [(graph.get_ntype_id_from_src(a), graph.get_ntype_id_from_dst(b)) for a, _, b in graph.canonical_etypes]
        return Topology(
            counts, [Structure(u, v, counts[a], counts[b]) for (u, v), (a, b) in zip(ends, types, strict=True)]
        )

    # DGL shares memory with the tensors that it was built from.
    return cache.get("topology", build, [digest(ids) for pair in ends for ids in pair if ids.is_cpu])


def _ends(graph: Any) -> list[tuple[Any, Any]]:
    """`graph.edges()` for each type, without the wrappers that make it cost as much as a small graph's kernels."""
    dgl = sys.modules["dgl"]
    index = graph._graph if "coo" in graph._graph.formats()["created"] else graph.formats("coo")._graph
    listings = [dgl.heterograph_index._CAPI_DGLHeteroEdges(index, i, "eid") for i in range(len(graph.etypes))]
    return [(dgl.backend.from_dgl_nd(listing(0)), dgl.backend.from_dgl_nd(listing(1))) for listing in listings]
