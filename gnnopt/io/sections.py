"""Text that declares its nodes and then lists edges by number: DIMACS and Pajek.

networkx misreads Pajek: it gives `*Arcs` and `*Edges` one direction, merges namesakes, and drops most of a list.
"""

import array
import io
import re

import numpy as np

from gnnopt.io.blocks import TableReader
from gnnopt.io.edges import Edges, checked_count
from gnnopt.io.ids import as_ids
from gnnopt.io.layout import Layout
from gnnopt.io.text import SPACES, Splitter, Text
from gnnopt.memory import check_size

_PROBLEM = re.compile(r"p[ \t]+([A-Za-z_]+)[ \t]+(\d{1,12})[ \t]+(\d{1,12})\s*")
_NO_EDGE = re.compile(r"\s*[cnp#%]")
_USUAL_PROBLEM = re.compile(r"(?m)^p (sp|edge|col|max|min|tw) +(\d{1,12}) +(\d{1,12})$")
PAJEK = re.compile(r"(?im)^[ \t]*\*(?:vertices\b|network\b|edges$)")
_VALUES = ("*partition", "*vector", "*permutation", "*cluster")
_BOTH_WAYS = {"*arcs": False, "*edges": True, "*arcslist": False, "*edgeslist": True, "*matrix": False}


def dimacs_problem(text: Text) -> re.Match[str] | None:
    lines = (line for line in io.StringIO(text.head) if line.strip() and line[0] not in "c#%")
    return _PROBLEM.fullmatch(next(lines, "")) or _USUAL_PROBLEM.search(text.head)


def read_dimacs(text: Text) -> Edges:
    if not (problem := dimacs_problem(text)):
        raise ValueError("a line such as 'p sp NODES EDGES' must come before the edges")
    nodes, count, splitter = checked_count(int(problem[2])), int(problem[3]), Splitter(SPACES, _NO_EDGE)
    check_size(16 * count, f"its {count:,} edges")
    src, dst, letter = np.empty(0, np.int32), np.empty(0, np.int32), ""
    above = text.head.count("\n", 0, text.head.index(problem[0]))
    if first := next(splitter.rows(text.head.split("\n")[above:], above + 1), None):
        # The PACE challenges write no letter.
        letter = first.fields[0] if first.fields[0].isalpha() else ""
        if letter not in ("", "a", "e") or len(first.fields) < 2 + bool(letter):
            raise ValueError(f"line {first.line}: an edge is 'a' or 'e' and two numbers")
        layout = Layout(splitter, None, [first], len(first.fields))
        ends = (1, 2) if letter else (0, 1)
        src, dst, ids, _ = TableReader(layout, ends, marks="cnp#%", is_loose=True).read(text)
        if not isinstance(ids, np.ndarray) or ids[0] < 1 or ids[-1] > nodes:
            raise ValueError(f"an edge has an end that is not a number from 1 to {nodes:,}")
        numbers = (ids - 1).astype(np.int32)
        src, dst = numbers[src], numbers[dst]
    # Files of undirected graphs differ in whether they list, and count, each edge twice.
    if len(src) != count and (letter == "a" or count not in (2 * len(src), len(src) / 2)):
        raise ValueError(f"the line 'p' gives {count:,} edges, but there are {len(src):,}")
    return Edges(src, dst, range(1, nodes + 1), "DIMACS", is_undirected=letter != "a")


def read_pajek(text: Text) -> Edges:
    nodes, labels, section, matrix_row, first_column = None, dict[int, str](), "", 0, 0
    src, dst, both_ways = array.array("i"), array.array("i"), array.array("B")

    def number(field: str) -> int:
        if not (field.isdecimal() and len(field) < 12 and 1 <= int(field) <= (nodes or 0)):
            raise ValueError(f"line {row.line}: {field[:40]!r} is not a vertex's number from 1 to {nodes or 0:,}")
        return int(field) - 1

    for row in Splitter(SPACES).rows(text.lines(cost=3)):
        head, *rest = row.fields
        if head.startswith("*"):
            # A project file goes on with partitions and vectors, which have lines named *Vertices too.
            if section in _VALUES and head.lower() == "*vertices":
                continue
            section, matrix_row = head.lower(), 0
            if section == "*vertices":
                if nodes is not None:
                    raise ValueError(f"line {row.line}: a second network begins; save each in a file of its own")
                if not rest or not all(x.isdecimal() and len(x) < 13 for x in rest[:2]):
                    raise ValueError(f"line {row.line}: *Vertices needs the number of vertices")
                # In a network of two modes, a matrix's columns are the second.
                nodes, first_column = checked_count(int(rest[0])), int(rest[1]) if rest[1:] else 0
            elif section not in (*_BOTH_WAYS, *_VALUES, "*network"):
                raise ValueError(f"line {row.line}: the section {head[:40]} cannot be read")
        elif section == "*vertices":
            if not rest and (not head.isdecimal() or int(head[:12]) != len(labels) + 1):
                raise ValueError(f"line {row.line}: this is a partition or a vector. Name the network's own file")
            labels[number(head)] = rest[0] if rest else head
        elif section in _BOTH_WAYS and nodes is not None:
            if section == "*matrix":
                if len(row.fields) != nodes - first_column:
                    raise ValueError(f"line {row.line}: the matrix's row has {len(row.fields)} entries")
                matrix_row += 1
                head = str(matrix_row)
                rest = [str(first_column + i) for i, x in enumerate(row.fields, 1) if x.strip("-0.")]
            elif not section.endswith("list"):
                rest = rest[:1] or [""]
            src.extend([number(head.lstrip("-"))] * len(rest))
            dst.extend(number(x.lstrip("-")) for x in rest)
            both_ways.extend([_BOTH_WAYS[section]] * len(rest))
    if nodes is None:
        raise ValueError("there is no network, which begins with a line such as '*Vertices 34'")
    ids = as_ids([labels[i] for i in range(nodes)]) if len(set(labels.values())) == nodes else range(1, nodes + 1)
    return Edges(np.asarray(src), np.asarray(dst), ids, "Pajek", np.frombuffer(both_ways, bool))
