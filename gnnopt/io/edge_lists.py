"""Reads an edge list, and numbers its ids."""

import io
import itertools
import re
import warnings
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from gnnopt.graph.formats import Integers
from gnnopt.io.layout import SPACES, Layout, doubt, find_layout, rows_of

# Each pattern starts with a fixed character, which keeps it fast on millions of lines.
_COMMENT_OR_BLANK = re.compile(rb'\n(?=[ \t#%,;"])[ \t]*(?:[#%].*|"[#%] .*|[,;\t "]*)(?=\n)')
_COMMENT_AFTER_NUMBERS = re.compile(rb"(\n[-\d.,;\t ]+)[ \t]#.*")
_NETWORKX_DATA = re.compile(rb" \{(?:'.*)?\}(?=\n)")
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,17})(\.0+)?|\d\.\d{18}e\+(0\d|1[0-5])")
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")


def read_edges(original: bytes) -> tuple[Integers, Integers, pd.Index]:
    """Sources, destinations and each node's id, from UTF-8 lines that end in a line feed.

    Integer ids are numbered in rising order, and others in order of appearance.
    """
    content = _without_comments(original)
    layout = find_layout(content, original)
    ends = _integer_ends(content, layout)
    codes, ids = _number_text(content, layout) if ends is None else _number_integers(ends)
    if layout.is_doubtful and not np.isin(codes[2:], codes[:2]).any():
        raise doubt(layout)
    is_marked = ids.dtype == object and any(name[0] in "#%" for name in ids)
    if is_marked and (found := re.search(rb"(?m)^[#%]\w", original)):
        line = original.count(b"\n", 0, found.start()) + 1
        raise ValueError(f"line {line} could be a comment or an edge, as some ids begin like it. Put ids in quotes")
    return codes[0::2], codes[1::2], pd.Index(ids, dtype=ids.dtype)


def _without_comments(content: bytes) -> bytes:
    """The lines stay, empty, so that their numbers hold."""
    content = _COMMENT_OR_BLANK.sub(b"\n", b"\n" + content)
    if b"#" in content:
        content = _COMMENT_AFTER_NUMBERS.sub(rb"\1", content)
    return (_NETWORKX_DATA.sub(b"", content) if b"{" in content else content)[1:]


def _read_ends(content: bytes, layout: Layout, dtype: Any) -> Any:
    """Each edge's source and then its destination."""
    stream = io.BytesIO(content)
    for _ in range(layout.first.line - 1):
        stream.readline()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            warnings.simplefilter("error", pd.errors.ParserWarning)
            table = pd.read_csv(
                stream,
                sep=r"\s+" if layout.delimiter == SPACES else layout.delimiter,
                names=range(layout.width),
                index_col=False,
                dtype=dtype and dict.fromkeys(layout.columns, dtype),
                na_filter=False,
                skipinitialspace=True,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        _raise_at_fault(content, layout, str(error).strip())
    return np.stack([table[column].to_numpy() for column in layout.columns], axis=1).ravel()


def _integer_ends(content: bytes, layout: Layout) -> Integers | None:
    """The fast way, where it loses nothing: parsed as numbers, 007 and +7 would both become 7."""
    if not all(_INTEGER.fullmatch(x) for i, x in enumerate(layout.first.fields) if i in layout.columns):
        return None
    text = np.frombuffer(content, np.uint8)
    zeros = np.flatnonzero((text == ord("0")) | (text == ord("+")))
    firsts = zeros[np.isin(np.arange(256), list(b'\n\t ,;"'))[text[zeros - 1]]]
    if (text[firsts + 1] - ord("0") < 10).any():
        return None
    ends = _read_ends(content, layout, None)
    return ends if ends.dtype.kind == "i" else None


def _number_integers(ends: Integers) -> tuple[Integers, Integers]:
    if ends.min() < 0 or ends.max() > len(ends):
        return pd.factorize(ends, sort=True)
    is_present = np.zeros(ends.max() + 1, bool)
    is_present[ends] = True
    return (np.cumsum(is_present, dtype=np.int32) - 1)[ends], np.flatnonzero(is_present)


def _spellings(content: bytes, layout: Layout) -> tuple[Integers, Any]:
    """The distinct ids as written, and which one each endpoint is.

    A Python string for each endpoint is slow, so where lines are of like length the ids stay bytes of one width.
    """
    breaks = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    width = -(-int(np.diff(breaks, prepend=-1)[layout.first.line - 1 :].max()) // 8) * 8
    if width * len(breaks) <= 3 * len(content):
        ends = _read_ends(content, layout, f"S{width}").astype(f"S{width}", copy=False)
        hashes = np.zeros(len(ends), np.uint64)
        words = [word for word in ends.view(np.uint64).reshape(len(ends), -1).T if word.any()]
        for word in words:
            hashes ^= word
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
        codes, distinct = pd.factorize(hashes)
        examples = np.empty(len(distinct), np.int64)
        examples[codes] = np.arange(len(codes))
        # The hash of one word is one-to-one, so equal hashes and equal other words mean equal ids.
        if all(np.array_equal(word[examples][codes], word) for word in words[1:]):
            return codes, [name.decode(errors="replace") for name in ends[examples].tolist()]
    return pd.factorize(_read_ends(content, layout, object), use_na_sentinel=False)


def _number_text(content: bytes, layout: Layout) -> tuple[Integers, Any]:
    codes, spellings = _spellings(content, layout)
    names = [name.strip() if isinstance(name, str) else "" for name in spellings]
    if any(not name or "\n" in name for name in names):
        _raise_at_fault(content, layout, "an id is missing")
    if any(map(_ROUNDED.fullmatch, names)):
        _raise_at_fault(content, layout, "a spreadsheet has rounded an id", _ROUNDED.fullmatch)
    if all(map(_INTEGER.fullmatch, names)) and all((x := Decimal(name)) == int(x) for name in names):
        merged, ids = pd.factorize(np.array([int(Decimal(name)) for name in names]), sort=True)
    else:
        merged, ids = pd.factorize(np.array(names, dtype=object))
    return merged[codes], ids


def _raise_at_fault(
    content: bytes, layout: Layout, cause: str, is_rounded: Callable[[str], Any] = lambda name: False
) -> NoReturn:
    """pandas counts rows and not lines, so the line is found by a second, slower reading."""
    rows = itertools.dropwhile(lambda row: row.line < layout.first.line, rows_of(content, layout.delimiter))
    for row, line in zip(rows, _lines_from(content, layout.first.line), strict=False):
        ids = [row.fields[column] if column < len(row.fields) else "" for column in layout.columns]
        if line.count(b'"') % 2 and re.search(rb'(^|[,;\t ])"', line):
            fault = "a quote is not closed"
        elif len(row.fields) > layout.width:
            fault = (
                f"{len(row.fields)} fields, where other rows have {layout.width}. Quote any id that holds the delimiter"
            )
        elif not all(ids):
            fault = f"the edge has no {'target' if ids[0] else 'source'}"
        elif rounded := next(filter(is_rounded, ids), None):
            fault = f"the id {rounded} was rounded by a spreadsheet. Format the column as text and save it again"
        else:
            continue
        raise ValueError(f"line {row.line}: {fault}")
    raise ValueError(cause)


def _lines_from(content: bytes, first: int) -> Any:
    return (line for line in itertools.islice(io.BytesIO(content), first - 1, None) if not line.isspace())
