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


def node_domain(side: str, bipartite: bool) -> Domain:
    return Domain(side) if bipartite else Domain.NODE
