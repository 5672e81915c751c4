"""`gnnopt.load_graph`: a graph from an edge list, Matrix Market, NumPy, GraphML or DGL file."""

import gzip
import io
import os
import re
import zlib
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx
import pandas as pd
import scipy.io
import scipy.sparse
from bs4 import UnicodeDammit

from gnnopt.graph.dgl_graphs import import_dgl
from gnnopt.graph.graph import Graph
from gnnopt.graph.structure import MAX_COUNT
from gnnopt.io import npz
from gnnopt.io.edge_lists import read_edges

_GZIP, _ZIP = b"\x1f\x8b", b"PK\x03\x04"
_DGL = (0xDD2E4FF046B4A13F).to_bytes(8, "little")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_FORMATS = "an edge list, Matrix Market, .npz, GraphML or DGL file"


class LoadedGraph(Graph):
    """A graph whose node `i` was called `node_ids[i]` in its file."""

    def __init__(self, src: Any, dst: Any, num_nodes: int, node_ids: pd.Index | None = None) -> None:
        super().__init__(src, dst, num_nodes)
        self.node_ids = pd.RangeIndex(num_nodes) if node_ids is None else node_ids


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
            return _named(npz.read_npz(path))
        try:
            return _read_dgl(path) if start.startswith(_DGL) else _read_text(_content(file), path.name.lower())
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error


def _named(graph: Graph, node_ids: pd.Index | None = None) -> LoadedGraph:
    return LoadedGraph(graph.src, graph.dst, int(graph.num_nodes), node_ids)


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


def _read_text(content: bytes, name: str) -> LoadedGraph:
    if _PICKLE.match(content):
        raise ValueError(f"this is a pickle, which could run code when loaded. Save the graph as {_FORMATS}")
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix == ".graphml" or re.search(rb"<graphml[\s>]", content[:4096]):
        return _read_graphml(content)
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError(f"this is not text, nor {_FORMATS}")
    lines = text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n") + b"\n"
    if suffix == ".mtx" or lines[:14].lower() == b"%%matrixmarket":
        return _read_matrix(lines)
    if suffix in (".json", ".gml", ".gexf", ".xml", ".html", ".dot", ".net"):
        raise ValueError(f"{suffix} files cannot be read. Save the graph as {_FORMATS}")
    src, dst, ids = read_edges(lines)
    return LoadedGraph(src, dst, len(ids), ids)


def _read_matrix(content: bytes) -> LoadedGraph:
    try:
        rows, columns, entries, *_ = scipy.io.mminfo(io.BytesIO(content))
        if rows != columns:
            raise ValueError(f"the matrix is not square ({rows} x {columns}), so it is not a graph's adjacency")
        if rows > MAX_COUNT:
            raise ValueError(f"the matrix has {rows:,} rows, and the limit is {MAX_COUNT:,} nodes")
        # The reader allocates what the header promises.
        if entries > 2 * len(content):
            raise ValueError(f"the header promises {entries:,} entries, but the file is too short to hold them")
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content)))
    except OverflowError as error:
        raise ValueError(str(error)) from error
    return LoadedGraph(matrix.row, matrix.col, rows, pd.RangeIndex(1, rows + 1))


def _read_graphml(content: bytes) -> LoadedGraph:
    def node_id(attribute: str | None) -> str:
        if attribute is None:
            raise ValueError("a node has no id, or an edge has no source or target")
        return attribute

    try:
        graph = nx.read_graphml(io.BytesIO(content), node_type=node_id, force_multigraph=True)
    except (ParseError, nx.NetworkXError, LookupError, ValueError) as error:
        raise ValueError(f"this is not valid GraphML: {error}") from error
    return _named(Graph.from_networkx(graph), pd.Index(list(graph.nodes), dtype=object))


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
    return _named(Graph.from_dgl(graphs[0]))
