"""NumPy's arrays and archives, and SciPy's sparse matrices."""

import re
import zipfile
import zlib
from tokenize import TokenError
from typing import Any

import numpy as np

from gnnopt.io.edges import Edges, of_matrix
from gnnopt.io.options import TABLES, Options, Unsettled
from gnnopt.memory import check_size

KEYS = ("src", "dst", "num_nodes")
_CURE = "Save src, dst and num_nodes as arrays with numpy.savez, or a SciPy matrix with scipy.sparse.save_npz"


def read_numpy(file: Any, options: Options) -> Edges:
    try:
        file.seek(0)
        if file.peek(6).startswith(b"\x93NUMPY"):
            return _of_array(np.load(file.name, mmap_mode="r"), options)
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _of_archive(archive, options)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"this is not a readable NumPy file: {error}") from error
    except ValueError as error:
        if re.search("allow_pickle|Python objects", str(error)):
            raise ValueError(f"it holds pickled objects, which could run code when loaded. {_CURE}") from error
        raise


def _of_archive(archive: Any, options: Options) -> Edges:
    names, is_sparse = sorted(archive), "format" in archive and "shape" in archive
    array = next((x for x in ("edge_index", "edges") if x in names), names[0] if len(names) == 1 else "")
    read = [x for x in archive.zip.infolist() if is_sparse or x.filename.removesuffix(".npy") in (*KEYS, array)]
    check_size(2 * sum(member.file_size for member in read), "unpacked, the graph")
    missing = [key for key in KEYS if key not in archive]
    if missing and "num_nodes_list" in archive and len(archive["num_nodes_list"]) > 1:
        raise ValueError("it holds several OGB graphs, which each count from 0. Load it with the ogb package")
    if array and "src" in missing:
        is_index = (ends := archive[array]).shape[:1] == (2,) and array == "edge_index"
        edges = _of_array(ends, options._replace(format="edge_index") if is_index else options)
        if "num_nodes" in missing:
            return edges
    options.refuse_columns("npz")
    if is_sparse:
        import scipy.sparse

        matrix = scipy.sparse.load_npz(archive.zip.filename)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        # Blocks are filled with zeros.
        src, dst = matrix.nonzero() if matrix.format == "bsr" else ((entries := matrix.tocoo()).row, entries.col)
        rows, columns = map(range, matrix.shape)
        return of_matrix(src, dst, rows, columns, "a SciPy sparse matrix", options.bipartite)
    if missing and not (array and "src" in missing):
        raise ValueError(f"no array named {' or '.join(missing)}; it holds {names}. {_CURE}")
    if (count := archive["num_nodes"]).size != 1:
        raise ValueError(f"num_nodes must be one number, not an array of shape {count.shape}")
    src, dst = (edges.ids[edges.src], edges.ids[edges.dst]) if missing else (archive["src"], archive["dst"])
    return Edges(src, dst, range(count.item()), "a NumPy archive")


def _of_array(array: Any, options: Options) -> Edges:
    if array.ndim != 2 or array.dtype.kind not in "biufU":
        raise ValueError(f"an array of {array.dtype} with shape {array.shape} is no graph. Save a 2 by E edge_index")
    check_size(5 * array.nbytes, "the graph")
    (rows, width), format, ends = array.shape, options.format, options.columns
    if format not in (*TABLES, "matrix", "edge_index") and not ends:
        is_matrix = rows == width > 2 and (rows > 4 or np.isin(array, (0, 1)).all())
        if not is_matrix and (rows == 2) == (width == 2):
            choices = ("columns", (0, 1), "or the like, for an edge in each row"), ("format", "matrix", "for a matrix")
            raise Unsettled(f"a NumPy array of {rows} x {width} is neither 2 by E nor E by 2 alone", *choices)
        format = "matrix" if is_matrix else "edge_index" if rows == 2 else None
    if format == "matrix":
        src, dst = np.nonzero(np.isfinite(array) & (array != 0))
        return of_matrix(src, dst, range(rows), range(width), "a NumPy adjacency matrix", options.bipartite)
    table = array.T if format == "edge_index" else array
    if not all(isinstance(x, int) and x < table.shape[1] for x in ends or (0, 1)):
        raise ValueError(f"the array has {table.shape[1]} columns, which are counted from 0 and have no names")
    pairs = table[:, list(ends or (0, 1))].ravel()
    if pairs.dtype.kind == "f" and not ((pairs == pairs.round()) & (abs(pairs) < 2.0**63)).all():
        raise ValueError("the array holds fractions, not ids. Name the file of edges, not of features")
    ids, nodes = np.unique(pairs if pairs.dtype.kind in "uU" else pairs.astype(np.int64), return_inverse=True)
    how = f"a NumPy array with an edge in each {'column' if format == 'edge_index' else 'row'}"
    ids = ids.astype(object) if ids.dtype.kind == "U" else ids
    return Edges(nodes[0::2], nodes[1::2], ids, how, are_ends_apart=False)
