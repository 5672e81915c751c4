"""What the rows of a value stand for."""

from enum import Enum


class Domain(Enum):
    NONE = "none"
    """No rows: parameters and other values that all rows share."""
    NODE = "node"
    """The nodes of a graph whose sources and destinations are one set."""
    SRC = "src"
    DST = "dst"
    EDGE = "edge"
    KEY1 = "key1"
    """The rows of a table that each edge names, such as the edge types."""
    KEY2 = "key2"
    KEY3 = "key3"


def node_domain(side: str, bipartite: bool) -> Domain:
    return Domain(side) if bipartite or side not in ("src", "dst") else Domain.NODE
