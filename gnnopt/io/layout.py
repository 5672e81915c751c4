"""Works out from an edge list's first rows its delimiter, its endpoint columns and where its edges begin."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

SPACES = " "
"""As a delimiter, any run of spaces and tabs."""

_PAIRS = (("source", "target"), ("src", "dst"), ("from", "to"))
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_WHOLE = re.compile(r"[-+]?\d+(\.\d*)?([eE]\+\d+)?")
_SAMPLE_ROWS, _TITLE_ROWS = 200, 12
_CURE = "Put a header such as source,target above the edges, and # before any title"


class Row(NamedTuple):
    line: int
    fields: list[str]

    @property
    def filled(self) -> int:
        """The number of fields, less the empty ones with which a spreadsheet pads a row."""
        return max((i + 1 for i, field in enumerate(self.fields) if field), default=0)

    @property
    def numbers(self) -> int:
        """How many of the first two fields are numbers."""
        return sum(bool(_WHOLE.fullmatch(field)) for field in self.fields[:2])


class Layout(NamedTuple):
    delimiter: str
    columns: tuple[int, int]
    width: int
    first: Row
    """The first edge."""
    is_doubtful: bool
    """Whether `first` could be a header or a title, so that it counts as an edge only if one of its ids comes again."""


def rows_of(content: bytes, delimiter: str) -> Iterator[Row]:
    """Each line that is not blank, split on its own."""
    for number, line in enumerate(io.BytesIO(content), 1):
        if not line.isspace():
            yield Row(number, _split(line.decode().rstrip("\n"), delimiter, number))


def _split(line: str, delimiter: str, number: int) -> list[str]:
    if delimiter == SPACES:
        line = line.replace("\t", " ").strip()
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error as error:
        raise ValueError(f"line {number}: {error}") from error


def find_layout(content: bytes, original: bytes) -> Layout:
    """`content` is `original` with its comments blanked."""
    stated = re.match(rb'"?sep=([,;\t])"?\n', content)
    delimiters = [stated[1].decode()] if stated else ["\t", ";", ",", SPACES]
    samples = {x: list(itertools.islice(rows_of(content, x), bool(stated), _SAMPLE_ROWS)) for x in delimiters}
    delimiter = _choose_delimiter(samples)
    rows, is_doubtful = samples[delimiter], False
    header = _named_header(rows, delimiter)
    if header is None:
        header, rows, is_doubtful = _unnamed_header(rows, delimiter)
    else:
        rows = rows[rows.index(header) + 1 :]
    if not rows:
        raise ValueError("there are no edges below the header")
    header = header or _commented_header(original, rows[0], delimiter)
    width = max(len(rows[0].fields) if header is None else len(header.fields), _usual_width(rows))
    if header and _names_both(header) and header.filled < rows[0].filled:
        counts = f"the header has {header.filled} names, but line {rows[0].line} has {rows[0].filled} fields"
        raise ValueError(f"line {header.line}: {counts}")
    return Layout(delimiter, _columns(header) if header else (0, 1), width, rows[0], is_doubtful and not header)


def _choose_delimiter(samples: dict[str, list[Row]]) -> str:
    def merit(delimiter: str) -> tuple[int, ...]:
        rows = samples[delimiter]
        split = [row for row in rows if len(row.fields) > 1]
        if not split or (2 * len(split) < len(rows) and split[-1] is not rows[-1]):
            return ()
        numeric = sum(row.numbers == 2 for row in split)
        is_named = _named_header(rows, delimiter) is not None
        return is_named, numeric * (2 * numeric >= len(split)), delimiter != SPACES, len(split), delimiter == "\t"

    best, *others = sorted(samples, key=merit, reverse=True)
    if not samples[best]:
        raise ValueError("there are no edges in it")
    if not merit(best):
        line = next(row.line for row in samples[best] if len(row.fields) < 2)
        raise ValueError(f"line {line}: an edge needs two ids with a comma, semicolon, tab or space between them")
    if others and merit(others[0]) == merit(best):
        # Spreadsheets write semicolons where the comma is the decimal mark.
        with_commas = (field for row in samples[";"][1:] or samples[";"] for field in row.fields if "," in field)
        if not all(map(_NUMBER.fullmatch, with_commas)):
            raise ValueError(
                f"line {samples[best][0].line}: both commas and semicolons could be the delimiter. {_CURE}"
            )
    return best


def _usual_width(rows: list[Row]) -> int:
    # Among equally common widths, the later rows' wins, since titles come first.
    widths = Counter(len(row.fields) for row in reversed(rows) if len(row.fields) > 1)
    return max(widths, key=widths.__getitem__, default=2)


def _positions(row: Row, names: tuple[str, ...]) -> list[int]:
    return [i for i, field in enumerate(row.fields) if field.lower() in names]


def _ends(row: Row) -> list[list[int]]:
    """Where the row has a name for sources, and where one for targets."""
    return [_positions(row, names) for names in zip(*_PAIRS, strict=True)]


def _names_both(row: Row) -> bool:
    return all(_ends(row))


def _named_header(rows: list[Row], delimiter: str) -> Row | None:
    for i, row in enumerate(itertools.takewhile(lambda row: row.numbers < 2, rows[:_TITLE_ROWS])):
        # Split at spaces, a title such as "Links from one page to another" has the names too, but not the width.
        if _names_both(row) and (delimiter != SPACES or row.filled <= _usual_width(rows[i + 1 :])):
            return row
    return None


def _unnamed_header(rows: list[Row], delimiter: str) -> tuple[Row | None, list[Row], bool]:
    """Any header, the rows from the first edge on, and whether that one is in doubt."""
    width = _usual_width(rows)

    def is_title(row: Row) -> bool:
        has_ids = row.numbers == 2 or (row.numbers and row.filled == 1)
        return not has_ids and (row.filled < 2 or (delimiter == SPACES and row.filled != width))

    rows = list(itertools.dropwhile(is_title, rows)) or rows
    start = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if row.numbers == 2), 0)
    if start and all(row.numbers == 2 or row.filled < 2 for row in rows[start:]) and not rows[start - 1].numbers:
        words = [field for row in rows[:start] for field in row.fields[:2] if field]
        if len(set(words)) == len(words):
            return (None if is_title(rows[start - 1]) else rows[start - 1]), rows[start:], False
    first, rest = rows[0], rows[1:]
    if first.numbers == 2 or not rest:
        return None, rows, False
    for column in range(min(len(row.fields) for row in rows)):
        if all(_NUMBER.fullmatch(row.fields[column]) for row in rest):
            if not _NUMBER.fullmatch(first.fields[column]) and not first.numbers:
                return first, rest, False
            if _NUMBER.fullmatch(first.fields[column]) and (column > 1 or delimiter != SPACES):
                return None, rows, False
    if any(_ends(first)) and not any(any(_ends(row)) for row in rest):
        return first, rest, False
    shapes = [[re.sub(r"\d+", "0", field) for field in row.fields[:2]] for row in rows[:2]]
    return None, rows, shapes[0] != shapes[1]


def _commented_header(original: bytes, first: Row, delimiter: str) -> Row | None:
    """A header such as `# dst src` just above the first edge."""
    if first.line == 1:
        return None
    line = next(itertools.islice(io.BytesIO(original), first.line - 2, None)).decode()
    row = Row(first.line - 1, _split(line.lstrip("#% \t").rstrip("\n"), delimiter, first.line - 1))
    return row if _names_both(row) and row.filled == first.filled else None


def _columns(header: Row) -> tuple[int, int]:
    pairs = [(a, b) for src, dst in _PAIRS for a in _positions(header, (src,)) for b in _positions(header, (dst,))]
    sources, targets = _ends(header)
    pairs = pairs or list(itertools.product(sources, targets))
    if len(pairs) > 1:
        names = ", ".join(header.fields[i] for i in sorted({i for pair in pairs for i in pair}))
        raise ValueError(f"line {header.line}: more than one pair of columns could be the endpoints: {names}")
    if pairs:
        return pairs[0]
    if sources not in ([], [0]) or targets not in ([], [1]) or not header.fields[0]:
        cause = "only one endpoint's column is named" if sources or targets else "the first column has no name"
        raise ValueError(f"line {header.line}: {cause}. Name the endpoints' columns source and target")
    return 0, 1


def doubt(layout: Layout) -> ValueError:
    shown = layout.delimiter.join(layout.first.fields)[:60]
    return ValueError(f"line {layout.first.line}: {shown!r} could be a heading or an edge. {_CURE}")
