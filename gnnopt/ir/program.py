"""A captured forward pass: a functional fx graph whose values carry a fake tensor with symbolic row counts."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gnnopt.compat.fakes import FakeTensorMode, symbolic_shape_rules
from gnnopt.compat.operators import schema_of
from gnnopt.compat.symbols import expr_of
from gnnopt.graph.structure import KEYS, Side
from gnnopt.ir import ops, statistics
from gnnopt.ir.domain import Domain, node_domain
from gnnopt.ir.info import NodeInfo, info, set_info
from gnnopt.ir.recursion import closure
from gnnopt.ir.rewrites import Rewrite, RewriteKind

# Annotated loosely because fx types every argument as a union of all that an argument can be.
Node = Any
Probe = Callable[[Node], Any]
"""The value, on the first call, of a node that graphs, ids and sizes decide."""


@dataclass(frozen=True, eq=False)
class SymbolicEdges:
    """A graph of which only the counts are known."""

    counts: dict[str, Any]
    num_edges: Any
    bipartite: bool
    is_pooling: bool = False
    """Whether its edges are the members of groups, such as the nodes of a batch's graphs."""
    is_table: bool = False
    """Whether it is a pooling whose groups are the rows of a table that is only looked up."""

    def index(self, side: Side, device: torch.device) -> Tensor:
        return torch.empty(self.num_edges, dtype=torch.int64, device=device)

    def degree(self, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(self.counts[side], dtype=dtype, device=device)

    def touched_rows(self, sides: tuple[Side, ...], device: torch.device) -> None:
        return None

    @cached_property
    def sizes(self) -> dict[Domain, Any]:
        nodes = {node_domain(side, self.bipartite): count for side, count in self.counts.items()}
        return {Domain.EDGE: self.num_edges, **nodes}

    def is_looked_up(self, side: str) -> bool:
        """Whether the rows on that side are a table's. Their number is no sign that another value has them too."""
        return self.is_table or side in KEYS


class Rows(NamedTuple):
    """The graph and the domain that a value's first dimension runs over."""

    graph: Node
    domain: Domain

    @property
    def are_edges(self) -> bool:
        """To the user: a pooling's edges are nodes."""
        return self.domain is Domain.EDGE and not value(self.graph).is_pooling


def value(node: Node) -> Any:
    return info(node).value


def is_tensor(arg: object) -> bool:
    return isinstance(arg, fx.Node) and isinstance(info(arg).value, Tensor)


def calls(arg: object, *targets: object) -> bool:
    return isinstance(arg, fx.Node) and arg.op == "call_function" and arg.target in targets


def has_effect(node: Node) -> bool:
    """Whether the node must run, once and in order: it draws random numbers, writes state or calls user code."""
    return bool(info(node).effect)


def extent(size: Any) -> Any:
    """A size as an int or a sympy expression, which can be compared without adding a guard."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(expr) if (expr := expr_of(size)).is_number else expr


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(extent(size) for size in value(node).shape)


def is_static(sizes: tuple[Any, ...]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    defaults = _defaults(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


@cache
def _defaults(target: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema_of(target).arguments}


def rows_at(graph: Node, side: Side | None) -> Rows:
    return Rows(graph, node_domain(side, value(graph).bipartite) if side else Domain.EDGE)


def declared_rows(node: Node) -> Rows | None:
    """The rows of an operator that names its graph. Counts alone cannot tell, since graphs may share them."""
    if calls(node, ops.to_edges, ops.edge_softmax):
        return rows_at(node.args[0], None)
    if calls(node, ops.degree, ops.per_degree, ops.filled):
        return rows_at(*node.args[:2])
    return rows_at(node.args[0], node.args[2]) if calls(node, ops.to_nodes) else None


def op_name(node: Node) -> str:
    return getattr(node.target, "__name__", type(node.target).__name__).split(".")[0]


@dataclass
class Program:
    graph: fx.Graph
    fake_mode: FakeTensorMode
    recipes: Any
    """The `Recipes` of its trace."""
    rewrites: list[Rewrite] = field(default_factory=list)
    floating: list[tuple[str, str, str]] = field(default_factory=list)
    """After quantising: the name, reason and source line of each product that stays in floating point."""
    carried: list[int] = field(default_factory=list)
    """The slots, in a call, of the tensors that earlier plans made."""
    passed_on: int = 0
    """The most numbers for each edge in a value that takes a product in a kernel, and so may be stored."""
    may_not_suit: bool = False
    """Whether a rewrite rests on something that each run checks, by raising `Unsuited`."""
    _where: str = ""
    _branch: int | None = None

    def __post_init__(self) -> None:
        self.list_graphs()

    def list_graphs(self) -> None:
        graphs = [node for node in self.graph.nodes if type(info(node).value) is SymbolicEdges]
        graphs = [x for x in graphs if not x.users or not all(calls(user, ops.with_keys) for user in x.users)]
        self.graphs = sorted(graphs, key=lambda x: (value(x).is_pooling, value(x).is_table, len(value(x).counts) == 2))

    def copy(self) -> "Program":
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return Program(graph, self.fake_mode, self.recipes, copy.copy(self.rewrites), self.floating, self.carried)

    def rows(self, node: Node, *, is_made: bool = False) -> Rows | None:
        """Which rows a value has, if its first dimension is a graph's count and the others are fixed.

        With `is_made`, only the graphs that exist before the value are considered.
        """
        if not is_tensor(node) or not (sizes := shape(node)) or not is_static(sizes[1:]):
            return None
        if own := declared_rows(node):
            return own
        if calls(node, statistics.moments):
            return None
        for graph in (x for x in self.graphs if not is_made or x < node):
            for domain, size in value(graph).sizes.items():
                is_equal = type(length := extent(size)) is type(sizes[0]) and length == sizes[0]
                if is_equal and (domain is Domain.EDGE or not value(graph).is_looked_up(domain.value)):
                    return Rows(graph, domain)
        return None

    def domain(self, node: Node) -> Domain:
        rows = self.rows(node)
        return rows.domain if rows else Domain.NONE

    @contextmanager
    def replacing(self, node: Node) -> Iterator[None]:
        """Emit before `node`, and credit its source line."""
        self._where, self._branch = info(node).where, info(node).branch
        with self.graph.inserting_before(node):
            yield

    def emit(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        set_info(node, NodeInfo(self.evaluate(node), self._where, branch=self._branch))
        return node

    def emit_as(self, result: Any, target: Callable[..., Any], *args: Any) -> Node:
        """For an operator that has no shape rule."""
        node = self.graph.call_function(target, args)
        set_info(node, NodeInfo(result, self._where))
        return node

    def note_rewrite(self, stage: str, rule: str, node: Node, kind: RewriteKind = RewriteKind.OTHER) -> None:
        """For `explain`, which credits it to the source line of `node`."""
        self.rewrites.append(Rewrite(stage, rule, info(node).where, kind))

    def new_size(self, example: int) -> Any:
        """A number of rows that only a run decides."""
        symbols: Any = self.fake_mode.shape_env
        return symbols.at_least_two(f"rows{len(symbols.var_to_range)}", max(example, 2))

    def stand_in(self, sizes: Iterable[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        with self.fake_mode:
            return torch.empty(tuple(sizes), dtype=dtype, device=device)

    def emit_graph(self, edges: SymbolicEdges, *args: Any, maker: Callable[..., Any] = ops.make_graph) -> Node:
        node = self.emit_as(edges, maker, *args)
        self.list_graphs()
        return node

    def evaluate(self, node: Node) -> Any:
        """Run a node on its arguments' fake values."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
        with self.fake_mode, torch.no_grad(), symbolic_shape_rules():
            return node.target(*args, **kwargs)

    def prune(self) -> None:
        """Merge equal nodes and remove unused ones."""
        seen: dict[Hashable, Node] = {}
        for node in list(self.graph.nodes):
            if (key := merge_key(node)) and (first := seen.setdefault(key, node)) is not node:
                node.replace_all_uses_with(first)
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and not has_effect(node):
                self.graph.erase_node(node)
        self.list_graphs()


def merge_key(node: Node) -> Hashable:
    """Equal for nodes that compute the same; None for one that must stay itself."""
    # Two results that the caller receives stay two tensors, since the caller may edit one.
    if node.op != "call_function" or has_effect(node) or any(user.op == "output" for user in node.users):
        return None
    # repr tells 1 from 1.0 and True, and names each node uniquely.
    branch = info(node).branch if is_tensor(node) and value(node).is_floating_point() else None
    return node.target, repr((node.args, node.kwargs)), branch


def sort_nodes(graph: fx.Graph) -> None:
    """Drop dead nodes and restore a valid order, as close to the present one as possible, with effects in sequence."""
    import networkx as nx  # It takes a tenth of a second, and a stored plan needs none of it.

    # Inputs are written back last, so that a program which stops half-way has not changed them.
    # A graph is made as early as can be, since only what follows it can be fused on it.
    early = closure(
        made := [x for x in graph.nodes if isinstance(info(x).value, SymbolicEdges)], "all_input_nodes"
    ) | set(made)
    position = {
        node: (
            calls(node, torch.ops.aten.copy_.default) and has_effect(node),
            node.op != "placeholder",
            node not in early,
            i,
        )
        for i, node in enumerate(graph.nodes)
    }
    order = nx.DiGraph((x, node) for node in position for x in node.all_input_nodes)
    output = graph.output_node()
    fixed = [node for node in position if node.op == "placeholder" or has_effect(node)]
    nx.add_path(order, [*fixed, output])
    live = nx.ancestors(order, output)
    ordered = list(nx.lexicographical_topological_sort(order, key=position.__getitem__))
    for node in reversed(ordered):
        if node not in live and node is not output:
            graph.erase_node(node)
    for node in filter(live.__contains__, ordered):
        output.prepend(node)
