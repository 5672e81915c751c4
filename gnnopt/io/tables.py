"""Parquet files and Excel workbooks."""

import contextlib
import io
import warnings
import zipfile
import zlib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gnnopt.io import columns
from gnnopt.io.blocks import ahead, undirected_rows
from gnnopt.io.edge_lists import described, direction_column
from gnnopt.io.edges import Edges
from gnnopt.io.ids import Numbering
from gnnopt.io.options import Options
from gnnopt.io.text import Text
from gnnopt.memory import check_size

_BATCH, _HEADER_ROWS = 2**15, 12


def read_parquet(file: Any, options: Options) -> Edges:
    import pyarrow.parquet

    try:
        return _read_parquet(pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20), options)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"Arrow cannot read it as Parquet: {error}") from error


def _read_parquet(file: Any, options: Options) -> Edges:
    header, count = [x for x in file.schema_arrow.names if not x.startswith("__index_level_")], file.metadata.num_rows
    if len(header) < 2 or not count:
        raise ValueError("there are no edges in it" if len(header) > 1 else "an edge needs two columns")
    check_size(16 * count, f"its {count:,} edges")
    ends, are_certain = columns.choose(header, len(header), options)
    compared = header[: columns.COMPARED_COLUMNS]
    names = list(dict.fromkeys([*compared, *(x for x in header if x.casefold() == "type")]))
    start = next(file.iter_batches(columns.COMPARED_ROWS, columns=names)).to_pydict()
    if not are_certain:
        columns.check_guess(header, [["" if x is None else str(x) for x in start[name]] for name in compared])
    kind = direction_column(header, [*zip(*(start.get(name, [""] * 200) for name in header), strict=False)], ends)
    wanted = [header[i] for i in (*ends, kind) if i is not None]
    numbering, both_ways, done = Numbering(), list[bytes](), 0

    def as_text(batch: Any) -> list[Any]:
        return [*(_as_ids(batch[x], x) for x in wanted[:2]), *(batch[x].cast(pa.string()) for x in wanted[2:])]

    with contextlib.closing(ahead(as_text, file.iter_batches(_BATCH, columns=wanted, use_threads=False))) as batches:
        for src, dst, *kinds in batches:
            for name, ids in zip(wanted, (src, dst), strict=False):
                if not pc.min(lengths := pc.binary_length(ids)).as_py():
                    raise ValueError(f"row {done + pc.index(lengths, 0).as_py() + 1}: the edge has no {name!r}")
            numbering.add(src, dst)
            both_ways += map(undirected_rows, kinds)
            done += len(src)
    mask: Any = np.frombuffer(b"".join(both_ways), np.bool_) if both_ways else False
    edges = Edges(*numbering.edges(), f"Parquet, {described(header, ends)}", mask, are_ends_apart=False)
    columns.set_sides(edges, header, ends, options)
    return edges


def _as_ids(column: Any, name: str) -> Any:
    if pa.types.is_nested(column.type):
        raise ValueError(f"the column {name!r} holds {column.type}, not ids")
    if pa.types.is_floating(column.type):
        # pandas makes floats of integers once one is missing.
        column = pc.if_else(pc.is_nan(column), None, column)
        try:
            column = column.cast(pa.int64())
        except pa.ArrowInvalid:
            raise ValueError(f"the column {name!r} holds fractions, not ids") from None
    return column.cast(pa.string()).fill_null("")


def sheet_of(file: Any, options: Options) -> tuple[str, Text]:
    """The name of the sheet that holds the edges, and its cells as text with tabs, a line for each row."""
    as_written = {"header": None, "dtype": object, "keep_default_na": False}
    try:
        with zipfile.ZipFile(file) as archive:
            check_size(4 * sum(member.file_size for member in archive.infolist()), "unpacked, the workbook")
        # The warnings are about styles and extensions, which hold no cells.
        with warnings.catch_warnings(action="ignore", category=UserWarning), pd.ExcelFile(file, "openpyxl") as book:
            title = _edge_sheet(pd.read_excel(book, None, nrows=_HEADER_ROWS, **as_written), options)
            cells = pd.read_excel(book, title, **as_written).map(_cell)
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"this is not a readable Excel workbook: {error}") from error
    content = cells.to_csv(sep="\t", header=False, index=False)
    return title, Text(io.BufferedReader(io.BytesIO(content.encode())))


def _cell(value: Any) -> str:
    if isinstance(value, int) and abs(value) >= 10**15:
        # Beyond 15 digits Excel has rounded it, and this spelling is refused as such.
        return f"{value:E}"
    return "" if pd.isna(value) else str(value).replace("\n", " ").replace("\r", " ")


def _edge_sheet(sheets: dict[str, Any], options: Options) -> str:
    """`sheets` has the first rows of each."""
    tops = {title: x.map(_cell).to_numpy().tolist() for title, x in sheets.items() if x.shape[1] > 1}
    with_header = [title for title, top in tops.items() if any(columns.names_both(row, options) for row in top)]
    named = [title for title in tops if title.strip().lower() in ("edges", "links", "edgelist", "edge list")]
    for found in (list(tops), with_header, named, list(sheets)):
        if len(found) == 1:
            return found[0]
    if not tops:
        raise ValueError("there are no edges in it")
    titles = ", ".join(map(repr, with_header or tops))
    raise ValueError(f"the sheets {titles} could each hold the edges. Name the right one Edges, or pass its columns")
