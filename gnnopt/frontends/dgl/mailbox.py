"""Reducers written over the mailbox.

The reducer runs once, on tensors of shape [nodes, degree, ...] with a symbolic degree. Afterwards each such value is
rewritten as [edges, ...], a reduction over the degree as `to_nodes`, and a number made from it as a table by degree.

    (box.softmax(1) * box).sum(1) / box.shape[1]
    ->  to_nodes(edge_softmax(m) * m, "sum") / per_degree(lambda degree: degree)
"""

import operator
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx

from gnnopt.capture.interpreter.signals import Site, Unsupported
from gnnopt.capture.problems import InReducer
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.sizes import formula
from gnnopt.capture.tracer import Tracer
from gnnopt.compat import operators as private
from gnnopt.compat.operators import overload_name, schema_of
from gnnopt.compat.symbols import expr_of
from gnnopt.graph.interface import Interface
from gnnopt.graph.messages import Lazy, per_node
from gnnopt.graph.schema import Relation
from gnnopt.graph.structure import Side
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, arguments, calls, extent, is_static, is_tensor, op_name, shape, value
from gnnopt.ir.registry import Role, entry_of, has_role
from gnnopt.ir.rowwise import is_pointwise, row_operands

aten = torch.ops.aten

_SPREADS = (aten.var.correction, aten.std.correction)


class Reducer(NamedTuple):
    """Marks the nodes that one call of a reducer made."""

    graph: Node
    side: Side
    degree: Any
    site: Site | None


def reduce_over_mailbox(
    tracer: Tracer, graph: Interface, relation: Relation, function: Any, messages: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A reducer that cannot be compiled runs eagerly by itself, on messages that are."""
    args = graph, relation.name, function, dict(messages)

    def follow(*_: Any) -> dict[str, Tensor]:
        return tracer.run(partial(_trace_reducer, tracer.recorder, graph, relation, function, args[3]), (), {})

    with tracer.recorder.suspended():
        return tracer.to_host(tracer.attempt(_reduce_eagerly, args, {}, follow))


def _reduce_eagerly(graph: Any, etype: Any, function: Any, messages: dict[str, Tensor]) -> dict[str, Tensor]:
    graph, keys = graph[etype].local_var(), {}
    graph.edata.update(messages)

    def reduce(nodes: Any) -> Any:
        keys.update(dict.fromkeys(results := function(nodes)))
        return results

    graph.update_all(lambda edges: {key: edges.data[key] for key in messages}, reduce)
    return {key: graph.dstdata[key] for key in keys}


def _trace_reducer(
    recorder: Recorder, graph: Interface, relation: Relation, function: Any, messages: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    edges, side, degree = relation.edges, relation.side("dst"), recorder.sizes.new_degree()
    mailbox = Lazy(messages, lambda e: recorder.call_on_graph(ops.mailbox, edges, e, side, degree))
    # Eager never runs the reducer on a node with no edge, so no such node may give it a NaN to differentiate.
    data = Lazy(graph._node_frames[relation.dst].scoped(), lambda x: recorder.call(ops.touched, edges, x, (side,)))
    with recorder.marking(Reducer(recorder.node(edges), side, extent(degree), recorder.vm.site)):
        results = function(graph._node_batch(relation.dst, data, mailbox=mailbox))
    empty = graph._ids(ops.degree, relation, "dst") == 0
    if any(extent(degree) in map(extent, x.shape) for x in results.values()):
        raise Unsupported(InReducer("the reducer's result has a size that depends on the mailbox's"))
    return {key: x.masked_fill(per_node(empty, x), 0) for key, x in results.items()}


def rewrite_mailboxes(program: Program) -> None:
    forms: dict[Node, Any] = {}
    marked = [node for node in program.graph.nodes if info(node).mark]
    for node in marked:
        with program.replacing(node):
            _Rewriter(program, node, forms).rewrite()
    program.prune()


def check_reducers(program: Program) -> None:
    """Eager hands a reducer the nodes of one degree at a time, so it means the same on all only if it is row-wise."""
    for node in program.graph.nodes:
        if (reducer := info(node).mark) and is_tensor(node) and not calls(node, ops.touched):
            sized = [x for x in node.all_input_nodes if not is_tensor(x) and x is not reducer.graph]
            has_rows = any(is_tensor(x) and not is_static(shape(x)) for x in node.all_input_nodes)
            is_rowwise = row_operands(node) or calls(node, aten.dropout.default, ops.edge_dropout, operator.getitem)
            if has_rows and (sized or not is_rowwise):
                reason = f"the reducer's {op_name(node)} mixes the nodes of a mailbox"
                raise Unsupported(InReducer(reason, info(node).where), reducer.site)


class _Rewriter:
    """`forms` holds the edge value of each node that has a degree axis."""

    def __init__(self, program: Program, node: Node, forms: dict[Node, Any]) -> None:
        self.program, self.node, self.forms, self.emit = program, node, forms, program.emit
        self.graph, self.side, self.degree, self.site = info(node).mark
        self.nodes = extent(value(self.graph).counts[self.side])

    def refuse(self) -> NoReturn:
        reason = f"the reducer's {op_name(self.node)} over the mailbox depends on edge order or cannot be compiled"
        raise Unsupported(InReducer(reason, info(self.node).where), self.site)

    def _mentions_degree(self, size: Any) -> bool:
        return self.degree in getattr(size, "free_symbols", ())

    def _is_scalar(self, x: Node) -> bool:
        return isinstance(value(x), torch.SymInt | torch.SymFloat) and self._mentions_degree(expr_of(value(x)))

    def rewrite(self) -> None:
        node, forms = self.node, self.forms
        if calls(node, ops.mailbox):
            forms[node] = node.args[1]
        elif calls(node, operator.getitem) and node.args[0] in forms:
            self._item(forms[node.args[0]], node.args[1])
        elif is_tensor(node) and any(map(self._mentions_degree, shape(node))):
            if shape(node)[:2] != (self.nodes, self.degree) or not is_static(shape(node)[2:]):
                self.refuse()
            forms[node] = self._on_edges()
        elif any(x in forms for x in node.all_input_nodes):
            self._reduction()
        elif any(map(self._is_scalar, node.all_input_nodes)):
            if not is_pointwise(node) or shape(node)[:1] != (self.nodes,):
                self.refuse()
            node.replace_all_uses_with(self._pointwise(lambda x: x, lambda x: x, len(shape(node))))

    def _item(self, whole: Any, position: int) -> None:
        if not isinstance(whole, list):
            self.forms[self.node] = self.emit(operator.getitem, whole, position)
        elif position < len(whole):
            self.node.replace_all_uses_with(whole[position])
        elif self.node.users:
            self.refuse()

    def _gathered(self, x: Node) -> Node:
        return self.emit(ops.to_edges, self.graph, x, self.side)

    def _reduced(self, e: Node, reduce: str) -> Node:
        return self.emit(ops.to_nodes, self.graph, e, self.side, reduce)

    def _table(self, expr: Any, rank: int) -> Node:
        result = value(self.node)
        dtype = result.dtype if result.is_floating_point() else torch.get_default_dtype()
        if expr.free_symbols != {self.degree} or not (result.is_floating_point() or result.dtype == torch.bool):
            self.refuse()
        table = self.emit(ops.per_degree, self.graph, self.side, formula(expr, (self.degree,)), dtype, result.device)
        return self.emit(ops.reshape_rows, table, (1,) * (rank - 1))

    def _pointwise(self, tensor: Any, from_nodes: Any, rank: int) -> Node:
        def operand(x: Node) -> Node:
            return from_nodes(self._table(expr_of(value(x)), rank)) if self._is_scalar(x) else tensor(x)

        target = self.node.target
        if any(map(self._is_scalar, self.node.all_input_nodes)):
            # The number is now a tensor, and the packet picks the overload for that.
            name = {"Scalar": "Tensor", "Tensor_Scalar": "Tensor_Tensor", "default": "Tensor"}.get(
                overload_name(target)
            )
            target = getattr(target.overloadpacket, name or overload_name(target), None) or self.refuse()
        args, kwargs = fx.map_arg((self.node.args, self.node.kwargs), operand)
        return self.emit(target, *args, **kwargs)

    def _edge_operand(self, x: Node) -> Node:
        """An operand that is broadcast against [nodes, degree, ...]."""
        if x in self.forms or not is_tensor(x):
            return self.forms.get(x, x)
        sizes, rank = shape(x), len(shape(self.node))
        leading = sizes[: max(len(sizes) - rank + 2, 0)]
        if leading == (self.nodes, 1):
            return self._gathered(self.emit(ops.reshape_rows, x, sizes[2:]))
        if any(size != 1 for size in leading):
            self.refuse()
        return self.emit(aten.reshape.default, x, sizes[len(leading) :]) if leading else x

    def _on_edges(self) -> Node:
        node, emit, row = self.node, self.emit, shape(self.node)[2:]
        first, packet = node.all_input_nodes[0], getattr(node.target, "overloadpacket", None)
        if is_pointwise(node):
            return self._pointwise(self._edge_operand, self._gathered, len(row) + 1)
        if packet is aten.expand and len(shape(first)) == len(shape(node)):
            return emit(ops.expand_rows, self._edge_operand(first), row)
        if not all(
            x in self.forms or (is_tensor(x) and is_static(shape(x)))
            for x in node.all_input_nodes[: 1 if has_role(node, Role.RESHAPE) else None]
        ):
            self.refuse()
        if has_role(node, Role.RESHAPE):
            return emit(ops.reshape_rows, self.forms[first], row)
        if packet is aten.slice and shape(first) == shape(node):
            return self.forms[first]
        if packet in (private.softmax, aten.softmax) and node.args[1] % len(shape(node)) == 1:
            return emit(ops.edge_softmax, self.graph, self.forms[first], self.side)
        result = self._shifted(len(shape(node if packet is aten.stack else first)))
        if not row_operands(result) and packet is not aten.dropout:
            self.refuse()
        return result

    def _shifted(self, rank: int) -> Node:
        """The same operator on edge values, which have one axis fewer."""

        def shift(dim: Any) -> Any:
            if isinstance(dim, list | tuple):
                return [0, *map(shift, dim[2:])] if list(dim[:2]) == [0, 1] and len(dim) == rank else [*map(shift, dim)]
            return dim % rank - 1 if dim is not None and dim % rank > 1 else self.refuse()

        if not schema_of(self.node.target):
            self.refuse()
        given = {k: shift(x) if k in ("dim", "dims", "dim0", "dim1") else x for k, x in arguments(self.node).items()}
        given = dict(fx.map_arg(given, lambda x: self.forms.get(x, x)))
        named = {x.name: given.pop(x.name) for x in schema_of(self.node.target).arguments if x.kwarg_only}
        return self.emit(self.node.target, *given.values(), **{k: x for k, x in named.items() if k in self.node.kwargs})

    def _reduction(self) -> None:
        node, emit = self.node, self.emit
        first = node.all_input_nodes[0]
        if first not in self.forms or not schema_of(node.target):
            self.refuse()
        e, rank, given = self.forms[first], len(shape(first)), arguments(node)
        if has_role(node, Role.SPLIT):
            self.forms[node] = self._shifted(rank)
            return
        dims = given.get("dim") or self.refuse()
        dims = sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims))
        if dims[0] != 1 or given.get("dtype") not in (None, value(first).dtype) or not value(e).is_floating_point():
            self.refuse()
        if reduce := entry_of(node.target).reduces:
            if dims[1:] and reduce not in ("sum", "mean"):
                self.refuse()
            result = self._reduced(emit(node.target, e, [dim - 1 for dim in dims[1:]]) if dims[1:] else e, reduce)
        elif dims[1:]:
            self.refuse()
        elif calls(node, aten.max.dim, aten.min.dim):
            result = self._reduced(e, f"first_{op_name(node)}")
        elif node.target in _SPREADS:
            result = self._spread(e, 1 if given["correction"] is None else given["correction"])
        elif calls(node, aten.logsumexp.default):
            top = self._reduced(emit(aten.detach.default, e), "amax")
            top = emit(aten.masked_fill.Scalar, top, emit(aten.isinf.default, top), 0)
            total = self._reduced(emit(aten.exp.default, emit(aten.sub.Tensor, e, self._gathered(top))), "sum")
            result = emit(aten.add.Tensor, emit(aten.log.default, self._safe(total)), top)
        else:
            self.refuse()
        sizes = tuple(map(extent, (value(node) if is_tensor(node) else value(node)[0]).shape))
        result = emit(ops.reshape_rows, self._safe(result), sizes[1:])
        if is_tensor(node):
            node.replace_all_uses_with(result)
        else:
            self.forms[node] = [result]

    def _safe(self, x: Node) -> Node:
        return self.emit(ops.touched, self.graph, x, (self.side,))

    def _spread(self, e: Node, correction: float) -> Node:
        emit = self.emit
        centred = emit(aten.sub.Tensor, e, self._gathered(self._reduced(e, "mean")))
        squares = self._safe(self._reduced(emit(aten.mul.Tensor, centred, centred), "sum"))
        count = emit(aten.clamp.default, self._table(self.degree - correction, len(shape(e))), 0)
        variance = emit(aten.div.Tensor, squares, self._safe(count))
        if calls(self.node, aten.var.correction):
            return variance
        # torch gives a zero deviation a zero gradient.
        flat = emit(aten.eq.Scalar, variance, 0)
        root = emit(aten.sqrt.default, emit(aten.masked_fill.Scalar, variance, flat, 1))
        return emit(aten.masked_fill.Scalar, root, flat, 0)
