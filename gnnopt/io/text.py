"""Graphs that are stored as text: edge lists, Matrix Market and GraphML."""

import io
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx
import pandas as pd
import scipy.io
import scipy.sparse
from bs4 import UnicodeDammit

from gnnopt.graph.graph import Graph
from gnnopt.graph.structure import MAX_COUNT
from gnnopt.io.edge_lists import read_edges

Edges = tuple[Any, Any, int, pd.Index]
"""Sources, destinations, the number of nodes, and each node's id in the file."""

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_FORMATS = "an edge list, Matrix Market, .npz, GraphML or DGL file"


def read_text(content: bytes, name: str) -> Edges:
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
    return src, dst, len(ids), ids


def _read_matrix(content: bytes) -> Edges:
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
    return matrix.row, matrix.col, rows, pd.RangeIndex(1, rows + 1)


def _read_graphml(content: bytes) -> Edges:
    def node_id(attribute: str | None) -> str:
        if attribute is None:
            raise ValueError("a node has no id, or an edge has no source or target")
        return attribute

    try:
        graph = nx.read_graphml(io.BytesIO(content), node_type=node_id, force_multigraph=True)
    except (ParseError, nx.NetworkXError, LookupError, ValueError) as error:
        raise ValueError(f"this is not valid GraphML: {error}") from error
    numbered = Graph.from_networkx(graph)
    return numbered.src, numbered.dst, len(graph), pd.Index(list(graph.nodes), dtype=object)
