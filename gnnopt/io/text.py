"""A file's text, read once in blocks of whole lines, and its rows as Python's `csv` splits them."""

import codecs
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from gnnopt.memory import check_size, free_bytes
from gnnopt.words import size

BLOCK = 2**20
SPACES = " "
"""As a delimiter, any run of spaces and tabs."""

COMMENT = re.compile(r'[ \t]*[#%]|"[#%] ')
_REMARK = re.compile(r"\s*-?\d+[,;\t ]+-?\d[-\d.,;\t ]*(?<=[ \t])(?=#)")
_DATA = re.compile(r" \{['}]")


def decoded(content: bytes) -> str:
    """Bytes that are not UTF-8 pass through. They are refused in an id, and harmless in what is not read."""
    return content.decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Text:
    """Its blocks are whole lines, each ending in a line feed, in an encoding that extends ASCII."""

    def __init__(self, stream: Any, share_read: Callable[[], float] = lambda: 1.0) -> None:
        is_wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self._stream = codecs.EncodedFile(stream, "utf-8", "utf-16") if is_wide else stream
        self._share_read, self._free, self._count, self._cost = share_read, free_bytes(), 0, 0.0
        self._rest = self._read()
        self._start = list(itertools.islice(self._rest, 2))
        self.head = decoded(b"".join(self._start[:1]))
        self.is_whole = len(self._start) < 2
        """Whether the head is all."""

    def _read(self) -> Iterator[bytes]:
        left = b""
        while more := self._stream.read(max(BLOCK, len(left))):
            if b"\0" in more:
                raise ValueError("this is not text in UTF-8, nor a known kind of file. Save the edges as CSV in UTF-8")
            self._count += len(more)
            self.expect(self._cost)
            block = left + more
            # A carriage return at the very end may be half of a line's ending.
            end = max(last := block.rfind(b"\n"), block.rfind(b"\r", last + 1, -1)) + 1
            if self._count < BLOCK and len(more) < BLOCK:
                end = 0
            block, left = block[:end], block[end:]
            check_size(32 * len(left), f"a line of over {size(len(left))}", self._free)
            if block:
                yield _cleaned(block)
        if left:
            yield _cleaned(left).removesuffix(b"\n") + b"\n"

    def expect(self, cost: float) -> None:
        """Refuse the text as soon as it looks too long, at `cost` bytes of memory for a character."""
        self._cost, total = cost, self._count / self._share_read()
        check_size(cost * total, f"the graph in {size(total)} of text", self._free)

    def blocks(self) -> Iterator[bytes]:
        return itertools.chain(self._start, self._rest)

    def lines(self, cost: float) -> Iterator[str]:
        self.expect(cost)
        return itertools.chain.from_iterable(io.StringIO(decoded(block)) for block in self.blocks())

    def whole(self, cost: float) -> bytes:
        self.expect(cost)
        return b"".join(self.blocks())


def _cleaned(block: bytes) -> bytes:
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Files that were joined have a byte-order mark each.
    return block.replace(codecs.BOM_UTF8, b"") if b"\xef" in block else block


class Row(NamedTuple):
    line: int
    fields: list[str]

    @property
    def filled(self) -> int:
        """The number of fields, less the empty ones with which a spreadsheet pads a row."""
        return next((i for i in range(len(self.fields), 0, -1) if self.fields[i - 1]), 0)


class Splitter:
    """Gives the rows that are neither blank nor comments. A line inside a quoted field is never either."""

    def __init__(self, delimiter: str, comment: re.Pattern[str] = COMMENT) -> None:
        self.delimiter, self.comment = delimiter, comment
        self.on_comment: Callable[[int, str], object] = lambda number, line: None
        self.open_row: list[str] = []
        """The lines so far of a row that is not complete."""

    def rows(self, lines: Iterable[str], start: int = 1) -> Iterator[Row]:
        first, open_row, delimiter = start, self.open_row, self.delimiter

        def fed() -> Iterator[str]:
            nonlocal first
            for number, line in enumerate(lines, start):
                if not open_row:
                    if self.comment.match(line):
                        self.on_comment(number, line)
                        continue
                    first = number
                    if "#" in line and (edge := _REMARK.match(line)):
                        line = edge[0]
                    if line.endswith("}\n"):
                        # networkx writes a dictionary after each edge.
                        line = edge_text if (edge_text := _DATA.split(line, 1)[0]).count('"') % 2 == 0 else line
                if delimiter == SPACES:
                    line = line.replace("\t", " ").strip() + "\n"
                open_row.append(line if len(delimiter) == 1 else line.replace(delimiter, "\t"))
                yield open_row[-1]
            if open_row:
                raise csv.Error

        dialect: dict[str, Any] = {"delimiter": delimiter if len(delimiter) == 1 else "\t", "skipinitialspace": True}
        open_row.clear()
        try:
            for fields in csv.reader(fed(), **dialect):
                if len(open_row) > 1:
                    # A stray quote would otherwise swallow the rows up to the next one.
                    next(csv.reader(open_row, strict=True, **dialect))
                open_row.clear()
                if any(fields := [field.strip() for field in fields]):
                    yield Row(first, fields)
        except csv.Error:
            raise ValueError(f"line {first}: a quote is not closed") from None

    def split(self, line: str) -> list[str]:
        """One line's fields, whether or not it is a comment."""
        with contextlib.suppress(ValueError, StopIteration):
            return next(Splitter(self.delimiter, re.compile("(?!)")).rows([line])).fields
        return []
