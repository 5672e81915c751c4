"""Importing DGL, reading its graphs, and redirecting its edge softmax during a trace."""

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import xxhash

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


def dgl_structure(graph: Any) -> Structure:
    """The validated copy of a graph with one edge type, kept with the index that DGL shares among its views."""
    store = vars(graph._graph)
    ends, digest, structure = store.get("_gnnopt") or (graph.formats("coo").edges(), None, None)
    # DGL shares memory with the tensors that it was built from, and no version counter sees an edit through NumPy.
    current = [xxhash.xxh3_64_intdigest(ids.numpy()) for ids in ends if ids.is_cpu]
    if structure is None or current != digest:
        structure = Structure(ends[0], ends[1], graph.num_src_nodes(), graph.num_dst_nodes())
        store["_gnnopt"] = ends, current, structure
    return structure


_redirect_lock = threading.Lock()
_redirects: list[Any] = []


@contextmanager
def softmax_redirected(stand_in: type) -> Iterator[None]:
    """Send `edge_softmax` on an instance of `stand_in` to its `softmax` method. Real graphs still reach DGL.

    Layers import the function by name, so the redirect replaces the one that it calls in turn.
    """
    module: Any = sys.modules.get("dgl.ops.edge_softmax")
    if module is None:
        yield
        return
    with _redirect_lock:
        original = _redirects[0] if _redirects else module.edge_softmax_internal
        _redirects.append(original)

        def redirected(index: Any, *args: Any, **kwargs: Any) -> Any:
            return index.softmax(*args, **kwargs) if isinstance(index, stand_in) else original(index, *args, **kwargs)  # type: ignore[attr-defined]

        module.edge_softmax_internal = redirected
    try:
        yield
    finally:
        with _redirect_lock:
            _redirects.pop()
            if not _redirects:
                module.edge_softmax_internal = original
