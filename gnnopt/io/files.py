"""`gnnopt.load_graph`: opens a file, unpacks it, and tells binary formats from text."""

import bz2
import contextlib
import csv
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gnnopt.graph.dgl_graphs import import_dgl
from gnnopt.graph.graph import Graph
from gnnopt.io import foreign, npz
from gnnopt.io.edges import Edges, with_directions, with_sides
from gnnopt.io.options import BINARY, Options, Unsettled, checked
from gnnopt.memory import check_size
from gnnopt.words import counted

if TYPE_CHECKING:
    import pandas as pd

_PACKINGS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    rb"BZh\d1AY&SY": ("bzip2", bz2.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
}
DGL_MARK = (0xDD2E4FF046B4A13F).to_bytes(8, "little")
_MARKS = {b"PK\x03\x04": "zip", rb"PAR1[^\s!-~]": "parquet", rb"\x93NUMPY": "npz", re.escape(DGL_MARK): "dgl"}


class LoadedGraph(Graph):
    """A graph whose node `i` was called `node_ids[i]` in its file."""

    read_as = ""
    """How the file was read, in words."""
    num_sources: int | None = None
    """In a bipartite graph, how many nodes are sources. They come first."""

    @cached_property
    def node_ids(self) -> "pd.Index":
        import pandas as pd

        return pd.RangeIndex(int(self.num_nodes))


def load_graph(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    columns: Sequence[str | int] | None = None,
    undirected: bool | None = None,
    bipartite: bool | None = None,
) -> LoadedGraph:
    """The graph in a file. `node_ids`, a pandas index, maps its nodes to the file's ids and back.

    Args:
        format: the kind of file, such as "edgelist", "matrix" or "adjlist". Default: told from its contents and name.
        columns: a table's source and destination columns, by name or by position from 0.
        undirected: True adds each reverse edge that is missing, and False none. Default: as the file declares.
        bipartite: whether sources and destinations are numbered separately. Default: as the file declares.

    Raises `ValueError` for a file that is broken, ambiguous or too large for memory, with the cause, the line and any
    option that settles it.
    """
    options, path = checked(format, columns, undirected, bipartite), Path(path)
    with path.open("rb") as file:
        try:
            is_ogb = path.name.startswith("edge.csv") and any(path.parent.glob("num-*-list.csv*"))
            edges = (_read_ogb if is_ogb and not format else _read)(file, path, options)
            edges, direction = with_directions(with_sides(edges, options.bipartite), options.undirected)
            graph = LoadedGraph(edges.src, edges.dst, len(edges.ids))
        except Unsettled as error:
            raise Unsettled(f"{path}: {error.args[0]}", *error.args[1:]) from None
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path}: {error}") from error
        except MemoryError as error:
            raise ValueError(f"{path}: memory ran out while it was read") from error
    ids, graph.num_sources, graph.read_as = edges.ids, edges.num_sources, f"{edges.how}, {direction}"
    if (count := edges.num_sources) is not None:
        graph.read_as += f", {counted(count, 'source')} apart from {counted(len(ids) - count, 'destination')}"
    # Text ids take as much memory as the edges, so the reader's copy of those goes first.
    del edges
    if not isinstance(ids, range) or ids.start:
        import pandas as pd

        ids = ids if isinstance(ids, range) else np.asarray(ids)
        graph.node_ids = pd.Index(ids, dtype=getattr(ids, "dtype", None), copy=False)
    return graph


def _matching(table: dict[bytes, Any], stream: Any) -> Any:
    return next((found for pattern, found in table.items() if re.match(pattern, stream.peek(512))), None)


def _read_ogb(file: Any, path: Path, options: Options) -> Edges:
    """OGB's graphs each count their nodes from 0. Files beside the edges give their sizes."""
    edges, types = _read(file, path, options._replace(format="noheader")), path.absolute().parent.name.split("___")
    lists = [next(path.parent.glob(f"num-{unit}-list.csv*"), None) for unit in ("edge", "node")]
    counts, *sizes = (np.loadtxt(x, np.int64, ndmin=1) for x in lists if x)
    if len(types) == 3 and len(counts) == 1:
        # The folder names a relation, as in author___writes___paper.
        return replace(edges, are_ends_apart=types[0] != types[2])
    ids, alone = np.asarray(edges.ids), ("format", "noheader", "to take the ids as they stand")
    misfit = Unsettled("OGB's num-edge-list and num-node-list beside it do not both fit it", alone)
    if not sizes or len(sizes[0]) != len(counts) or counts.sum() != len(edges.src) or ids.dtype != np.int64:
        raise misfit
    ends, starts = ids[np.stack([edges.src, edges.dst])], sizes[0].cumsum() - sizes[0]
    if ids[0] < 0 or (ends >= sizes[0].repeat(counts)).any():
        raise misfit
    src, dst = ends + starts.repeat(counts)
    return Edges(src, dst, range(sizes[0].sum()), f"{counted(len(counts), 'OGB graph')}, numbered in turn")


def _read(file: Any, path: Path, options: Options) -> Edges:
    suffixes = [x for x in path.name.lower().split(".")[1:] if x not in ("gz", "bz2", "xz", "zip")]
    suffix, kind, member = "".join(suffixes[-1:]), _matching(_MARKS, file), None
    foreign.refuse(foreign.STARTS, file.peek(512))
    if kind == "zip":
        kind, member = _inside_zip(file, suffix)
    named = options.format or {"npz": "npz", "parquet": "parquet", "xlsx": "excel"}.get(suffix)
    if named in BINARY and (options.format or not (kind or _matching(_PACKINGS, file))):
        kind = named
    if kind == "npz":
        return npz.read_numpy(file, options)
    if kind == "dgl":
        return _read_dgl(path, options)
    # Those two need none of the libraries that the rest do.
    from gnnopt.io import detect, tables, text

    if kind == "parquet":
        return tables.read_parquet(file, options)
    with contextlib.ExitStack() as stack:
        stack.callback(csv.field_size_limit, csv.field_size_limit(2**26))
        if kind == "excel":
            return detect.read_workbook(file, options)
        packing, unpack = (not member and _matching(_PACKINGS, file)) or ("zip", None)
        size = os.fstat(file.fileno()).st_size
        try:
            stream = stack.enter_context(unpack(file)) if unpack else file
            if member:
                stream = stack.enter_context(zipfile.ZipFile(file).open(member))
                suffix = member.lower().rpartition(".")[2]
            foreign.refuse(foreign.PACKED, stream.peek(512))
            content = text.Text(stream, lambda: file.tell() / size if size and file.seekable() else 1.0)
            return detect.read_text(content, suffix, options)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            if not unpack and not member:
                raise
            raise ValueError(f"the {packing} data is damaged: {error}") from error


def _inside_zip(file: Any, suffix: str) -> tuple[str, str | None]:
    """The kind of archive, and its one file if it is only packing."""
    try:
        members = [x for x in zipfile.ZipFile(file).infolist() if not x.is_dir()]
    except zipfile.BadZipFile as error:
        raise ValueError(f"this is not a readable {'.npz' if suffix == 'npz' else 'zip'} archive: {error}") from error
    names = [x.filename for x in members]
    if "xl/workbook.xml" in names:
        return "excel", None
    if suffix == "npz" or all(name.endswith(".npy") for name in names):
        return "npz", None
    foreign.refuse(foreign.MEMBERS, "\n".join(names))
    names = [name for name in names if not re.search(r"(?i)(^|/)(readme|licen[cs]e|__MACOSX/|\.)", name)]
    if len(names) != 1 or any(x.flag_bits & 1 for x in members):
        raise ValueError(f"this archive holds {', '.join(names)[:200] or 'no graph'}. Unpack it, and name one file")
    return "zip", names[0]


def _read_dgl(path: Path, options: Options) -> Edges:
    options.refuse_columns("dgl")
    check_size(2 * path.stat().st_size, "the graph")
    dgl = import_dgl()
    try:
        graphs, _ = dgl.load_graphs(str(path))
    except dgl.DGLError as error:
        raise ValueError(f"DGL cannot read it: {str(error).splitlines()[0]}") from error
    if len(graphs) != 1:
        raise ValueError(f"it holds {len(graphs)} graphs; save one, or join them with dgl.batch")
    if not graphs[0].is_homogeneous:
        raise ValueError("the graph has several node or edge types; convert it with dgl.to_homogeneous")
    src, dst = graphs[0].edges()
    return Edges(src.numpy(), dst.numpy(), range(graphs[0].num_nodes()), "a DGL file")
