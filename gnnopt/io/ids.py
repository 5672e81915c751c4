"""Turns a file's ids into nodes. Integers are numbered in rising order, and other ids in order of appearance."""

import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gnnopt import memory
from gnnopt.graph.formats import Integers
from gnnopt.graph.structure import MAX_COUNT
from gnnopt.io import distinct
from gnnopt.io.options import AS_LISTS, Unsettled
from gnnopt.io.text import encoded

_INTEGER = r"^((0|-?[1-9]\d{0,18})(\.0+)?|\d\.\d{18}e\+(0\d|1[0-5]))$"
_LIST = r"^\[?-?\d+([,;: ]+-?\d+)+\]?$"
_THOUSANDS = r"^\d{1,3}([, ]\d{3})+$"
_BYTES_PER_ID, _STEP = 100, 2**17


class Numbering:
    def __init__(self) -> None:
        self._table: distinct.Few | distinct.Many = distinct.Few()
        self._codes, self._free = array.array("i"), memory.free_bytes()

    def add(self, *columns: Any) -> None:
        """Takes ids row by row, from Arrow arrays or lists of strings."""
        if not len(columns[0]):
            return
        columns = tuple(_as_bytes(x) if isinstance(x, list) else x.view(pa.binary()) for x in columns)
        total = len(self._codes) + sum(map(len, columns))
        if isinstance(self._table, distinct.Few) and len(self._codes) <= distinct.MANY < total:
            self._table = distinct.promoted(self._table)
        if total > 2 * MAX_COUNT or self._table.count + total - len(self._codes) > MAX_COUNT:
            raise ValueError(f"it has over {MAX_COUNT:,} edges or nodes, which is the limit")
        self._codes.frombytes((table := self._table).encode(*columns).data.cast("B"))
        so_far = f"the first {total // 2:,} edges and their {table.count:,} ids"
        memory.check_size(8 * total + _BYTES_PER_ID * table.count + 3 * table.bytes, so_far, self._free)

    def finish(self) -> tuple[Integers, Any]:
        """The node of each id that was added, and each node's id."""
        codes, names = np.frombuffer(self._codes, np.int32), self._table.strings()
        del self._table
        pa.default_memory_pool().release_unused()
        text = as_text(names)
        names = pc.utf8_trim_whitespace(text)
        if pc.any(pc.equal(names, "")).as_py():
            raise ValueError("an id is nothing but spaces")
        if (values := _integers(names)) is not None:
            numbers, ids = pd.factorize(values, sort=True)
        else:
            lists = names.filter(pc.match_substring_regex(names, _LIST))
            is_odd = 0 < len(lists) < len(names) and not pc.all(pc.match_substring_regex(lists, _THOUSANDS)).as_py()
            if is_odd and pc.sum(pc.match_substring_regex(names, _INTEGER)).as_py() + len(lists) == len(names):
                raise Unsettled(f"the id {lists[0].as_py()[:40]!r} is several numbers, unlike the others", AS_LISTS)
            if names.equals(text):
                del names
                pa.default_memory_pool().release_unused()
                return codes, text
            merged = pc.dictionary_encode(names).combine_chunks()
            numbers, ids = merged.indices.to_numpy(), merged.dictionary
        numbers = numbers.astype(np.int32)
        for start in range(0, len(codes), _STEP):
            codes[start : start + _STEP] = numbers.take(codes[start : start + _STEP])
        return codes, ids

    def edges(self) -> tuple[Integers, Integers, Any]:
        """For ids that came in pairs: sources, destinations, and each node's id."""
        nodes, ids = self.finish()
        return nodes[0::2], nodes[1::2], ids


def _as_bytes(ids: Sequence[str]) -> Any:
    return pa.array(map(encoded, ids), pa.binary(), size=len(ids))


def as_text(names: Any) -> Any:
    """From an Arrow array of bytes, or a list of strings."""
    names = _as_bytes(names) if isinstance(names, list) else names
    try:
        return pa.chunked_array([names.cast(pa.large_string())])
    except pa.ArrowInvalid:
        shown = next(x for name in names.to_pylist() if "\ufffd" in (x := name.decode(errors="replace")))
        raise ValueError(f"{shown[:40]!r} is not UTF-8. Convert the file with iconv, or save as CSV UTF-8") from None


def as_ids(labels: list[str]) -> Any:
    """A list of nodes' names as an array, in its own order."""
    names = as_text(labels)
    if repeated := [name for name, count in Counter(names.to_pylist()).items() if count > 1]:
        raise ValueError(f"several nodes are named {repeated[0][:40]!r}")
    numbers = _integers(names)
    return names.to_numpy() if numbers is None or len(set(numbers)) < len(names) else numbers


def _integers(names: Any) -> Integers | None:
    """Their values, if all are integers and nothing is lost by that. It would be for 007 beside 7."""
    if not all(pc.all(pc.match_substring_regex(x, _INTEGER), min_count=0).as_py() for x in (names[:9], names)):
        return None
    try:
        has_points = pc.any(pc.match_substring(names, ".")).as_py()
        return (names.cast(pa.decimal128(38, 18)) if has_points else names).cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None
