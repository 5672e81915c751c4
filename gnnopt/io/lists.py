"""Text with a row for each node: adjacency lists, SIF and METIS.

networkx reads only the first, without quotes, and at some hundred bytes for each edge.
"""

import array
import io
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from gnnopt.io.edges import Edges, checked_count
from gnnopt.io.ids import Numbering
from gnnopt.io.layout import NUMBER, Layout, Sample
from gnnopt.io.options import AS_COUNTED, AS_EDGES, AS_LISTS, Unsettled
from gnnopt.io.text import SPACES, Splitter, Text

_ONLY_INTEGERS = re.compile(r"[-\d\s,;:\[\]]+")
_METIS_HEADER = re.compile(r"\s*(\d{1,12})\s+(\d{1,12})(?:\s+([01]{1,3})(?:\s+(\d{1,6}))?)?\s*")
_BATCH = 2**16


def _from_lists(rows: Iterable[list[str]], how: str) -> Edges:
    """Each row is a node and then its neighbours."""
    numbering, ids, lengths = Numbering(), list[str](), array.array("i")
    for row in rows:
        ids += row
        lengths.append(len(row))
        if len(ids) > _BATCH:
            numbering.add(ids)
            ids = []
    numbering.add(ids)
    (nodes, names), counts = numbering.finish(), np.frombuffer(lengths, np.int32)
    starts = counts.cumsum() - counts
    return Edges(nodes[starts].repeat(counts - 1), np.delete(nodes, starts), names, how, are_ends_apart=False)


def has_colons(sample: Sample) -> bool:
    """Whether every row begins as `a: b c` does."""
    return all(re.match(r"[^\s:]+ ?:(\s|$)", " ".join(row.fields[:2])) for row in sample.rows)


def looks_like_lists(sample: Sample, layout: Layout) -> bool:
    """Whether rows differ in length, and hold nothing but ids. Raises if they could be edges with optional columns."""
    rows = [row.fields[: row.filled] for row in layout.rows]
    lengths, nodes = {len(row) for row in rows}, {row[0] for row in rows}
    if layout.header or len(lengths) < 2 or max(lengths) < 3:
        return False
    if len(rows[0]) == 1 and rows[0][0].isdecimal() and len(lengths) == 2 and min(map(len, rows[1:])) > 1:
        raise Unsettled(f"line {layout.rows[0].line} has one number", AS_COUNTED, AS_LISTS)
    kinds = {x.lstrip("-").isdecimal() or (None if NUMBER.fullmatch(x) else False) for row in rows for x in row}
    if len(kinds) > 1 or not all(map(all, rows)):
        return False
    further = [x for row in rows for x in row[2:]]
    are_nodes = kinds == {True} or 2 * sum(x in nodes for x in further) > len(further)
    has_title = any(row.filled > 1 for row in sample.rows if row.line < layout.rows[0].line)
    if are_nodes and len(nodes) == len(rows) and len(lengths) > 2 and not has_title:
        return True
    if not are_nodes and len(nodes) < len(rows) and layout.splitter.delimiter != SPACES:
        return False
    odd = next(row for row in layout.rows if row.filled != len(rows[0]))
    raise Unsettled(f"line {odd.line}: {odd.filled} fields, where the first row has {len(rows[0])}", AS_LISTS, AS_EDGES)


def read_lists(text: Text, sample: Sample) -> Edges:
    with_colons = has_colons(sample)

    def rows() -> Iterator[list[str]]:
        for row in sample.splitter.rows(text.lines(cost=2)):
            fields = row.fields
            if _ONLY_INTEGERS.fullmatch(line := " ".join(fields)):
                fields = re.findall(r"-?\d+", line)
            elif with_colons:
                node, _, rest = "\0".join(fields).partition(":")
                fields = [node.strip("\0 "), *(x.strip() for x in rest.split("\0"))]
            if not fields or not fields[0]:
                raise ValueError(f"line {row.line}: the row has no node")
            if not fields[0].startswith("sep="):
                yield list(filter(None, fields))

    return _from_lists(rows(), "an adjacency list, from each row's first node to the others")


def read_sif(text: Text) -> Edges:
    def rows() -> Iterator[list[str]]:
        # Where there are tabs, names may hold spaces.
        for row in Splitter("\t" if "\t" in text.head else SPACES).rows(text.lines(cost=1)):
            if row.filled == 2 or not row.fields[0]:
                raise ValueError(f"line {row.line}: SIF needs a node alone, or a source, a relation and targets")
            yield [row.fields[0], *filter(None, row.fields[2:])]

    return _from_lists(rows(), "SIF")


def _metis_rows(lines: Iterable[str]) -> tuple[int, int, Iterator[tuple[int, list[int]]]]:
    """The numbers of nodes and edges, and each node's line and neighbours. A blank line is a node with none."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if not line.lstrip().startswith("%"))
    number, line = next((x for x in numbered if x[1].strip()), (1, ""))
    if not (header := _METIS_HEADER.fullmatch(line)):
        raise ValueError(f"line {number}: METIS begins with the numbers of nodes and edges")
    has_size, has_weights, has_edge_weights = map(int, (header[3] or "").zfill(3))
    nodes, skipped = int(header[1]), has_size + has_weights * int(header[4] or 1)

    def rows() -> Iterator[tuple[int, list[int]]]:
        for number, line in numbered:
            fields = line.split()[skipped :: 1 + has_edge_weights]
            ids = [int(x) if x.isdecimal() and len(x) < 12 else 0 for x in fields]
            if ids and not 1 <= min(ids) <= max(ids) <= nodes:
                raise ValueError(f"line {number}: a neighbour is not a number from 1 to {nodes:,}")
            yield number, ids

    return nodes, int(header[2]), rows()


def looks_like_metis(text: Text, is_named_so: bool) -> bool:
    """Whether, read that way, the first nodes list each other."""
    try:
        nodes, _, rows = _metis_rows(io.StringIO(text.head))
        lists = [ids for _, ids in itertools.islice(rows, 2000)]
    except ValueError:
        return False
    pairs = {(node, x) for node, ids in enumerate(lists, 1) for x in ids if x <= len(lists)}
    if any(lists[nodes:]) or any(a == b for a, b in pairs) or pairs != {(b, a) for a, b in pairs}:
        return False
    return is_named_so or len(pairs) > 2 or (len(lists) > 20 and len(set(map(len, lists))) > 2)


def read_metis(text: Text) -> Edges:
    nodes, count, rows = _metis_rows(text.lines(cost=2))
    checked_count(nodes)
    dst, degrees = array.array("i"), array.array("i")
    for number, ids in rows:
        if ids and len(degrees) >= nodes:
            raise ValueError(f"line {number}: there are more rows than the {nodes:,} nodes that the first line gives")
        dst.extend(ids)
        degrees.append(len(ids))
    if len(dst) != 2 * count:
        raise ValueError(f"the first line gives {count:,} edges, so {2 * count:,} neighbours, not {len(dst):,}")
    src = np.repeat(np.arange(len(degrees), dtype=np.int32), degrees)
    return Edges(src, np.frombuffer(dst, np.int32) - 1, range(1, nodes + 1), "METIS", has_reverses=True)
