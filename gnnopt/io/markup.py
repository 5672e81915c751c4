"""GraphML, GEXF and GML.

networkx's GraphML reader drops nested graphs and edges that share an id, and refuses mixed directions. So the standard
XML parser lists the nodes and edges here.
"""

import io
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from gnnopt.io.edges import Edges
from gnnopt.io.ids import as_text
from gnnopt.io.text import Text, decoded

GML = re.compile(r'^[ \t]*(?:Creator "[^"\n]*" +)?graph\s*\[', re.MULTILINE)
_GML_ENTRY = re.compile(r'#.*|(?<![^\s\[\]"])([^\s\[\]"]++)\s*(\[|"(?:\\"(?!\s*[\n\]])|[^"])*+"|[^\s\[\]"]+)')
_ONE_WAY, _BOTH_WAYS = ("true", "1", "directed"), ("false", "0", "undirected", "mutual")


def read_xml(text: Text, name: str) -> Edges:
    """`name` is GraphML or GEXF, which differ here only in how they spell direction."""
    default, own = ("edgedefault", "directed") if name == "GraphML" else ("defaultedgetype", "type")
    declared, ends, both_ways, defaults, graphs, skipped = [], list[str | None](), [], list[str](), 0, 0
    # UTF-16 has become UTF-8 by now. The parser decodes any other encoding that is declared.
    content = re.sub(rb"(?i)\A\s*(<\?xml[^>]*utf[^>]*>)?", b"", text.whole(cost=6), count=1)
    try:
        for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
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
                declared.append(element.get("id"))
            elif tag == "edge" and defaults:
                ends += element.get("source"), element.get("target")
                if (direction := element.get(own, defaults[-1]).lower()) not in _ONE_WAY + _BOTH_WAYS:
                    raise ValueError(f"an edge has the direction {direction[:40]!r}")
                both_ways.append(direction in _BOTH_WAYS)
    except (ElementTree.ParseError, LookupError) as error:
        cure = ". Text that declares no other encoding must be UTF-8" * ("invalid token" in str(error))
        raise ValueError(f"this is not valid {name}: {error}{cure}") from error
    if graphs != 1:
        raise ValueError(f"it holds {graphs} graphs" + "; save each in a file of its own" * bool(graphs))
    nodes, ids = pd.factorize(np.array(declared + ends, "O"))
    if (nodes < 0).any():
        raise ValueError("a node has no id" if None in declared else "an edge has no source or target")
    return Edges(nodes[len(declared) :: 2], nodes[len(declared) + 1 :: 2], ids, name, np.array(both_ways, bool))


def _structure_only(entry: re.Match[str]) -> str:
    """A key and its value as networkx takes them. It refuses many attributes, and parallel edges unless declared."""
    key, value, lines = entry[1], entry[2], "\n" * entry[0].count("\n")
    if value == "[":
        return f"{key if key in ('graph', 'node', 'edge') else 'other'} [{' multigraph 1' * (key == 'graph')} {lines}"
    value = {"true": "1", "false": "0"}.get(value.strip('"').lower(), value) if key == "directed" else value
    if key in ("label", "name") and not value.lstrip("-").isdecimal():
        value = '"' + re.sub(r"\s*\n\s*", " ", value.removeprefix('"').removesuffix('"')).replace('\\"', "&quot;") + '"'
    return f"{key} {value} {lines}" if key in ("id", "source", "target", "directed", "label", "name") else lines


def read_gml(text: Text) -> Edges:
    import networkx as nx

    try:
        graph = nx.parse_gml(_GML_ENTRY.sub(_structure_only, decoded(text.whole(cost=30))), label=None)
    except (nx.NetworkXError, RecursionError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"this is not valid GML: {str(error)[:200]}") from error
    numbers = {node: i for i, node in enumerate(graph)}
    ends = np.array([(numbers[a], numbers[b]) for a, b in graph.edges()], np.int32).reshape(-1, 2)
    ids = list(graph)
    for key in ("name", "label"):
        labels = [label for _, label in graph.nodes(data=key) if isinstance(label, str | int)]
        ids = labels if len(set(labels)) == len(graph) else ids
    are_numbers = all(isinstance(x, int) and abs(x) < 2**63 for x in ids)
    names = np.array(ids, np.int64) if are_numbers else as_text(list(map(str, ids)))
    return Edges(ends[:, 0], ends[:, 1], names, "GML", not graph.is_directed())
