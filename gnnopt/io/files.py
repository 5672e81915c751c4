"""`gnnopt.load_graph`: opens a file, unpacks it, and tells binary formats from text."""

import bz2
import contextlib
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gnnopt.graph.dgl_graphs import import_dgl
from gnnopt.graph.graph import Graph
from gnnopt.io import npz
from gnnopt.io.edges import Edges, with_directions, with_sides
from gnnopt.io.options import Options, Unsettled, checked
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
_BINARY = {b"PK\x03\x04": "zip", rb"PAR1[^ -~]": "parquet", re.escape(DGL_MARK): "dgl"}
_UNREAD = {
    rb"\x80[\x02-\x05]": "a pickle, which could run code when loaded. Save the graph as CSV or .npz",
    rb"\x93NUMPY": "one NumPy array. Save src, dst and num_nodes with numpy.savez",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted workbook. Save it as .xlsx or CSV",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive. Unpack it, and name the graph's own file",
}


class LoadedGraph(Graph):
    """A graph whose node `i` was called `node_ids[i]` in its file."""

    read_as = ""
    """How the file was read, in words."""
    num_sources: int | None = None
    """In a bipartite graph, how many nodes are sources. They come first."""

    def __init__(self, src: Any, dst: Any, num_nodes: int, node_ids: "pd.Index | None" = None) -> None:
        super().__init__(src, dst, num_nodes)
        if node_ids is not None:
            self.node_ids = node_ids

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
            edges, direction = with_directions(
                with_sides(_read(file, path, options), options.bipartite), options.undirected
            )
            graph = LoadedGraph(edges.src, edges.dst, len(edges.ids))
        except Unsettled as error:
            raise Unsettled(f"{path}: {error.args[0]}", *error.args[1:]) from None
        except ValueError as error:
            raise ValueError(f"{path}: {str(error).removeprefix(f'{path}').lstrip(': ')}") from error
        except MemoryError as error:
            raise ValueError(f"{path}: memory ran out while it was read") from error
    ids, sides = edges.ids, ""
    if (count := edges.num_sources) is not None:
        graph.num_sources, sides = (
            count,
            f", {counted(count, 'source')} apart from {counted(len(ids) - count, 'destination')}",
        )
    graph.read_as = f"{edges.how}, {direction}{sides}"
    # Text ids take as much memory as the edges, so the reader's copy of those goes first.
    del edges
    if not isinstance(ids, range) or ids.start:
        graph.node_ids = _index(ids)
    return graph


def _index(ids: Any) -> "pd.Index":
    import numpy as np
    import pandas as pd

    if isinstance(ids, range):
        return pd.RangeIndex(ids.start, ids.stop)
    ids = np.asarray(ids)
    return pd.Index(ids, dtype=ids.dtype, copy=False)


def _matching(table: dict[bytes, Any], stream: Any) -> Any:
    start = stream.peek(512)
    return next((found for pattern, found in table.items() if re.match(pattern, start)), None)


def _read(file: Any, path: Path, options: Options) -> Edges:
    suffixes = [x for x in path.name.lower().split(".")[1:] if x not in ("gz", "bz2", "xz", "zip")]
    suffix, kind = "".join(suffixes[-1:]), _matching(_BINARY, file)
    member = None
    if kind == "zip":
        kind, member = _inside_zip(file, suffix)
    named = options.format or {"npz": "npz", "parquet": "parquet", "xlsx": "excel"}.get(suffix)
    if named in ("npz", "dgl", "parquet", "excel") and (options.format or not kind):
        kind = named
    if kind in ("npz", "dgl"):
        if options.columns:
            raise ValueError(f"columns are for edge tables, and this is read as {kind}")
        graph = npz.read_npz(path) if kind == "npz" else _read_dgl(path)
        src, dst = graph._structure.ends.values()
        return Edges(src, dst, range(graph.num_nodes), "a NumPy archive" if kind == "npz" else "a DGL file")
    # Those two need none of the libraries that the rest do.
    from gnnopt.io import detect, tables, text

    if kind == "parquet":
        return tables.read_parquet(file, options)
    with text.long_fields(), contextlib.ExitStack() as stack:
        if kind == "excel":
            return detect.read_workbook(file, options)
        packing, unpack = (not member and _matching(_PACKINGS, file)) or ("zip", None)
        size = os.fstat(file.fileno()).st_size
        try:
            stream = stack.enter_context(unpack(file)) if unpack else file
            if member:
                stream = stack.enter_context(zipfile.ZipFile(file).open(member))
                suffix = member.lower().rpartition(".")[2]
            if unread := _matching(_UNREAD, stream):
                raise ValueError(f"this is {unread}")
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
    if any(name.endswith("data.pkl") for name in names):
        raise ValueError(
            "torch saved this as a pickle, which could run code when loaded. Save the graph as CSV or .npz"
        )
    if "content.xml" in names:
        raise ValueError("this is an OpenDocument file. Save it as .xlsx or CSV")
    names = [name for name in names if not re.search(r"(?i)(^|/)(readme|licen[cs]e|__MACOSX/|\.)", name)]
    if len(names) != 1 or any(x.flag_bits & 1 for x in members):
        raise ValueError(f"this archive holds {', '.join(names)[:200] or 'no graph'}. Unpack it, and name one file")
    return "zip", names[0]


def _read_dgl(path: Path) -> Graph:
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
    return Graph.from_dgl(graphs[0])
