"""Skips padding: work on a padded batch runs on its real rows, and attention within each graph on their pairs.

    dense = zeros(B * L, w); dense[places] = x                     y = linear(x)
    out = attention(linear(dense.view(B, L, w)), mask)       ->    out = a softmax over the pairs within each graph
    out.view(B * L, w)[places]

Each value is followed as `Padded` rows (places.py), or as `Scores` or `Weights` (attention.py).
"""

import math
import operator
from typing import Any, TypeVar

import torch

from gnnopt.compat import operators as private
from gnnopt.ir import ops, padding
from gnnopt.ir.info import info
from gnnopt.ir.program import (
    Node,
    Probe,
    Program,
    arguments,
    calls,
    has_effect,
    is_static,
    is_tensor,
    shape,
    sort_nodes,
    value,
)
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.strides import DENSE
from gnnopt.passes.attention import HIDDEN, Attention, NotFollowed, Scores, Weights
from gnnopt.passes.differences import is_plain_sum
from gnnopt.passes.equations import ONE, Contraction, Factor, by_number, contraction
from gnnopt.passes.places import Padded, Places, counting

aten = torch.ops.aten

_SAME_ORDER = (aten.reshape.default, aten.clone.default, aten.alias.default, ops.reshape_rows)
_REARRANGES = (aten.transpose.int, aten.permute.default, aten.select.int, aten.slice.Tensor, ops.rows_first)
_SOFTMAXES = (private.softmax.default, private.safe_softmax.default)
_DROPOUTS = (aten.dropout.default, aten.native_dropout.default)
_MAX_ELEMENTS = 2**23

_State = Padded | Scores | Weights
_Kind = TypeVar("_Kind", Padded, Scores, Weights)


def skip_padding(program: Program, probe: Probe) -> None:
    nodes = list(program.graph.nodes)
    if not any(calls(x, ops.on_copy) and x.args[0] is aten.index_put_.default for x in nodes):
        return
    follower, taken = _Follower(program, probe), {}
    for node in nodes:
        with program.replacing(node):
            try:
                if calls(node, ops.lookup) and node.args[1] in follower.states:
                    taken[node] = follower.taken(node)
                elif node.op == "call_function" and (found := follower.follow(node)):
                    follower.states[node] = found
            except (NotFollowed, ops.Unsuited):
                continue
        if node in taken:
            node.replace_all_uses_with(taken[node])
    roots = [x for x in nodes if x.op == "output" or (has_effect(x) and x not in follower.moved)]
    live = closure(roots, "all_input_nodes")
    # A dropout whose result is not used still moves the generator on.
    roots += [new for old, new in follower.moved.items() if has_effect(old) and old not in live]
    live = closure(roots, "all_input_nodes") | set(roots)
    if any(old in live and new in live for old, new in follower.moved.items()):
        for node, replacement in taken.items():
            replacement.replace_all_uses_with(node)
        taken = {}
    for old, new in follower.moved.items() if taken else ():
        if new in live:
            info(new).effect, info(old).effect = info(old).effect, None
    for node in taken:
        program.note_rewrite("reorder", "only the real rows of a padded batch", node, RewriteKind.PADDING_SKIPPED)
    program.may_not_suit |= bool(taken)
    sort_nodes(program.graph)
    program.prune()


class _Follower:
    def __init__(self, program: Program, probe: Probe) -> None:
        self.program, self.probe, self.emit = program, probe, program.emit
        self.places, self.attention = Places(program), Attention(program, probe)
        self.derived = self.attention.derived
        self.states: dict[Node, _State] = {}
        self.moved: dict[Node, Node] = {}
        """Each softmax and dropout, with its form on real rows. Only one of the two may run."""

    def _as(self, kind: type[_Kind], node: Node) -> _Kind:
        if not isinstance(state := self.states.get(node), kind):
            raise NotFollowed
        return state

    def follow(self, node: Node) -> _State | None:
        if has_effect(node) and not calls(node, *_DROPOUTS):
            return None
        if calls(node, ops.on_copy) and node.args[0] is aten.index_put_.default:
            return self._filled(node)
        if not (operands := [x for x in node.all_input_nodes if x in self.states]):
            return None
        first = self.states[operands[0]]
        if any(self.states[x].filled is not first.filled for x in operands):
            raise NotFollowed
        if calls(node, operator.getitem):
            return first if node.args[1] == 0 else None
        if calls(node, private.attention_on_cpu.default):
            return self._fused_attention(node)
        if (spelt := contraction(node)) and len(spelt.factors) == 2 and all(x in operands for x, _ in spelt.factors):
            return self._product(node, spelt)
        if not isinstance(first, Padded):
            return self._on_pairs(node, first)
        if calls(node, *_DROPOUTS):
            return self._dropout(node, first)
        if calls(node, ops.held):
            return first
        if calls(node, *_SAME_ORDER, *_REARRANGES) or has_role(node, Role.RESHAPE):
            return self.places.rearranged(node, first)
        return self.places.by_row(node, {x: self._as(Padded, x) for x in operands})

    def _filled(self, node: Node) -> Padded | None:
        _, _, (places, *others), x, *accumulates = node.args
        is_plain = not others and not any(accumulates) and self.derived.get(places) and len(shape(node)) == 2
        if not is_plain or value(places).dtype != torch.int64 or not self.program.rows(x):
            return None
        count, width = self.places.small(shape(node)[0]), shape(node)[1]
        if shape(x) != (*shape(places), width) or not value(x).is_floating_point() or count * width > _MAX_ELEMENTS:
            return None
        return Padded(x, places, counting(count, width))

    def _dropout(self, node: Node, x: Padded) -> Padded:
        """Eager's draws fill memory in order. There the places follow each other, or those of all groups alternate."""
        emit, (given, rate, is_training) = self.emit, node.args
        order = list(range(len(shape(given))))
        if calls(given, ops.held):
            order = [axis for axis, kind in reversed(given.args[1]) if kind == DENSE]
        if is_training is not True or not order or not len(order) == len(shape(given)) == order[-1] + 1:
            raise NotFollowed
        rows, places = self.places.columns(x, x.numbers)
        sizes, found, ids = (
            tuple(shape(given)[axis] for axis in order[:-1]),
            places.permute(order).squeeze(-1),
            x.filled,
        )
        if not torch.equal(found, counting(*found.shape)):
            if found.dim() != 2 or not torch.equal(found.T, counting(*found.T.shape)):
                raise NotFollowed
            length, groups = map(self.attention.size, sizes)
            first = emit(aten.mul.Tensor, emit(aten.remainder.Scalar, ids, length), groups)
            ids = emit(aten.add.Tensor, first, emit(aten.div.Tensor_mode, ids, length, rounding_mode="floor"))
        rows = self.moved[node] = self.attention.dropped(rows, rate, ids, sizes)
        return x._replace(rows=rows, numbers=places * shape(rows)[1] + counting(shape(rows)[1]))

    def _fused_attention(self, node: Node) -> Padded:
        given = arguments(node)
        operands, mask = [given[name] for name in ("query", "key", "value")], given["attn_mask"]
        if given["dropout_p"] or given["is_causal"] or not is_static(shape(operands[0])[1::2]):
            raise NotFollowed
        if mask is None or any(shape(x) != shape(operands[0]) for x in operands):
            raise NotFollowed
        q, k, v = (self.places.by_heads(self._as(Padded, x), [0, 1, 2, 3]) for x in operands)
        scale = 1 / math.sqrt(shape(q)[2]) if given["scale"] is None else given["scale"]
        scores = self.attention.masked(
            Scores(self.states[operands[0]].filled, q, k, scale), mask, operands[0], shape(operands[0])[2]
        )
        result = self._summed(self.attention.softmax(scores), v, shape(operands[0]))
        self.moved[node] = result.rows
        return result

    def _summed(self, weights: Weights, values: Node, sizes: tuple[Any, ...]) -> Padded:
        """`sizes` are the groups and heads, the places and the depth."""
        (heads, depth), small = shape(values)[1:], list(map(self.places.small, sizes))
        rows = self.emit(ops.reshape_rows, self.attention.summed(weights, values), (heads * depth,))
        numbers = counting(math.prod(small)).view(-1, small[-2], heads, depth).transpose(1, 2).reshape(small)
        return Padded(rows, weights.filled, numbers)

    def _heads(self, x: Factor, names: list[str]) -> Node:
        if sorted(names) != sorted(x.names) or not is_static((shape(x.node)[x.names.index(names[-1])],)):
            raise NotFollowed
        return self.places.by_heads(self._as(Padded, x.node), _order(x.names, names))

    def _product(self, node: Node, spelt: Contraction) -> _State:
        """Of queries and keys, or of weights and values."""
        (a, b), wanted = sorted(spelt.factors, key=lambda x: isinstance(self.states[x.node], Padded)), spelt.wanted
        summed = [name for name in a.names if name not in wanted] or [ONE]
        if len(summed) > 1 or len(wanted) not in (3, 4):
            raise NotFollowed
        if isinstance(weights := self.states[a.node], Weights):
            *batch, own, other = list(a.names)
            depth = [name for name in b.names if name not in a.names] or [ONE]
            names = [*batch, own, *depth]
            if [other] != summed or sorted(names) != sorted(wanted) or spelt.number != 1 or spelt.added:
                raise NotFollowed
            order, values = _order(wanted, names), self._heads(b, [*batch, other, *depth])
            result = self._summed(weights, values, tuple(shape(node)[axis] for axis in order))
            return result._replace(numbers=result.numbers.permute([order.index(i) for i in range(len(order))]))
        *batch, own, other = list(wanted)
        a, b = (a, b) if own in a.names else (b, a)
        q, k = self._heads(a, [*batch, own, *summed]), self._heads(b, [*batch, other, *summed])
        if shape(node)[-1] != shape(node)[-2] or shape(q) != shape(k):
            raise NotFollowed
        scores = Scores(self.states[a.node].filled, q, k, spelt.number)
        return self._masked(scores, spelt.added, node) if spelt.added else scores

    def _masked(self, scores: Scores, mask: Node, node: Node) -> Scores:
        return self.attention.masked(scores, mask, node, shape(node)[-1])

    def _on_pairs(self, node: Node, state: Scores | Weights) -> Scores | Weights:
        x = next(x for x in node.all_input_nodes if x in self.states)
        if not is_tensor(x):
            raise NotFollowed
        if isinstance(state, Weights) and calls(node, *_DROPOUTS) and node.args[2] is True:
            state, self.moved[node] = self.attention.kept(state, node.args[1], x)
            return state
        if not is_tensor(node) or shape(node)[-2:] != shape(x)[-2:] or value(node).dtype != value(x).dtype:
            raise NotFollowed
        if calls(node, *_SAME_ORDER) or has_role(node, Role.RESHAPE):
            heads = shape(state.queries if isinstance(state, Scores) else state.edges)[1]
            if shape(node)[1:-2] in ((), (heads,)):
                return state
        if isinstance(state, Weights) or shape(node) != shape(x):
            raise NotFollowed
        if term := by_number(node):
            return state.scaled(term.factor)
        if calls(node, *_SOFTMAXES) and (node.args[1] + 1) % len(shape(node)) == 0:
            weights = self.attention.softmax(state)
            self.moved[node] = weights.edges
            return weights
        if calls(node, aten.add.Tensor) and is_plain_sum(node):
            return self._masked(state, node.args[x is node.args[0]], node)
        if calls(node, aten.masked_fill.Scalar) and isinstance(node.args[2], int | float) and node.args[2] <= HIDDEN:
            return self._masked(state, node.args[1], node)
        if calls(node, aten.where.self) and self._is_hidden(node.args[1 + (x is node.args[1])]):
            mask = node.args[0] if x is node.args[2] else self.emit(aten.logical_not.default, node.args[0])
            self.program.recipes.of([mask], self.derived)
            return self._masked(state, mask, node)
        raise NotFollowed

    @staticmethod
    def _is_hidden(x: Node) -> bool:
        return calls(x, aten.scalar_tensor.default) and isinstance(x.args[0], int | float) and x.args[0] <= HIDDEN

    def taken(self, node: Node) -> Node:
        ids, x = node.args[0], self._as(Padded, node.args[1])
        if not self.derived.get(ids) or value(ids).dtype != torch.int64:
            raise NotFollowed
        padding.same_places(self.probe(ids), self.probe(x.filled))
        rows = self.places.in_order(x, x.numbers.reshape(len(x.numbers), -1))
        holds = self.program.emit_as(True, padding.same_places, ids, x.filled)
        return self.program.emit_as(
            value(node), padding.provided, self.emit(ops.reshape_rows, rows, shape(node)[1:]), holds
        )


def _order(have: str, names: list[str]) -> list[int]:
    """The axes with these names. Those of length one keep their order."""
    ones = (axis for axis, name in enumerate(have) if name == ONE)
    return [next(ones) if name == ONE else have.index(name) for name in names]
