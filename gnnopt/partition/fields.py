"""Runs a model for some nodes alone, on their receptive field.

The program runs on a part of the graph, but what it derives from the graph, such as degrees and norms, is taken from
the whole. So the results equal the whole graph's, at the field's border too.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from gnnopt.compat.state import without_autocast
from gnnopt.errors import CaptureError
from gnnopt.graph.neighbourhoods import edges_of, node_ids
from gnnopt.graph.structure import Side, Structure, opposite
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.local import LocalOperator
from gnnopt.ir.lowering import streamed
from gnnopt.ir.program import Node, Program, calls, op_name, value
from gnnopt.ir.recursion import closure
from gnnopt.passes import optimise
from gnnopt.passes.fold import fold
from gnnopt.runtime.compiler import Compiler
from gnnopt.runtime.executable import Executable, Runnable
from gnnopt.runtime.module import compile, compiler_of
from gnnopt.runtime.proxies import original
from gnnopt.runtime.rewritten import Rewritten

_NODES = "nodes"
_local_programs: WeakKeyDictionary[Executable, "LocalProgram"] = WeakKeyDictionary()


def infer_nodes(model: nn.Module, nodes: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """`model(*args, **kwargs)[nodes]`, without gradients, computed on the nodes' receptive field alone.

    The depth is read from the captured model. Pass a compiled or quantised model so that it is captured only once.
    """
    if isinstance(model, Rewritten):
        compiler, model = model._compiler, model.model
    else:
        compiler, model = compiler_of(model) or compiler_of(compile(model)), original(model)
    with torch.no_grad():
        local, inputs = localise(compiler, model, args, kwargs)
        chosen = node_ids("nodes", nodes, local.num_nodes(inputs))
        if any(isinstance(x.target, LocalOperator) and x.target.reads_all_rows for x in local.program.graph.nodes):
            return local.run(inputs)[torch.from_numpy(chosen)]
        field = local.field(inputs, chosen)
        return local.run(local.cut(inputs, field))[torch.from_numpy(np.searchsorted(field.nodes, chosen))]


def localise(compiler: Compiler, model: nn.Module, args: Any, kwargs: Any) -> tuple["LocalProgram", list[Any]]:
    executable, call = compiler.whole(model.forward, tuple(args), kwargs)
    if executable not in _local_programs:
        _local_programs[executable] = LocalProgram(executable)
    local = _local_programs[executable]
    return local, [info(node).source(call) if node.users else None for node in local.placeholders]


class Field(NamedTuple):
    nodes: np.ndarray
    edges: dict[int, np.ndarray]
    """For each graph, by its position among the inputs. Ids are in order."""


class LocalProgram:
    def __init__(self, executable: Executable) -> None:
        self.program = program = executable.trace.program.copy()
        for node in [x for x in program.graph.nodes if calls(x, ops.held)]:
            # Rows are put together afresh, so how eager lays them out does not matter.
            node.replace_all_uses_with(node.args[0])
            program.graph.erase_node(node)
        self._backend, self._passes = executable.backend, executable.passes
        fold(program)
        self.placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        for node in self.placeholders:
            info(node).derives = ""
        self.depth = 0
        self.walks: set[tuple[int, Side]] = set()
        self.roles: dict[Node, Any] = {}
        """Whose rows a value has: the nodes', a graph's edges', or None if it is whole."""
        output: Node = program.graph.output_node()
        if len(output.args[0]) != 1:
            raise CaptureError("the model must return one tensor with a row for each node, and store no other")
        (result,) = output.args[0]
        closure([(result, 0, None)], lambda demand: self._demand(*demand))
        if not self.walks:
            raise CaptureError("the model's result does not depend on the graph's edges")
        self._runnable: dict[bool, Runnable] = {}

    def _refuse(self, node: Node, reason: str = "reads more than a node's neighbourhood") -> CaptureError:
        cure = "; call eval() first" if info(node).effect else ""
        return CaptureError(f"{info(node).where or 'the model'}: {op_name(node)} {reason}{cure}")

    def _walk(self, node: Node, graph: Node, side: Side, hops: int) -> tuple[Node, Side]:
        if graph.op != "placeholder" or value(graph).bipartite or value(graph).is_pooling:
            raise self._refuse(node, "runs on a graph that is bipartite, a pooling or built from features")
        self.walks.add((self.placeholders.index(graph), side))
        self.depth = max(self.depth, hops + 1)
        return graph, side

    def _demand(self, node: Node, hops: int, edges: tuple[Node, Side] | None) -> Iterator[tuple[Any, ...]]:
        """The value is needed for the nodes within `hops`; or, with `edges`, for their edges on that graph and side.

        Yields what that needs in turn.
        """
        self._assign(node, edges[0] if edges else _NODES)
        if node.op == "placeholder":
            return
        by_row: Sequence[Node]
        if isinstance(node.target, LocalOperator):
            by_row = [node.args[0], *(x for k, x in node.kwargs.items() if k not in ("graph", *node.target.shared))]
            if node.target.side:
                self._walk(node, node.kwargs["graph"], node.target.side, hops)
                yield node.args[0], hops + 1, None
        elif (operands := streamed(node)) is None or info(node).effect or calls(node, ops.edge_dropout):
            if not calls(node, ops.touched):
                raise self._refuse(node)
            by_row = [node.args[1]]
        else:
            by_row = operands
        if calls(node, *ops.GRAPH_OPS):
            graph, _, side = node.args[:3]
            if (edges is None) != calls(node, ops.to_nodes) or (edges and edges[0] is not graph):
                raise self._refuse(node)
            hops += edges is not None and edges[1] != side
            edges = None if calls(node, ops.to_edges) else self._walk(node, graph, side, hops)
        for x in node.all_input_nodes:
            if x in by_row:
                yield x, hops, edges
            elif x not in self.program.graphs:
                for whole in closure([x], "all_input_nodes") | {x}:
                    self._assign(whole, None)
                    if whole in self.program.graphs:
                        raise self._refuse(node)

    def _assign(self, node: Node, role: Any) -> None:
        if self.roles.setdefault(node, role) is not role:
            raise self._refuse(next(iter(node.users)))

    def num_nodes(self, inputs: list[Any]) -> int:
        return inputs[min(self.walks)[0]].counts["dst"]

    def field(self, inputs: list[Any], nodes: np.ndarray, *, induced: bool = False) -> Field:
        """The nodes that these depend on, with the edges that matter. If `induced`, only the edges among themselves."""
        reached = frontier = np.unique(nodes)
        found: dict[int, list[np.ndarray]] = {self.placeholders.index(x): [] for x in self.program.graphs if x.users}
        for _ in range(1 if induced else self.depth):
            neighbours = [frontier[:0]]
            for position, side in self.walks:
                ids = edges_of(inputs[position].adjacency(side), frontier)
                others = inputs[position].ends[opposite(side)][ids]
                found[position].append(ids[np.isin(others, reached)] if induced else ids)
                neighbours += [] if induced else [others]
            frontier = np.setdiff1d(np.concatenate(neighbours), reached)
            reached = np.union1d(reached, frontier)
        return Field(
            reached, {position: np.unique(np.concatenate([reached[:0], *ids])) for position, ids in found.items()}
        )

    def cut(self, inputs: list[Any], field: Field) -> list[Any]:
        parts = []
        for position, (node, x) in enumerate(zip(self.placeholders, inputs, strict=True)):
            if position in field.edges:
                src, dst = (np.searchsorted(field.nodes, ids[field.edges[position]]) for ids in x.ends.values())
                x = Structure(src, dst, len(field.nodes), len(field.nodes))
            elif role := self.roles.get(node):
                rows = field.nodes if role is _NODES else field.edges[self.placeholders.index(role)]
                x = x.index_select(0, torch.from_numpy(rows).to(x.device))
            parts.append(x)
        return parts

    def bind(self, program: Program, *, has_edges: bool) -> Runnable:
        return Runnable(optimise(program, set(self._passes) - (set() if has_edges else {"reorder"})), self._backend)

    def run(self, parts: list[Any]) -> Tensor:
        has_edges = all(x.num_edges for x in parts if isinstance(x, Structure))
        try:
            return self._run(parts, has_edges)
        except ops.Unsuited:
            return self._run(parts, False)

    def _run(self, parts: list[Any], may_reorder: bool) -> Tensor:
        with without_autocast():
            if may_reorder not in self._runnable:
                self._runnable[may_reorder] = self.bind(self.program, has_edges=may_reorder)
            return self._runnable[may_reorder].run(parts)[0]
