"""GraphML, GEXF and GML.

networkx's GraphML reader drops nested graphs and edges that share an id, and refuses mixed directions. So the standard
XML parser lists the nodes and edges here.
"""

import array
import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np

from gnnopt.io.edges import Edges
from gnnopt.io.text import BLOCK, Text

GML = re.compile(r"^[ \t]*graph\s*\[", re.MULTILINE)
_DIRECTIONS = {
    "true": False,
    "1": False,
    "directed": False,
    "false": True,
    "0": True,
    "undirected": True,
    "mutual": True,
}
"""Whether each word means both ways."""


def _events(content: str) -> Iterator[Any]:
    parser: Any = ElementTree.XMLPullParser(("start", "end"))
    for start in range(0, len(content), BLOCK):
        parser.feed(content[start : start + BLOCK])
        yield from parser.read_events()
    parser.close()
    yield from parser.read_events()


def read_xml(text: Text, name: str) -> Edges:
    """`name` is GraphML or GEXF, which differ here only in how they spell direction."""
    default, own = ("edgedefault", "directed") if name == "GraphML" else ("defaultedgetype", "type")
    declared: dict[str, None] = {}
    src, dst, both_ways, defaults, graphs, skipped = [], [], array.array("B"), list[str](), 0, 0
    try:
        for event, element in _events(text.whole(cost=6).lstrip()):
            tag = element.tag.rpartition("}")[2]
            # What a program keeps in `data` is its own, whatever its tags are.
            if skipped or tag == "data":
                skipped += 1 if event == "start" else -1
            elif event == "end":
                if tag == "graph":
                    defaults.pop()
                element.clear()
            elif tag == "graph":
                graphs += not defaults
                defaults.append(element.get(default, defaults[-1] if defaults else "undirected"))
            elif tag == "hyperedge":
                raise ValueError("it has a hyperedge, which is no edge between two nodes")
            elif tag == "node" and defaults:
                if (node := element.get("id")) is None:
                    raise ValueError("a node has no id")
                declared[node] = None
            elif tag == "edge" and defaults:
                src.append(element.get("source"))
                dst.append(element.get("target"))
                if src[-1] is None or dst[-1] is None:
                    raise ValueError("an edge has no source or target")
                if (direction := element.get(own, defaults[-1]).lower()) not in _DIRECTIONS:
                    raise ValueError(f"an edge has the direction {direction[:40]!r}")
                both_ways.append(_DIRECTIONS[direction])
    except ElementTree.ParseError as error:
        raise ValueError(f"this is not valid {name}: {error}") from error
    if graphs != 1:
        raise ValueError(f"it holds {graphs} graphs" + "; save each in a file of its own" * bool(graphs))
    numbers = {node: i for i, node in enumerate(declared)}
    pairs = (numbers.setdefault(node, len(numbers)) for pair in zip(src, dst, strict=True) for node in pair)
    ends = np.fromiter(pairs, np.int32, 2 * len(src))
    return Edges(ends[0::2], ends[1::2], np.array(list(numbers), object), name, np.frombuffer(both_ways, bool))


def read_gml(text: Text) -> Edges:
    import networkx as nx

    # Few programs declare the parallel edges that they write, and networkx refuses those otherwise.
    content = GML.sub(r"\g<0> multigraph 1 ", text.whole(cost=30), 1)
    try:
        graph = nx.parse_gml(content, label=None)
    except (nx.NetworkXError, RecursionError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"this is not valid GML: {str(error)[:200]}") from error
    numbers = {node: i for i, node in enumerate(graph)}
    ends = np.array([(numbers[a], numbers[b]) for a, b in graph.edges()], np.int32).reshape(-1, 2)
    ids = list(graph)
    for key in ("name", "label"):
        labels = [label for _, label in graph.nodes(data=key) if isinstance(label, str | int)]
        ids = labels if len(set(labels)) == len(graph) else ids
    are_numbers = all(isinstance(x, int) and abs(x) < 2**63 for x in ids)
    return Edges(
        ends[:, 0], ends[:, 1], np.array(ids, np.int64 if are_numbers else object), "GML", not graph.is_directed()
    )
