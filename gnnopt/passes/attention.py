"""Attention within each graph of a padded batch, on the pairs of real rows.

Every spelling passes through the same states, and torch's fused operator takes all the steps at once:

    Scores(q, k)  ->  scaled  ->  masked  ->  Weights, by a softmax  ->  dropped out  ->  a sum of the values
"""

import operator
from typing import Any, NamedTuple

import torch

from gnnopt.ir import hops, ops, padding
from gnnopt.ir.program import Node, Probe, Program, SymbolicEdges, extent, shape, value

aten = torch.ops.aten

_MAX_SHARE = 0.4
"""Of the padded pairs that are real. With more, torch's blocked attention is faster than a walk over edges."""
HIDDEN = -1e9
"""A score this low has a weight of exactly zero."""
_LEAST_SCALE = 1e-3
"""Hidden scores stay hidden after this scale."""


class NotFollowed(Exception):
    """The operator mixes places, or is not known not to."""


class Scores(NamedTuple):
    """They stand for a tensor [groups, heads, places, places], whose first two axes may be one."""

    filled: Node
    queries: Node
    """[real rows, heads, depth]"""
    keys: Node
    scale: float = 1
    mask: Node = None
    """What was added: [groups, heads or 1, places or 1, places]"""
    mask_scale: float = 1

    def scaled(self, number: float) -> "Scores":
        if self.mask and self.mask_scale * number < _LEAST_SCALE:
            raise NotFollowed
        return self._replace(scale=self.scale * number, mask_scale=self.mask_scale * number if self.mask else 1)


class Weights(NamedTuple):
    filled: Node
    graph: Node
    edges: Node
    """[pairs, heads, 1]"""


class Attention:
    def __init__(self, program: Program, probe: Probe) -> None:
        self.program, self.probe, self.emit = program, probe, program.emit
        self.derived = program.recipes.of(list(program.graph.nodes), {})
        self._sizes = {extent(value(x)): x for x, y in self.derived.items() if y and type(value(x)) is torch.SymInt}
        self._graphs: dict[Any, Node] = {}

    def size(self, length: Any) -> Node | int:
        if not isinstance(length, int) and length not in self._sizes:
            raise NotFollowed
        return self._sizes.get(length, length)

    def masked(self, scores: Scores, mask: Node, like: Node, length: Any) -> Scores:
        """`mask` is added to scores whose groups and heads are as in `like`, or says which of them are hidden."""
        emit, heads, rank = self.emit, shape(scores.queries)[1], len(shape(like))
        if scores.mask or not self.derived.get(mask) or len(shape(mask)) != rank:
            raise NotFollowed
        if (shape(mask)[0], shape(mask)[-1]) != (shape(like)[0], length):
            raise NotFollowed
        if value(mask).dtype == torch.bool:
            hidden, mask = mask, emit(aten.zeros_like.default, mask, dtype=value(like).dtype)
        elif value(mask).is_floating_point():
            hidden = emit(aten.le.Scalar, mask, max(HIDDEN, torch.finfo(value(mask).dtype).min))
        else:
            raise NotFollowed
        mask = emit(aten.masked_fill.Scalar, mask, hidden, -torch.inf)
        if rank == 3:
            # Nothing reads the size of this stand-in.
            mask = self.program.emit_as(value(mask), aten.unflatten.int, mask, 0, (-1, heads))
        return scores._replace(mask=mask)

    def softmax(self, scores: Scores) -> Weights:
        if scores.mask is None:
            raise NotFollowed
        emit, graph = self.emit, self._graph(scores)
        q, k = emit(ops.to_edges, graph, scores.queries, "dst"), emit(ops.to_edges, graph, scores.keys, "src")
        edges = emit(aten.mul.Tensor, emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, q, k), [2], True), scores.scale)
        return Weights(scores.filled, graph, emit(ops.edge_softmax, graph, edges, "dst"))

    def _graph(self, scores: Scores) -> Node:
        filled, mask = scores.filled, scores.mask
        self.program.recipes.of(list(self.program.graph.nodes), self.derived)
        if (key := (self.derived[filled], self.derived[mask])) not in self._graphs:
            example = self.probe(mask)
            edges = padding.pairs_within(self.probe(filled), example).num_edges
            if edges > _MAX_SHARE * len(example) * example.shape[-1] ** 2:
                raise NotFollowed
            counts = dict.fromkeys(("src", "dst"), value(scores.queries).shape[0])
            pairs = SymbolicEdges(counts, self.program.new_size(edges), bipartite=False)
            self._graphs[key] = self.program.emit_graph(pairs, filled, mask, maker=padding.pairs_within)
        return self._graphs[key]

    def dropped(self, x: Node, rate: Any, ids: Node, sizes: tuple[Any, ...]) -> Node:
        """With the mask that eager draws for a tensor of these sizes before its last axis, where `x` is rows `ids`."""
        count = 1
        for size in sizes:
            count = self.program.emit_as(object(), operator.mul, count, self.size(size))
        like = self.program.stand_in(value(x).shape, value(x).dtype, value(x).device)
        return self.program.emit_as(like, hops.dropout_rows, x, rate, ids, count)

    def kept(self, weights: Weights, rate: Any, like: Node) -> tuple[Weights, Node]:
        """The weights after dropout, and the node that draws."""
        emit, (filled, graph, edges) = self.emit, weights
        heads, length, dtype, device = (
            shape(edges)[1],
            self.size(shape(like)[-1]),
            value(edges).dtype,
            value(edges).device,
        )
        src, dst = (
            emit(aten.index_select.default, filled, 0, emit(ops.ends, graph, side, torch.int64, device))
            for side in ("src", "dst")
        )
        first = emit(aten.mul.Tensor, emit(aten.div.Tensor_mode, dst, length, rounding_mode="floor"), heads)
        ids = emit(
            aten.add.Tensor, emit(ops.reshape_rows, first, (1,)), emit(aten.arange.default, heads, device=device)
        )
        for place in (dst, src):
            within = emit(ops.reshape_rows, emit(aten.remainder.Scalar, place, length), (1,))
            ids = emit(aten.add.Tensor, emit(aten.mul.Tensor, ids, length), within)
        ids = emit(aten.flatten.using_ints, ids)
        drawn = self.dropped(emit(aten.ones_like.default, ids, dtype=dtype), rate, ids, shape(like))
        mask = self.program.emit_as(value(edges), aten.unflatten.int, drawn, 0, (-1, heads, 1))
        return weights._replace(edges=emit(aten.mul.Tensor, edges, mask)), drawn

    def summed(self, weights: Weights, values: Node) -> Node:
        emit, (_, graph, edges) = self.emit, weights
        if shape(values)[1] != shape(edges)[1]:
            raise NotFollowed
        messages = emit(aten.mul.Tensor, edges, emit(ops.to_edges, graph, values, "src"))
        return emit(ops.to_nodes, graph, messages, "dst", "sum")
