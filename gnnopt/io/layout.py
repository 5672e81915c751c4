"""Works out from a table's first rows its delimiter, its header and where its edges begin."""

import io
import itertools
import re
from collections import Counter
from typing import NamedTuple

from gnnopt.io import columns as named
from gnnopt.io.options import Options, Unsettled
from gnnopt.io.text import COMMENT, SPACES, Row, Splitter, Text

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
WHOLE = re.compile(r"[-+]?\d+(\.\d*)?([eE]\+\d+)?")
_SPACED_COMMENT = re.compile(r'[ \t]*[#%](?!\w)|"[#%] ')
_SAMPLE_ROWS, _TITLE_ROWS = 200, 12


class Sample(NamedTuple):
    """A file's first rows, split at its delimiter."""

    splitter: Splitter
    rows: list[Row]
    comments: dict[int, str]
    is_whole: bool
    fault: ValueError | None
    """What ended it early."""


class Layout(NamedTuple):
    splitter: Splitter
    header: Row | None
    rows: list[Row]
    """The first edges."""
    width: int
    is_doubtful: bool = False
    """Whether the first row could be a header or a title, and so is an edge only if one of its ids comes again."""


def sample_of(text: Text, options: Options, delimiter: str | None = None) -> Sample:
    stated = re.match(r'"?sep=([,;\t|])"?\n', text.head)

    def sample(delimiter: str) -> Sample:
        splitter = Splitter(delimiter, _SPACED_COMMENT if options.format == "csv" else COMMENT)
        rows, comments, fault = [], dict[int, str](), None
        splitter.on_comment = comments.__setitem__
        try:
            for row in itertools.islice(splitter.rows(io.StringIO(text.head)), bool(stated), _SAMPLE_ROWS):
                rows.append(row)
        except ValueError as error:
            fault = error
        is_whole = text.is_whole and not fault and len(rows) + bool(stated) < _SAMPLE_ROWS
        return Sample(splitter, rows, comments, is_whole, fault)

    if delimiter or stated:
        return sample(delimiter or stated[1])  # type: ignore[index]
    samples = [sample(x) for x in ("\t", ",", ";", SPACES)]
    if not any(_merit(x, options) for x in samples):
        samples += map(sample, ("|", "::"))
    return _best(samples, options)


def _numbers(row: Row) -> int:
    """How many of the first two fields are numbers."""
    return sum(bool(WHOLE.fullmatch(field)) for field in row.fields[:2])


def _merit(sample: Sample, options: Options) -> tuple[int, ...]:
    rows, delimiter = sample.rows, sample.splitter.delimiter
    split = [row for row in rows if len(row.fields) > 1]
    is_list = options.format in ("adjlist", "counted") or all(WHOLE.fullmatch(row.fields[0]) for row in rows)
    if not split or (2 * len(split) < len(rows) and split[-1] is not rows[-1] and not is_list):
        return ()
    numeric = sum(_numbers(row) == 2 for row in split)
    is_named = _named_header(sample, options) is not None
    return is_named, numeric * (2 * numeric >= len(split)), delimiter != SPACES, len(split), delimiter == "\t"


def _best(samples: list[Sample], options: Options) -> Sample:
    merits = [_merit(sample, options) for sample in samples]
    best = samples[merits.index(max(merits))]
    if not max(merits):
        if fault := next((sample.fault for sample in samples if sample.fault), None):
            raise fault
        if options.format == "adjlist" or not best.rows:
            return best
        line = next(row.line for row in best.rows if len(row.fields) < 2)
        raise ValueError(f"line {line}: an edge needs two ids with a comma, semicolon, tab or space between them")
    if merits[1] == merits[2] == max(merits):
        # Spreadsheets write semicolons where the comma is the decimal mark.
        rows = samples[2].rows
        if all(NUMBER.fullmatch(field) for row in rows[1:] or rows for field in row.fields if "," in field):
            return samples[2]
        if options.format != "csv":
            cause = f"line {best.rows[0].line}: both commas and semicolons could be the delimiter"
            raise Unsettled(cause, ("format", "csv", "for commas. For semicolons, put sep=; on the first line"))
    return best


def find_layout(sample: Sample, options: Options) -> Layout:
    rows, is_doubtful, header = sample.rows, False, None
    if options.format == "counted":
        rows = rows[1:] if rows and rows[0].filled > 1 else list(itertools.dropwhile(lambda x: x.filled < 2, rows))
    elif options.format != "noheader":
        if header := _named_header(sample, options):
            rows = rows[rows.index(header) + 1 :]
        elif rows:
            header, rows, is_doubtful = _unnamed_header(sample, options)
    if not rows:
        raise sample.fault or ValueError("there are no edges below the header")
    header = header or _commented_header(sample, rows[0], options)
    width = max(len(rows[0].fields) if header is None else len(header.fields), _usual_width(rows))
    if header and named.names_both(header.fields, options) and header.filled < rows[0].filled:
        counts = f"the header has {header.filled} names, but line {rows[0].line} has {rows[0].filled} fields"
        is_numbered = rows[0].fields[0] == "1" and named.counts_up([row.fields[0] for row in rows])
        if not (is_numbered and header.filled + 1 == rows[0].filled <= width):
            raise ValueError(f"line {header.line}: {counts}")
        # R numbers the rows, and leaves that column out of the header.
        header = Row(header.line, ["", *header.fields])
    return Layout(sample.splitter, header, rows, width, is_doubtful and not header)


def _usual_width(rows: list[Row]) -> int:
    # Among equally common widths, the later rows' wins, since titles come first.
    widths = Counter(len(row.fields) for row in reversed(rows) if len(row.fields) > 1)
    return max(widths, key=widths.__getitem__, default=2)


def _named_header(sample: Sample, options: Options) -> Row | None:
    rows, is_asked = sample.rows, any(isinstance(x, str) for x in options.columns or ())
    for i, row in enumerate(itertools.takewhile(lambda row: is_asked or _numbers(row) < 2, rows[:_TITLE_ROWS])):
        # Split at spaces, a title such as "Links from one page to another" has the names too, but not the width.
        fits = sample.splitter.delimiter != SPACES or row.filled <= _usual_width(rows[i + 1 :])
        if fits and named.names_both(row.fields, options):
            # In a graph of words, head,tail may be one edge among others.
            above = {x for title in rows[:i] if title.filled == row.filled for x in title.fields if x[:1].isalpha()}
            return row if is_asked or not any(above & set(x.fields) for x in rows[i:]) else None
    return None


def _unnamed_header(sample: Sample, options: Options) -> tuple[Row | None, list[Row], bool]:
    """Any header, the rows from the first edge on, and whether that one is in doubt."""
    ends = [x for x in options.columns or (0, 1) if isinstance(x, int)]
    by_line, turned = {row.line: row for row in sample.rows}, []
    for line, fields in sample.rows:
        others = [x for i, x in enumerate(fields) if i not in ends]
        turned.append(Row(line, [fields[i] for i in ends if i < len(fields)] + others))
    header, first, is_doubtful = _first_edge(turned, sample.splitter.delimiter == SPACES)
    return header and by_line[header.line], [row for row in sample.rows if row.line >= first.line], is_doubtful


def _first_edge(rows: list[Row], is_spaced: bool) -> tuple[Row | None, Row, bool]:
    width, words = _usual_width(rows), Counter(field for row in rows for field in set(row.fields))

    def is_title(row: Row) -> bool:
        are_known = all(words[x] > 1 for x in row.fields[1:3] or [""])
        has_ids = are_known or _numbers(row) == 2 or (_numbers(row) and row.filled == 1)
        return (row.filled < 2 and not _numbers(row)) or (not has_ids and is_spaced and row.filled != width)

    rows = list(itertools.dropwhile(is_title, rows)) or rows
    # A spreadsheet may have the titles of groups of columns above its header.
    top = rows[0].fields
    is_new = all(words[x] == 1 and not NUMBER.fullmatch(x) for x in top if x)
    if is_new and len(rows) > 2 and top[1:2] == [""] and all(rows[1].fields) and not _numbers(rows[1]):
        rows = rows[1:]
    start = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if _numbers(row) == 2), 0)
    if start and all(_numbers(row) == 2 or row.filled < 2 for row in rows[start:]) and not _numbers(rows[start - 1]):
        above = [field for row in rows[:start] for field in row.fields[:2] if field]
        if len(set(above)) == len(above):
            return (None if is_title(rows[start - 1]) else rows[start - 1]), rows[start], False
    first, rest = rows[0], rows[1:]
    # Above columns with no names pandas writes 0,1, which only text below can tell from an edge.
    is_count = first.filled > 1 and all(x == str(i) for i, x in enumerate(filter(None, first.fields)))
    if is_count and rest and (not first.fields[0] or not any(map(_numbers, rest))):
        return first, rest[0], False
    if _numbers(first) == 2 or not rest:
        return None, first, False
    for column in range(min(len(row.fields) for row in rows)):
        if all(NUMBER.fullmatch(row.fields[column]) for row in rest):
            if not NUMBER.fullmatch(first.fields[column]) and not _numbers(first):
                return first, rest[0], False
            if NUMBER.fullmatch(first.fields[column]) and (column > 1 or not is_spaced):
                return None, first, False
    shapes = [[re.sub(r"\d+", "0", field) for field in row.fields[:2]] for row in rows[:2]]
    if named.names_one(first.fields) and shapes[0] != shapes[1] and not any(words[x] > 1 for x in first.fields if x):
        return first, rest[0], False
    is_label_repeated = any(x and words[x] > 1 for x in first.fields[2:])
    return None, first, shapes[0] != shapes[1] and not is_label_repeated


def _commented_header(sample: Sample, first: Row, options: Options) -> Row | None:
    """A header such as `# dst src` just above the first edge."""
    row = Row(first.line - 1, sample.splitter.split(sample.comments.get(first.line - 1, "").lstrip("#% \t")))
    return row if named.names_both(row.fields, options) and row.filled == first.filled else None
