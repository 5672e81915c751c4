"""What the compiler knows of each node of a program, beyond its target and operands.

info(node).is_costly = True
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from torch import fx

from gnnopt.graph.structure import Side

Derives = Literal["ids", "size", ""]


@dataclass(eq=False)
class NodeInfo:
    value: Any = ...
    """The result's stand-in: a fake tensor, a size, a `SymbolicEdges`, a list of those, or None. `...` until set."""
    where: str = ""
    """The user's file and line."""
    effect: bool | None = None
    """Whether it must run, once and in order. None, as on a node that a pass made, counts as no."""
    branch: int | None = None
    """Which results it serves, if autograd can differentiate them separately. Branches are never fused or merged."""
    mark: Any = None
    """The call of a DGL reducer that made it."""
    frees_graph: bool = False
    """Of a gradient that the model takes: whether eager would refuse a second pass through the same operators."""
    is_spread: bool = False
    """Whether it is a scatter into so many more rows than it has ids that a graph would only slow it."""

    # Of inputs
    source: Any = None
    """The `Source` that fetches it from a call."""
    derives: Derives = ""
    """What it is to a recipe, if values that depend only on such inputs may be cached."""
    may_be_edited: bool = False
    """Whether eager would let the caller edit it in place between forward and backward."""
    is_volatile: bool = False
    """Whether an operator updates it in place without declaring so, as batch norm does its running statistics."""

    # Left by one pass for another
    touched: tuple[str, tuple[Side, ...]] | None = None
    """The name of a graph and its sides, if the rows that no edge touches there are already overwritten."""
    is_regrouped: bool = False
    """Whether reordering made this sum, which the user did not write."""
    in_kernel: bool = False
    """Whether a kernel computes this product, rather than a library."""
    is_dense: bool = False
    """Whether it belongs to a chain of work round products on nodes, which is fused apart from other work."""
    is_costly: bool = False
    """Whether it is too costly to compute again in each region that reads it."""
    is_unrolled: bool = False
    """Whether this region's small contractions are written out term by term."""

    # Of a sharded program
    needs_halo: bool = False
    """Whether it has to wait for other ranks' rows."""
    same_in_halo: int | None = None
    """The position of the operand that it equals on the halo's rows."""


class _Meta(dict[str, NodeInfo]):
    """fx's `node_copy` makes a shallow copy of `meta`, after which two nodes would otherwise share one record."""

    def __copy__(self) -> "_Meta":
        return _Meta(info=dataclasses.replace(self["info"]))


def info(node: fx.Node) -> NodeInfo:
    """The node's own record, to read or to edit."""
    try:
        return node.meta["info"]
    except KeyError:
        node.meta = _Meta(info=NodeInfo())
        return node.meta["info"]


def set_info(node: fx.Node, like: NodeInfo, **changes: Any) -> None:
    """Gives the node a copy of a record, with these fields changed."""
    node.meta = _Meta(info=dataclasses.replace(like, **changes))
