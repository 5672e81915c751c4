"""`gnnopt.load_graph`: a graph from an edge list, Matrix Market, NumPy, GraphML or DGL file."""

import gzip
import io
import os
import zlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gnnopt.graph.dgl_graphs import import_dgl
from gnnopt.graph.graph import Graph
from gnnopt.io import npz

if TYPE_CHECKING:
    import pandas as pd

_GZIP, _ZIP = b"\x1f\x8b", b"PK\x03\x04"
_DGL = (0xDD2E4FF046B4A13F).to_bytes(8, "little")


class LoadedGraph(Graph):
    """A graph whose node `i` was called `node_ids[i]` in its file."""

    def __init__(self, src: Any, dst: Any, num_nodes: int, node_ids: "pd.Index | None" = None) -> None:
        super().__init__(src, dst, num_nodes)
        if node_ids is not None:
            self.node_ids = node_ids

    @cached_property
    def node_ids(self) -> "pd.Index":
        import pandas as pd

        return pd.RangeIndex(int(self.num_nodes))


def load_graph(path: str | os.PathLike[str]) -> LoadedGraph:
    """The graph in a file. `node_ids`, a pandas index, maps its nodes to the file's ids and back.

    Raises `ValueError`, with the cause and the line, for a file that is broken, ambiguous or over 2 GiB.
    """
    path = Path(path)
    with path.open("rb") as file:
        npz.check_size(os.fstat(file.fileno()).st_size, str(path))
        start = file.peek(len(_DGL))
        if start.startswith(_ZIP) or path.suffix.lower() == ".npz":
            if path.suffix.lower() in (".xlsx", ".ods"):
                raise ValueError(f"{path} is a workbook; save the sheet as CSV")
            return _loaded(npz.read_npz(path))
        try:
            if start.startswith(_DGL):
                return _read_dgl(path)
            # An archive needs none of the libraries that text does.
            from gnnopt.io.text import read_text

            return LoadedGraph(*read_text(_content(file), path.name.lower()))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error


def _loaded(graph: Graph) -> LoadedGraph:
    return LoadedGraph(graph.src, graph.dst, int(graph.num_nodes))


def _content(file: io.BufferedReader) -> bytes:
    stream: Any = file
    if file.peek(len(_GZIP)).startswith(_GZIP):
        stream = gzip.GzipFile(fileobj=file)
        if file.seekable() and (size := os.fstat(file.fileno()).st_size) > 4:
            # The last four bytes give the unpacked size, unless the file is cut short. Deflate gains at most 1032x.
            file.seek(-4, os.SEEK_END)
            if (claimed := int.from_bytes(file.read(), "little")) <= 1032 * size:
                npz.check_size(claimed, "by its gzip trailer, unless that is damaged, the content")
            file.seek(0)
    content = io.BytesIO()
    try:
        while block := stream.read(2**24):
            content.write(block)
            npz.check_size(content.tell(), "the content")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"the gzip data is damaged: {error}") from error
    return content.getvalue()


def _read_dgl(path: Path) -> LoadedGraph:
    dgl = import_dgl()
    try:
        graphs, _ = dgl.load_graphs(str(path))
    except dgl.DGLError as error:
        raise ValueError(f"DGL cannot read it: {str(error).splitlines()[0]}") from error
    if len(graphs) != 1:
        raise ValueError(f"it holds {len(graphs)} graphs; save one, or join them with dgl.batch")
    if not graphs[0].is_homogeneous:
        raise ValueError("the graph has several node or edge types; convert it with dgl.to_homogeneous")
    return _loaded(Graph.from_dgl(graphs[0]))
