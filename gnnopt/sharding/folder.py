"""The folder that `gnnopt partition` writes.

shards.json     the format's version, the counts, a mark of the graph and its cut, and the features' names
part-R.npz      rank R's `Cut`, the mark, and its rows of each feature as node_0, node_1, ..., edge_0, ...
node_ids.csv    each node's id in the source file, where that is not its number
"""

import contextlib
import json
import signal
import sys
import threading
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnopt.disk import DRAFT, drafted
from gnnopt.graph.structure import Structure
from gnnopt.sharding import cutting
from gnnopt.sharding.ranks import digest

FORMAT = 1
_INDEX = "shards.json"
Features = Mapping[str, np.ndarray]


class Index(NamedTuple):
    parts: int
    nodes: int
    edges: int
    mark: int
    node_features: list[str]
    edge_features: list[str]


def check_empty(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(not x.name.startswith(DRAFT) for x in path.iterdir())):
        raise ValueError(f"{path} already exists and is not an empty folder")


@contextlib.contextmanager
def _unwinding_when_stopped() -> Iterator[None]:
    """A job that is cancelled, or whose terminal closes, would otherwise leave a draft as large as the graph."""
    stops = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP") and signal.getsignal(x) is signal.SIG_DFL]
    with contextlib.ExitStack() as stack:
        for stop in stops if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, stop, signal.signal(stop, lambda number, _: sys.exit(128 + number)))
        yield


def write(
    path: Path, graph: Structure, parts: int, by_node: Features, by_edge: Features, node_ids: Any = None
) -> list[dict[str, int]]:
    """The folder appears whole or not at all. Returns each part's counts. `node_ids` is a pandas index."""
    check_empty(path)
    owner, counts = cutting.owners(graph, parts), []
    mark = digest(str(cutting.fingerprint(graph)), owner)
    about = Index(parts, graph.counts["dst"], graph.num_edges, mark, list(by_node), list(by_edge))
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with _unwinding_when_stopped(), drafted(path) as draft:
        draft.mkdir()
        for rank, cut in enumerate(cutting.cuts(graph, owner, parts)):
            arrays: dict[str, Any] = {f"node_{i}": x[cut.nodes] for i, x in enumerate(by_node.values())}
            arrays |= {f"edge_{i}": x[cut.edges] for i, x in enumerate(by_edge.values())}
            np.savez(draft / f"part-{rank}.npz", mark=np.array([mark, rank]), **cut._asdict(), **arrays)
            counts.append({name: len(getattr(cut, name)) for name in ("nodes", "edges", "halo")})
        if node_ids is not None:
            node_ids.to_frame(index=False, name="id" if node_ids.nlevels == 1 else node_ids.names).to_csv(
                draft / "node_ids.csv", index_label="node"
            )
        # Its name sorts last, so a folder that has it is complete.
        (draft / _INDEX).write_text(json.dumps({"format": FORMAT, **about._asdict()}, indent=2) + "\n")
    return counts


def read_index(path: Path) -> Index:
    if not (path / _INDEX).is_file():
        raise FileNotFoundError(f"{path} is not a folder that `gnnopt partition` wrote: it has no {_INDEX}")
    try:
        stored = json.loads((path / _INDEX).read_bytes())
        if (version := stored["format"]) <= FORMAT:
            return Index(*(stored[name] for name in Index._fields))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path / _INDEX} is damaged: {error!r}") from error
    raise ValueError(f"{path} was written in format {version}; upgrade gnnopt to load it")


def read_part(path: Path, about: Index, rank: int) -> tuple[cutting.Cut, dict[str, Tensor], dict[str, Tensor]]:
    file = path / f"part-{rank}.npz"
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as stored:
            is_ours = stored["mark"].tolist() == [about.mark, rank]
            cut = cutting.Cut(*(stored[name] for name in cutting.Cut._fields))
            by_node, by_edge = (
                {name: torch.from_numpy(stored[f"{unit}_{i}"]) for i, name in enumerate(names)}
                for unit, names in (("node", about.node_features), ("edge", about.edge_features))
            )
    except (zipfile.BadZipFile, KeyError, EOFError, ValueError) as error:
        raise ValueError(f"{file} is damaged: {error}") from error
    if not is_ours:
        raise ValueError(f"{file} belongs to another partition than {_INDEX} describes, or to another rank")
    return cut, by_node, by_edge
