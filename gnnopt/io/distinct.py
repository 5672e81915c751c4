"""Gives each distinct string a code, in order of appearance, a block at a time.

The hash tables of Arrow and pandas cannot take a further block, and holding all the text for them takes several times
the graph's memory. A small file's ids go in a dictionary, which needs no compiler, and a large one's in distinct.c.
"""

import itertools
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gnnopt.graph.formats import Integers
from gnnopt.kernels.cpu.cache import call, shipped
from gnnopt.kernels.cpu.toolchain import ToolchainError, find_toolchain
from gnnopt.log import logger

MANY = 2**16
"""So many look-ups repay building the table's code."""


class Few:
    def __init__(self) -> None:
        self._codes: dict[bytes, int] = {}
        self.count = self.bytes = 0

    def encode(self, *columns: Any) -> Integers:
        """The codes in Arrow columns of bytes, row by row."""
        codes, rows = self._codes, zip(*(x.to_pylist() for x in columns), strict=True)
        found = [codes.setdefault(x, len(codes)) for row in rows for x in row]
        self.bytes += sum(map(len, itertools.islice(reversed(codes), len(codes) - self.count)))
        self.count = len(codes)
        return np.array(found, np.int32)

    def strings(self) -> Any:
        return pa.array(self._codes, pa.large_binary())


class Many:
    def __init__(self) -> None:
        self._library, self._seed = shipped(find_toolchain(), Path(__file__).with_suffix(".c")), secrets.randbits(63)
        self._offsets, self._text, self._slots = np.zeros(1, np.int64), np.empty(0, np.uint8), np.zeros(1, np.uint64)
        self.count = self.bytes = 0

    def encode(self, *columns: Any) -> Integers:
        codes = np.empty(len(columns) * len(columns[0]), np.int32)
        self._offsets = _with_room(self._offsets, self.count + 1, len(codes))
        self._text = _with_room(self._text, self.bytes, sum(x.buffers()[2].size for x in columns))
        if (wanted := 3 * (self.count + len(codes)) // 2) >= len(self._slots):
            old, self._slots = self._slots, np.zeros(1 << wanted.bit_length(), np.uint64)
            call(self._library.move_slots, len(old), old, len(self._slots) - 1, self._slots)
        starts = np.array([x.buffers()[1].address + 4 * x.offset for x in columns], np.uint64)
        texts = np.array([x.buffers()[2].address for x in columns], np.uint64)
        table = self.count, self._offsets, self._text, self._seed, len(self._slots) - 1, self._slots
        self.count = call(self._library.encode, len(columns[0]), len(columns), starts, texts, codes, *table)
        self.bytes = int(self._offsets[self.count])
        return codes

    def strings(self) -> Any:
        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self._text)]
        return pa.Array.from_buffers(pa.large_binary(), self.count, buffers)


def _with_room(array: Any, used: int, more: int) -> Any:
    if used + more <= len(array):
        return array
    larger = np.empty(2 * (used + more), array.dtype)
    larger[:used] = array[:used]
    return larger


def promoted(few: Few) -> Few | Many:
    try:
        many = Many()
    except ToolchainError as error:
        logger.warning("%s, so this large file's ids are numbered in Python, slowly", error)
        return few
    if few.count:
        many.encode(few.strings().cast(pa.binary()))
    return many
