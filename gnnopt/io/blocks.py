"""Reads a text table's endpoints, a block at a time.

Python's `csv` gives a row its meaning, and a fault its line. Arrow is far faster, and takes each block in
which it must find the same: one with no comment, no row of several lines, and nothing missing.
"""

import array
import collections
import contextlib
import io
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gnnopt.graph.formats import Integers
from gnnopt.io.ids import Numbering
from gnnopt.io.layout import NUMBER, Layout
from gnnopt.io.options import AS_COUNTED, AS_LISTS, Unsettled
from gnnopt.io.text import SPACES, Row, Text, decoded, encoded

UNDIRECTED = ("undirected", "mutual")
"""What Gephi's Type column calls an edge that runs both ways."""

_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")
_WITH_OTHER_ROWS = (["_start"], ["Vertex 1"])
"""The sources' columns of APOC and NodeXL, whose tables also have rows that are no edges."""
_BYTES_PER_EDGE, _AHEAD = 16, 4
T = TypeVar("T")


class _Block(NamedTuple):
    content: bytes
    lines: int
    ends: list[Any] | None
    """None if it is left to `csv`."""
    both_ways: bytes = b""


def undirected_rows(kinds: Any) -> bytes:
    return pc.is_in(pc.ascii_lower(pc.ascii_trim_whitespace(kinds)), pa.array(UNDIRECTED)).to_numpy(False).tobytes()


class TableReader:
    def __init__(
        self, layout: Layout, ends: Sequence[int], kind: int | None = None, marks: str = "#%", is_loose: bool = False
    ) -> None:
        """`kind` is the column that gives an edge's direction, and `marks` begin comments.

        With `is_loose`, a row may have further numbers.
        """
        self._layout, self._ends, self._kind, self._marks, self._is_loose = layout, ends, kind, marks, is_loose
        self._splitter, self._numbering = layout.splitter, Numbering()
        self._header = layout.header.fields if layout.header else None
        self._both_ways = array.array("B")

    def read(self, text: Text) -> tuple[Integers, Integers, Any, Any]:
        """Sources, destinations, each node's id, and which edges are undirected."""
        rows, line = self._layout.rows, self._layout.rows[0].line
        text.expect(_BYTES_PER_EDGE * text.head.count("\n") / len(text.head) * len(rows) / (rows[-1].line - line + 1))
        start = next(rest := text.blocks()).split(b"\n", line - 1)[-1]
        with contextlib.closing(ahead(self._parse, itertools.chain([start], rest))) as blocks:

            def lines(block: _Block | None) -> Iterator[str]:
                nonlocal line
                while block:
                    yield from io.StringIO(decoded(block.content))
                    line += block.lines
                    block = next(blocks, None) if self._splitter.open_row else None

            for block in blocks:
                if block.ends is None:
                    self._add_rows(self._splitter.rows(lines(block), line))
                else:
                    self._numbering.add(*block.ends)
                    self._both_ways.frombytes(block.both_ways)
                    line += block.lines
        both_ways = False if self._kind is None else np.frombuffer(self._both_ways, bool)
        return *self._numbering.edges(), both_ways

    def _add_rows(self, rows: Iterable[Row]) -> None:
        (a, b), width, kind = self._ends, self._layout.width, self._kind
        src, dst = [], []
        for row in rows:
            fields = row.fields
            if fields == self._header:
                continue
            if len(fields) != width:
                fields = self._fitted(row)
            both = fields[a] + fields[b]
            if not both and self._header and self._header[a : a + 1] in _WITH_OTHER_ROWS:
                continue
            if not fields[a] or not fields[b] or "\n" in both or "E+" in both:
                self._check(row.line, fields[a], fields[b])
            src.append(fields[a])
            dst.append(fields[b])
            if kind is not None:
                self._both_ways.append(fields[kind].lower() in UNDIRECTED)
        self._numbering.add(src, dst)

    def _fitted(self, row: Row) -> list[str]:
        width = self._layout.width
        if row.filled > width:
            cause = f"line {row.line}: {row.filled} fields, where other rows have {width}"
            if not all(map(NUMBER.fullmatch, row.fields[width : row.filled])) or self._header:
                raise ValueError(f"{cause}. Quote any id that holds the delimiter")
            if not self._is_loose:
                raise Unsettled(cause, AS_LISTS, ("columns", tuple(self._ends), "to leave the others out"))
        return row.fields + [""] * (width - len(row.fields))

    def _check(self, line: int, *ids: str) -> None:
        if not all(ids):
            cause = f"line {line}: the edge has no {'target' if ids[0] else 'source'}"
            if self._header or not ids[0] or self._layout.width > 2:
                raise ValueError(cause)
            raise Unsettled(cause, *[AS_COUNTED] * (line == self._layout.rows[0].line), AS_LISTS)
        if any("\n" in x for x in ids):
            raise ValueError(f"line {line}: a quote is not closed, or an id has a line break")
        if rounded := next(filter(_ROUNDED.fullmatch, ids), None):
            cure = "Format the column as text and save it again"
            raise ValueError(f"line {line}: the id {rounded} was rounded by a spreadsheet. {cure}")

    def _parse(self, content: bytes) -> _Block:
        lines = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
        wanted = [x for x in (*self._ends, self._kind) if x is not None]
        columns = _regular_columns(content, lines, self._layout, wanted, self._marks)
        if columns is None or not all(map(self._is_plain, columns[:2], self._ends, [content] * 2)):
            return _Block(content, lines, None)
        return _Block(content, lines, columns[:2], b"".join(map(undirected_rows, columns[2:])))

    def _is_plain(self, ids: Any, column: int, content: bytes) -> bool:
        if not len(ids) or not pc.min(pc.binary_length(ids)).as_py():
            return False
        if b"+" in content and pc.any(pc.match_substring(ids, "E+")).as_py():
            return False
        # Where files were joined, the header comes again.
        name = self._header[column] if self._header and column == self._ends[0] < len(self._header) else None
        return not name or not pc.any(pc.equal(ids.view(pa.binary()), encoded(name))).as_py()


def _regular_columns(content: bytes, lines: int, layout: Layout, wanted: list[int], marks: str) -> list[Any] | None:
    """Those columns as Arrow strings, or None if `csv` might read the lines otherwise."""
    delimiter, has_quotes = layout.splitter.delimiter.encode(), b'"' in content
    for mark in (x.encode() for x in marks if x.encode() in content):
        if content.startswith(mark) or any(x + mark in content for x in (b"\n", b" ", b"\t", b'"')):
            return None
    if delimiter == SPACES.encode() and not has_quotes:
        return _spaced_columns(content, layout.width, wanted)
    if b"}" in content and b"}\n" in content and b" {" in content:
        return None
    if len(delimiter) > 1:
        content, delimiter = content.replace(delimiter, b"\t"), b"\t"
    if has_quotes:
        if (b"\t" if delimiter == b" " else b' "') in content or (delimiter == b" " and b"  " in content):
            return None
        # A quote that is left open takes in this further row, and the count of rows shows it.
        content += delimiter * (layout.width - 1) + b"\n"
    # Arrow takes long fields twice as fast from its second chunk on, but a chunk must not end within quotes.
    names, chunk = list(map(str, range(layout.width))), len(content) + 1 if has_quotes else 2**16
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=chunk, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter.decode(), quote_char=has_quotes and '"'),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types={str(i): pa.string() for i in wanted},
                include_columns=list(map(str, wanted)),
            ),
        )
    except pa.ArrowInvalid:
        return None
    if has_quotes and len(table) != lines + 1:
        return None
    columns = [x.combine_chunks()[: len(x) - has_quotes] for x in table.columns]
    has_padding = any(x in content for x in (b" ", b"\t") if x != delimiter)
    return [pc.ascii_trim_whitespace(x) for x in columns] if has_padding else columns


def _spaced_columns(content: bytes, width: int, wanted: list[int]) -> list[Any] | None:
    """Arrow's CSV reader takes no runs of spaces."""
    lines = pc.split_pattern(pa.array([content]), b"\n").flatten().view(pa.string())
    lines = pc.ascii_trim_whitespace(lines)
    rows = pc.ascii_split_whitespace(lines.filter(pc.greater(pc.binary_length(lines), 0)), max_splits=width)
    counts = pc.min_max(pc.list_value_length(rows)).as_py()
    if not len(rows) or not width <= counts["min"] == counts["max"]:
        return None
    if counts["max"] > width:
        data = pc.list_element(rows, width)
        is_data = pc.or_(pc.equal(data, "{}"), pc.and_(pc.starts_with(data, "{'"), pc.ends_with(data, "}")))
        if not pc.all(is_data).as_py():
            return None
    elif b" {" in content:
        return None
    return [pc.list_element(rows, i) for i in wanted]


def ahead(work: Callable[[Any], T], items: Iterator[Any]) -> Generator[T, None, None]:
    """`map`, with the items fetched by one thread and worked on by others, a few ahead of the caller."""
    with ThreadPoolExecutor(1) as fetcher, ThreadPoolExecutor(min(pa.cpu_count(), _AHEAD)) as workers:

        def fetch() -> Future[T] | None:
            return None if (item := next(items, None)) is None else workers.submit(work, item)

        waiting = collections.deque(fetcher.submit(fetch) for _ in range(_AHEAD))
        while result := waiting.popleft().result():
            waiting.append(fetcher.submit(fetch))
            yield result.result()
