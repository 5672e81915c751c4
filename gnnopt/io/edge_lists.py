"""Text with a row for each edge, and what its comments, its Type column and its first line declare."""

import contextlib
import functools
import io
import itertools
import re
from typing import Any

import numpy as np

from gnnopt.io import columns
from gnnopt.io.blocks import UNDIRECTED, TableReader
from gnnopt.io.edges import Edges
from gnnopt.io.layout import Layout, Sample
from gnnopt.io.options import Options, Unsettled
from gnnopt.io.text import SPACES, Row, Splitter, Text

_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", SPACES: "spaces", "|": "bars", "::": "double colons"}
KONECT = re.compile(r"\s*%\s*(sym|asym|bip)\b")
_SNAP = re.compile(r"#\s*Undirected graph\b")
_GLUED = re.compile(r"[#%]\w")


def read_edge_list(text: Text, sample: Sample, layout: Layout, options: Options) -> Edges:
    header, first = layout.header and layout.header.fields, layout.rows[0]
    where = f"line {(layout.header or first).line}: "
    ends, are_certain = columns.choose(header, layout.width, options, where)
    above = [line for number, line in sample.comments.items() if number < first.line]
    konect = next((found[1] for line in above[:1] if (found := KONECT.match(line))), None)
    if not are_certain and not konect:
        columns.check_guess(header, _first_columns(text, layout), where)
    kind = direction_column(header, [row.fields for row in layout.rows], ends)

    suspects: dict[bool, Row] = {}
    layout.splitter.on_comment = functools.partial(_note_suspect, suspects, layout)
    for number, line in sample.comments.items():
        _note_suspect(suspects, layout, number, line)
    src, dst, ids, both_ways = TableReader(layout, ends, kind, is_loose=bool(options.columns or konect)).read(text)
    _check_suspects(suspects, ids, ends)
    if layout.is_doubtful and not any((end[1:] == node).any() for end in (src, dst) for node in (src[0], dst[0])):
        shown, names = layout.splitter.delimiter.join(first.fields)[:60], tuple(first.fields[i] for i in ends)
        choices = ("columns", names, "for a heading"), ("format", "noheader", "for an edge")
        raise Unsettled(f"line {first.line}: {shown!r} could be a heading or an edge", *choices)

    how = f"an edge list with {_DELIMITERS[layout.splitter.delimiter]}, {described(header, ends)}"
    both_ways = konect == "sym" or both_ways
    edges = Edges(src, dst, ids, how, both_ways, any(map(_SNAP.match, above)), are_ends_apart=konect == "bip")
    if options.format == "counted":
        _check_counted(sample.rows[: sample.rows.index(first)], len(src))
    elif not header and not konect and options.format != "noheader" and not options.columns:
        _drop_counts(edges, first)
    columns.set_sides(edges, header, ends, options)
    return edges


def described(header: list[str] | None, ends: columns.Ends) -> str:
    if header and max(ends) < len(header):
        return f"from {header[ends[0]]!r} to {header[ends[1]]!r}"
    return f"from column {ends[0]} to column {ends[1]}"


def direction_column(header: list[str] | None, rows: list[Any], ends: columns.Ends) -> int | None:
    """Gephi's, which is named Type. A column of that name may also hold kinds of relation."""
    for i, name in enumerate(header or ()):
        if name.casefold() == "type" and i not in ends:
            kinds = {str(row[i] or "").strip().lower() for row in rows if i < len(row)}
            return i if kinds <= {"", "directed", *UNDIRECTED} or kinds & {"undirected"} else None
    return None


def _first_columns(text: Text, layout: Layout) -> list[list[str]]:
    """More rows than the sample has, from the first edge on, since ids must have had the chance to come again."""
    splitter, width, rows = Splitter(layout.splitter.delimiter), min(layout.width, columns.COMPARED_COLUMNS), []
    lines = itertools.islice(io.StringIO(text.head), layout.rows[0].line - 1, None)
    # The head may end inside a row. A real fault is met again, by the reader.
    with contextlib.suppress(ValueError):
        for row in itertools.islice(splitter.rows(lines), columns.COMPARED_ROWS):
            rows.append((row.fields + [""] * width)[:width])
    return [list(column) for column in zip(*rows, strict=True)]


def _note_suspect(suspects: dict[bool, Row], layout: Layout, number: int, line: str) -> None:
    """Keep the first comment such as `#tag,bob`, which could be an edge, above the edges (False) and among them."""
    is_among = number > (layout.header or layout.rows[0]).line
    is_new = is_among not in suspects and _GLUED.match(line) and (is_among or not layout.header)
    if is_new and len(fields := layout.splitter.split(line)) == layout.width:
        suspects[is_among] = Row(number, fields)


def _check_suspects(suspects: dict[bool, Row], ids: Any, ends: columns.Ends) -> None:
    for is_among, row in suspects.items():
        if isinstance(ids, np.ndarray):
            is_edge = is_among and all(row.fields[i].isdecimal() for i in ends)
        else:
            is_edge = is_among or any(name[0] in "#%" for name in ids.to_pylist())
        if is_edge:
            when = f"for an edge. For a comment, put a space after the {row.fields[0][0]}"
            raise Unsettled(f"line {row.line} could be a comment or an edge", ("format", "csv", when))


def _drop_counts(edges: Edges, first: Row) -> None:
    """A first line may give the numbers of nodes and edges, as `10 30` does, or `10 10 30` of a matrix."""
    ids, count = edges.ids, len(edges.src) - 1
    if not isinstance(ids, np.ndarray) or count < 2 or not all(x.isdecimal() for x in first.fields[: first.filled]):
        return
    numbers = [int(x[:19]) for x in first.fields[: first.filled]]
    is_used = np.zeros(len(ids), bool)
    is_used[edges.src[1:]] = is_used[edges.dst[1:]] = True
    least, greatest = ids[is_used][[0, -1]].tolist()
    is_matrix = len(numbers) == 3 and numbers[0] == numbers[1]
    nodes, listed = numbers[1:] if is_matrix else numbers[:2]
    if not is_matrix and nodes == count > greatest + 1:
        nodes, listed = listed, nodes
    if least < 0 or greatest + (least == 0) > nodes:
        return
    is_no_id = is_matrix or listed > nodes + 1
    if listed == count and is_no_id:
        numbering = np.cumsum(is_used, dtype=np.int32) - 1
        edges.src, edges.dst, edges.ids = numbering[edges.src[1:]], numbering[edges.dst[1:]], ids[is_used]
        edges.how += f", below the counts on line {first.line}"
    elif count in (listed, 2 * listed) or (is_no_id and listed > nodes > 4 and is_used.sum() == nodes):
        cause = f"line {first.line} could be an edge, or give {nodes:,} nodes and {listed:,} edges; {count:,} follow"
        raise Unsettled(cause, ("format", "counted", "for counts"), ("format", "noheader", "for an edge"))


def _check_counted(above: list[Row], count: int) -> None:
    numbers = [x for row in above for x in row.fields if x]
    if not numbers or not all(map(str.isdecimal, numbers)):
        raise ValueError("its first line does not hold counts")
    if len(numbers) > 1 and not {str(count), f"{count / 2:.1f}".removesuffix(".0")} & set(numbers):
        raise ValueError(f"line {above[0].line}: the counts are {' and '.join(numbers)}, but {count:,} edges follow")
