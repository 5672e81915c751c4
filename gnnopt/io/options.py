"""What a caller can settle about a file, and the error that asks for it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

TABLES = ("edgelist", "csv", "noheader", "counted")
"""The formats that have a row for each edge."""
_OTHER_TEXT = ("edge_index", "matrix", "adjlist", "sif", "dimacs", "metis", "pajek", "gml", "graphml", "gexf", "mtx")
BINARY = ("parquet", "excel", "npz", "dgl")
FORMATS = (*TABLES, *_OTHER_TEXT, *BINARY)
_ALIASES = {"tsv": "csv", "adjacency": "matrix", "chaco": "metis", "net": "pajek", "paj": "pajek", "npy": "npz"}
_ALIASES |= {"gr": "dimacs", "col": "dimacs", "clq": "dimacs", "matrixmarket": "mtx", "pq": "parquet"}
NAMES = {name: name for name in FORMATS} | _ALIASES | {"xlsx": "excel", "xlsm": "excel"}


class Options(NamedTuple):
    format: str | None = None
    columns: tuple[str | int, str | int] | None = None
    undirected: bool | None = None
    bipartite: bool | None = None

    def refuse_columns(self, format: str) -> None:
        if self.columns:
            raise ValueError(f"columns are for edge tables, and this is read as {format}")


def checked(format: Any, columns: Any, undirected: Any, bipartite: Any) -> Options:
    if format is not None and (name := str(format).lower().lstrip(".")) not in NAMES:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    if columns is not None:
        try:
            src, dst = (x if isinstance(x, str) else operator.index(x) for x in columns)
            is_valid = not isinstance(columns, str | set) and all(isinstance(x, str) or x >= 0 for x in (src, dst))
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid or src == dst:
            raise ValueError(f"columns must be two different names, or positions from 0, not {columns!r}")
        columns = src, dst
    for key, flag in {"undirected": undirected, "bipartite": bipartite}.items():
        if flag not in (None, True, False):
            raise ValueError(f"{key} must be True, False or None, not {flag!r}")
    flags = (None if flag is None else bool(flag) for flag in (undirected, bipartite))
    return Options(None if format is None else NAMES[name], columns, *flags)


Choice = tuple[str, Any, str]
"""An option, a value for it, and when to pass that."""

AS_LISTS: Choice = ("format", "adjlist", "if each row lists a node's neighbours")
AS_COUNTED: Choice = ("format", "counted", "if that is a count")
AS_SIDES: Choice = ("bipartite", True, "if rows and columns are different things")
AS_EDGES: Choice = ("format", "edgelist", "if each row is one edge")


class Unsettled(ValueError):
    """The file has several readings. Takes the cause and each `Choice`, which the command words as flags."""

    def worded(self, spell: Callable[[str, Any], str]) -> str:
        cause, *choices = self.args
        return f"{cause}. Pass " + ", or ".join(f"{spell(key, value)} {when}" for key, value, when in choices)

    def __str__(self) -> str:
        return self.worded(lambda key, value: f"{key}={value!r}")
