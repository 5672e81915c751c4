"""Skips padding: work on a padded batch runs on its real rows, and attention within each graph on their pairs.

    dense = zeros(B * L, w); dense[places] = x                     y = linear(x)
    out = attention(linear(dense.view(B, L, w)), mask)       ->    out = a softmax over the pairs within each graph
    out.view(B * L, w)[places]

A padded value is followed as real rows beside a small tensor of the same form, for made-up sizes, which holds the
number `place * width + column` of each element. Any rearrangement is simply run on that.
"""

import math
import operator
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from gnnopt.compat import operators as private
from gnnopt.compat.symbols import example_of
from gnnopt.ir import ops, padding
from gnnopt.ir.program import (
    Node,
    Probe,
    Program,
    SymbolicEdges,
    arguments,
    calls,
    extent,
    has_effect,
    is_static,
    is_tensor,
    shape,
    sort_nodes,
    value,
)
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.rowwise import is_pointwise

aten = torch.ops.aten

_REARRANGES = (
    *(aten.reshape.default, aten.transpose.int, aten.permute.default, aten.select.int, aten.slice.Tensor),
    *(aten.clone.default, aten.alias.default, ops.reshape_rows, ops.rows_first),
)
_MAX_SHARE = 0.4
"""Of the padded pairs that are real. With more, torch's blocked attention is faster than a walk over edges."""
_MAX_ELEMENTS = 2**23


class _Padded(NamedTuple):
    rows: Node
    """[real rows, width]"""
    filled: Node
    """The place of each."""
    numbers: Tensor


class _NotFollowed(Exception):
    """The operator mixes places, or is not known not to."""


def skip_padding(program: Program, probe: Probe) -> None:
    nodes = list(program.graph.nodes)
    if not any(calls(x, ops.on_copy) and x.args[0] is aten.index_put_.default for x in nodes):
        return
    follower, taken = _Follower(program, probe), {}
    for node in nodes:
        with program.replacing(node):
            try:
                if calls(node, ops.lookup) and node.args[1] in follower.padded:
                    taken[node] = follower.taken(node)
                elif node.op == "call_function" and not has_effect(node) and (found := follower.follow(node)):
                    follower.padded[node] = found
            except (_NotFollowed, ops.Unsuited):
                continue
        if node in taken:
            node.replace_all_uses_with(taken[node])
            program.note_rewrite("reorder", "only the real rows of a padded batch", node, RewriteKind.PADDING_SKIPPED)
    program.may_not_suit |= bool(taken)
    sort_nodes(program.graph)
    program.prune()


class _Follower:
    def __init__(self, program: Program, probe: Probe) -> None:
        self.program, self.probe, self.emit = program, probe, program.emit
        self.derived = program.recipes.of(list(program.graph.nodes), {})
        self.padded: dict[Node, _Padded] = {}
        self._small: dict[sympy.Symbol, int] = {}
        self._graphs: dict[Any, Node] = {}

    def small(self, size: Any) -> int:
        """Each symbol stands for another prime."""
        if isinstance(size := extent(size), int):
            return size
        for symbol in sorted(size.free_symbols - self._small.keys(), key=str):
            self._small[symbol] = sympy.prime(2 + len(self._small))
        return int(size.subs(self._small))

    def follow(self, node: Node) -> _Padded | None:
        if calls(node, ops.on_copy) and node.args[0] is aten.index_put_.default:
            return self._filled(node)
        if not (operands := [x for x in node.all_input_nodes if x in self.padded]):
            return None
        first = self.padded[operands[0]]
        if any(self.padded[x].filled is not first.filled for x in operands):
            raise _NotFollowed
        if calls(node, operator.getitem):
            return first if node.args[1] == 0 else None
        if calls(node, *_REARRANGES) or has_role(node, Role.RESHAPE):
            return self._rearranged(node, first)
        return self._attention(node) if calls(node, private.attention_on_cpu.default) else self._by_row(node, operands)

    def _filled(self, node: Node) -> _Padded | None:
        _, _, (places, *others), x, *accumulates = node.args
        is_plain = not others and not any(accumulates) and self.derived.get(places) and len(shape(node)) == 2
        if not is_plain or value(places).dtype != torch.int64 or not self.program.rows(x):
            return None
        count, width = self.small(shape(node)[0]), shape(node)[1]
        if shape(x) != (*shape(places), width) or not value(x).is_floating_point() or count * width > _MAX_ELEMENTS:
            return None
        return _Padded(x, places, torch.arange(count * width, device="cpu").view(count, width))

    def _rearranged(self, node: Node, x: _Padded) -> _Padded:
        if calls(node, aten.reshape.default) or has_role(node, Role.RESHAPE):
            return x._replace(numbers=x.numbers.reshape([self.small(size) for size in shape(node)]))
        if calls(node, aten.select.int, aten.slice.Tensor):
            # A choice among places is right for the made-up sizes only, unless it drops spare places at the end.
            axis = arguments(node)["dim"] % x.numbers.dim()
            places = x.numbers // shape(x.rows)[1]
            drops_end = (
                calls(node, aten.slice.Tensor) and calls(node.args[0], ops.on_copy) and node.args[2] in (0, None)
            )
            if not (drops_end and arguments(node)["step"] == 1) and (
                len(node.all_input_nodes) > 1 or (places != places.narrow(axis, 0, 1)).any()
            ):
                raise _NotFollowed
        if any(is_tensor(y) for y in node.all_input_nodes[1:]):
            raise _NotFollowed
        args, kwargs = fx.map_arg((node.args[1:], node.kwargs), lambda size: self.small(value(size)))
        return x._replace(numbers=node.target(x.numbers, *args, **kwargs))

    def _columns(self, x: _Padded, numbers: Tensor) -> tuple[Node, Tensor]:
        """Each vector along the last axis must be the same run of one place's columns. Returns those, and its place."""
        width, length = shape(x.rows)[1], numbers.shape[-1]
        places, start = numbers[..., :1] // width, int(numbers.flatten()[0]) % width
        if start + length > width or not torch.equal(
            numbers, places * width + start + torch.arange(length, device="cpu")
        ):
            raise _NotFollowed
        return (x.rows if length == width else self.emit(aten.slice.Tensor, x.rows, 1, start, start + length)), places

    def _by_row(self, node: Node, operands: list[Node]) -> _Padded:
        others = [x for x in node.all_input_nodes if x not in operands]
        if not is_tensor(node) or not all(is_tensor(x) and is_static(shape(x)) for x in others):
            raise _NotFollowed
        is_product = calls(node, aten.linear.default, aten.matmul.default, aten.addmm.default) and not node.kwargs
        if is_product:
            is_addmm = calls(node, aten.addmm.default)
            matrix, biases = node.args[1 + is_addmm], node.args[:1] if is_addmm else node.args[2:]
            fits = operands == [node.args[is_addmm]] and matrix in others and len(shape(matrix)) == 2
            fits &= all(x is None or len(shape(x)) == 1 for x in biases)
        else:
            is_norm = calls(node, aten.layer_norm.default) and len(node.args[1]) == 1
            fits = (is_pointwise(node) or is_norm) and all(len(shape(x)) <= 1 for x in others)
        if not fits or any(shape(x)[:-1] != shape(node)[:-1] for x in operands) or not is_static(shape(node)[-1:]):
            raise _NotFollowed
        rows, places = zip(*(self._columns(self.padded[x], self.padded[x].numbers) for x in operands), strict=True)
        if not all(torch.equal(x, places[0]) for x in places):
            raise _NotFollowed
        real = dict(zip(operands, rows, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: real.get(x, x))
        if calls(node, aten.addmm.default):
            result = self.emit(aten.add.Tensor, self.emit(aten.matmul.default, *args[1:]), args[0])
        else:
            result = self.emit(node.target, *args, **kwargs)
        width = shape(node)[-1]
        return self.padded[operands[0]]._replace(
            rows=result, numbers=places[0] * width + torch.arange(width, device="cpu")
        )

    def _in_order(self, x: _Padded, numbers: Tensor) -> Node:
        """The real rows, of a matrix that must have one row for each place."""
        rows, places = self._columns(x, numbers)
        if not torch.equal(places.flatten(), torch.arange(len(numbers), device="cpu")):
            raise _NotFollowed
        return rows

    def _attention(self, node: Node) -> _Padded:
        emit, given = self.emit, arguments(node)
        operands, mask = [given[name] for name in ("query", "key", "value")], given["attn_mask"]
        sizes = shape(operands[0])
        if given["dropout_p"] or given["is_causal"] or not self.derived.get(mask) or not is_static(sizes[1::2]):
            raise _NotFollowed
        if not all(x in self.padded and shape(x) == sizes for x in operands) or len(shape(mask)) != 4:
            raise _NotFollowed
        if (shape(mask)[0], *shape(mask)[2:]) != (sizes[0], 1, sizes[2]):
            raise _NotFollowed
        (groups, heads, length, depth), first = map(self.small, sizes), self.padded[operands[0]]
        graph = self._graph(first, mask)
        q, k, v = (
            emit(
                ops.to_edges,
                graph,
                emit(
                    ops.reshape_rows,
                    self._in_order(x, x.numbers.transpose(1, 2).reshape(groups * length, -1)),
                    (heads, depth),
                ),
                side,
            )
            for x, side in zip(map(self.padded.__getitem__, operands), ("dst", "src", "src"), strict=True)
        )
        scores = emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, q, k), [2], True)
        scores = emit(aten.mul.Tensor, scores, 1 / math.sqrt(depth) if given["scale"] is None else given["scale"])
        messages = emit(aten.mul.Tensor, emit(ops.edge_softmax, graph, scores, "dst"), v)
        rows = emit(ops.reshape_rows, emit(ops.to_nodes, graph, messages, "dst", "sum"), (heads * depth,))
        numbers = torch.arange(groups * length * heads * depth, device="cpu").view(groups, length, heads, depth)
        return first._replace(rows=rows, numbers=numbers.transpose(1, 2))

    def _graph(self, x: _Padded, mask: Node) -> Node:
        if (key := (self.derived[x.filled], self.derived[mask])) not in self._graphs:
            edges = padding.pairs_within(self.probe(x.filled), self.probe(mask)).num_edges
            if edges > _MAX_SHARE * example_of(value(mask).shape[0]) * example_of(value(mask).shape[-1]) ** 2:
                raise _NotFollowed
            counts = dict.fromkeys(("src", "dst"), value(x.rows).shape[0])
            pairs = SymbolicEdges(counts, self.program.new_size(edges), bipartite=False)
            self._graphs[key] = self.program.emit_graph(pairs, x.filled, mask, maker=padding.pairs_within)
        return self._graphs[key]

    def taken(self, node: Node) -> Node:
        ids, x = node.args[0], self.padded[node.args[1]]
        if not self.derived[ids] or value(ids).dtype != torch.int64:
            raise _NotFollowed
        padding.same_places(self.probe(ids), self.probe(x.filled))
        rows = self._in_order(x, x.numbers.reshape(len(x.numbers), -1))
        holds = self.program.emit_as(True, padding.same_places, ids, x.filled)
        return self.program.emit_as(
            value(node), padding.provided, self.emit(ops.reshape_rows, rows, shape(node)[1:]), holds
        )
