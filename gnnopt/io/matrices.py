"""Matrix Market, adjacency matrices written out in full, and an `edge_index` in two rows."""

import io
import itertools
import re
from typing import Any

import numpy as np

from gnnopt.io.columns import counts_up
from gnnopt.io.edges import Edges, checked_count, of_matrix
from gnnopt.io.ids import Numbering, as_ids
from gnnopt.io.layout import NUMBER, WHOLE, Sample
from gnnopt.io.options import AS_EDGES, AS_SIDES, Options, Unsettled
from gnnopt.io.text import Row, Text
from gnnopt.memory import check_size

MATRIX_MARKET = re.compile(rb"(?im)^[ \t]*%++[ \t]*MatrixMarket")
_WORDS = {"": "0", "-": "0", "false": "0", "true": "1", "na": "0", "nan": "0", "inf": "0"}


def read_matrix_market(text: Text, bipartite: bool | None) -> Edges:
    import scipy.io
    import scipy.sparse

    # SciPy refuses lines above the banner, and Network Repository's banners, which have one percent sign.
    content = b"%%MatrixMarket".join([b"", *MATRIX_MARKET.split(text.whole(cost=3), 1)[1:]])
    if not content:
        raise Unsettled("there is no line that begins %%MatrixMarket", AS_EDGES)
    rows, columns, entries, _, _, symmetry = scipy.io.mminfo(io.BytesIO(content))
    checked_count(max(rows, columns))
    # The reader allocates what the header promises.
    if entries > 2 * len(content):
        raise ValueError(f"the header promises {entries:,} entries, but the file is too short to hold them")
    check_size(24 * entries * (1 + (symmetry != "general")), f"its {entries:,} entries")
    found = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content)))
    edges = of_matrix(found.row, found.col, range(1, rows + 1), range(1, columns + 1), "Matrix Market", bipartite)
    edges.has_reverses = symmetry != "general" and not bipartite
    return edges


def _is_cell(field: str) -> bool:
    return bool(NUMBER.fullmatch(field)) or field.lower() in _WORDS


def _numbers(cells: list[str]) -> np.ndarray:
    if all(len(x) == 1 for x in cells) and (digits := "".join(cells)).isascii() and digits.isdigit():
        return np.frombuffer(digits.encode(), np.uint8) - ord("0")
    try:
        return np.nan_to_num(np.array(cells, float), posinf=0)
    except ValueError:
        return np.array([_WORDS.get(x.lower()) or x.replace(",", ".") for x in cells], float)


def _frame(sample: Sample) -> tuple[list[str] | None, bool, list[Row]]:
    """The names above a matrix's numbers, whether its rows begin with labels, and those rows."""
    rows, width = sample.rows, len(sample.rows[-1].fields)

    def is_title(row: Row) -> bool:
        if _is_cell(row.fields[0]):
            return len(row.fields) == 1 < width
        return row.filled < 2 or len(row.fields) not in (width, width - 1)

    rows = list(itertools.dropwhile(is_title, rows)) or rows
    top, left = rows[0].fields, [row.fields[0] for row in rows[1:]]
    is_short, is_mirrored = len(top) == width - 1, 1 < len(left) == len(set(left) & set(top[1:]))
    has_corner = (not top[0] and all(top[1:]) and all(left)) or (is_mirrored and not _is_cell(top[0]))
    has_words = not all(map(_is_cell, top[1:]))
    has_header = is_short or has_corner or has_words or (counts_up(top) and len(rows) != width)
    body = rows[has_header:]
    left = [row.fields[0] for row in body]
    is_numbered = counts_up(left) and len(body) != width
    has_labels = is_short or has_corner or is_numbered or not all(map(_is_cell, left))
    return top[has_labels and not is_short :] if has_header else None, has_labels, body


def looks_like_matrix(sample: Sample) -> bool:
    """Raises if that is as likely as not."""
    header, has_labels, rows = _frame(sample)
    cells = [row.fields[has_labels:] for row in rows]
    if len(rows) < 2 or len({len(x) for x in cells}) > 1 or not all(_is_cell(x) for row in cells for x in row[:200]):
        return False
    if header and has_labels and len(header) == len(cells[0]) and {row.fields[0] for row in rows} <= set(header):
        return True
    if (size := len(cells[0])) < 3:
        return False
    values = np.array([_numbers(row[:200]) for row in cells], float)
    ends = values[:, :2]
    # As an edge list, it would have two nodes, or nearly all its edges at node 0, or fractions for ids.
    is_flat = bool(np.isin(ends, (0, 1)).all() or 2 * np.count_nonzero(ends) < ends.size or (ends % 1).any())
    if not sample.is_whole or len(rows) != size:
        return (is_flat and max(size, len(rows)) > 3) or (not sample.is_whole and size >= max(len(rows), 8))
    if (is_flat and size > 3) or np.isin(values, (0, 1)).all() or size >= 8 or (values == values.T).all():
        return True
    if is_flat or size >= 5 or np.count_nonzero(values == 0) >= size:
        cause = f"its {size} rows of {size} numbers could be edges or an adjacency matrix"
        raise Unsettled(cause, ("format", "matrix", "for a matrix"), AS_EDGES)
    return False


def read_matrix(text: Text, sample: Sample, options: Options) -> Edges:
    header, has_labels, first_rows = _frame(sample)
    if not first_rows:
        raise ValueError("there are no rows below the header")
    size, labels, targets = len(first_rows[0].fields) - has_labels, [], []
    if header and len(header) != size:
        raise ValueError(f"line {first_rows[0].line}: {size} numbers, below {len(header)} names")
    for row in (x for x in sample.splitter.rows(text.lines(cost=1)) if x.line >= first_rows[0].line):
        if len(row.fields) - has_labels != size:
            raise ValueError(f"line {row.line}: {len(row.fields) - has_labels} entries, where other rows have {size}")
        try:
            targets.append(np.flatnonzero(_numbers(row.fields[has_labels:])).astype(np.int32))
        except ValueError:
            wrong = next((x for x in row.fields[has_labels:] if not _is_cell(x)), "")
            raise ValueError(f"line {row.line}: the matrix's entry {wrong[:40]!r} is not a number") from None
        labels += row.fields[:has_labels]
    src, dst = np.repeat(np.arange(len(targets), dtype=np.int32), list(map(len, targets))), np.concatenate(targets)
    row_ids: Any = as_ids(labels) if has_labels else range(len(targets))
    column_ids: Any = as_ids(header) if header else range(size)
    if len(targets) != size and not options.bipartite:
        raise Unsettled(f"it looks like a matrix, and is not square ({len(targets)} x {size})", AS_SIDES, AS_EDGES)
    edges = of_matrix(src, dst, row_ids, column_ids, "an adjacency matrix", options.bipartite)
    if not header or options.bipartite:
        return edges
    if has_labels:
        numbers = {name: i for i, name in enumerate(row_ids.tolist())}
        places = [numbers.get(name, -1) for name in column_ids.tolist()]
        if min(places) >= 0:
            edges.dst = np.array(places, np.int32)[dst]
        elif counts_up(labels) and max(places) < 0:
            edges.ids = column_ids
        elif options.bipartite is None:
            cause = f"the column {column_ids[places.index(-1)]!r} has no row of its name"
            raise Unsettled(cause, AS_SIDES, ("bipartite", False, "to match them by position"))
    else:
        edges.ids = column_ids
    return edges


def looks_like_edge_index(sample: Sample) -> bool:
    if not sample.is_whole or len(sample.rows) != 2 or not 6 <= sample.rows[0].filled == sample.rows[1].filled:
        return False
    fields = [x for row in sample.rows for x in row.fields[: min(row.filled, 200)]]
    return all(map(WHOLE.fullmatch, fields)) and _numbers(fields).max() > 1 and not (_numbers(fields) % 1).any()


def read_edge_index(text: Text, sample: Sample) -> Edges:
    rows = [row.fields[: row.filled] for row in itertools.islice(sample.splitter.rows(text.lines(cost=24)), 3)]
    if len(rows) != 2 or len(rows[0]) != len(rows[1]) or not all(map(all, rows)):
        raise ValueError("an edge_index needs a row of sources and an equally long row of destinations")
    (numbering := Numbering()).add(*rows)
    return Edges(*numbering.edges(), "an edge_index in two rows", are_ends_apart=False)
