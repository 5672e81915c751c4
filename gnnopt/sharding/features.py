"""The features in a graph's file: a NumPy archive's other arrays, or a DGL graph's `ndata` and `edata`."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gnnopt.graph.dgl_graphs import import_dgl
from gnnopt.graph.graph import Graph
from gnnopt.io import npz
from gnnopt.io.files import DGL_MARK

Found = tuple[str, Any, str]
"""A name, its array or None, and "node" or "edge" if the file says which."""


def features_in(path: Path, graph: Graph) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], dict[str, str]]:
    """Those of nodes, those of edges, and why any other array is left out. `graph` is what was read from the file."""
    found = {(name, unit): x for name, x, unit in _arrays(path)}
    src, dst, nodes = (found.pop((name, ""), None) for name in npz.KEYS)
    kept: dict[str, dict[str, np.ndarray]] = {"node": {}, "edge": {}}
    if src is None or dst is None or nodes is None:
        return {}, {}, {}
    rows = {"node": int(nodes.item()), "edge": len(src)}
    is_as_stored = {
        "node": rows["node"] == graph.num_nodes,
        "edge": np.array_equal(src, graph.src) and np.array_equal(dst, graph.dst),
    }
    left_out = {}
    for (name, declared), x in found.items():
        if x is None or x.dtype.kind not in "biufc":
            left_out[name] = "it does not hold numbers of a type that NumPy has"
        elif not (units := [unit for unit in rows if declared in ("", unit) and x.shape[:1] == (rows[unit],)]):
            left_out[name] = "it has a row neither for each node nor for each edge"
        elif not (usable := [unit for unit in units if is_as_stored[unit]]):
            left_out[name] = f"the flags changed the {units[0]}s that it belongs to"
        else:
            for unit in usable:
                kept[unit][name] = x.astype(x.dtype.newbyteorder("="), copy=False)
    return kept["node"], kept["edge"], left_out


def _arrays(path: Path) -> Iterator[Found]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        if file.peek(len(DGL_MARK)).startswith(DGL_MARK):
            yield from _of_dgl(import_dgl().load_graphs(str(path))[0][0])
        elif zipfile.is_zipfile(file):
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                for name in archive if all(name in archive for name in npz.KEYS) else ():
                    try:
                        yield name, np.asarray(archive[name]), ""
                    except ValueError:
                        yield name, None, ""


def _of_dgl(graph: Any) -> Iterator[Found]:
    for name, x in zip(npz.KEYS, (*graph.edges(), graph.num_nodes()), strict=True):
        yield name, np.asarray(x), ""
    for unit, frame in (("node", graph.ndata), ("edge", graph.edata)):
        for name, x in frame.items():
            yield name, (x.float() if x.dtype == torch.bfloat16 else x).numpy(), unit
