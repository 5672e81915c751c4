"""Under frozen weights, a costly function of one number on each edge becomes a table of polynomials.

    w = linear(silu(linear(sin(r * k) / r * (r < cutoff), U)), V)
        ->   cells, t, table = tabulated(spline, r, [r < cutoff], [k, U, V]);  w = polynomial(lookup(cells, table), t)

Only smooth operators are taken in. A comparison stays outside and becomes a key, as an element does, so that the table
has no jump to miss. It is checked for its values and first derivatives, so nobody may be able to ask for more.
"""

import math
import operator
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import fx

from gnnopt.compat.operators import to_copy
from gnnopt.compat.symbols import typical
from gnnopt.ir import gradients, ops, splines
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.fitting import degree_for
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, Rows, calls, has_effect, is_static, is_tensor, shape, sort_nodes, value
from gnnopt.ir.recursion import closure, shallow
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.rows import assign_rows
from gnnopt.ir.rowwise import row_operands
from gnnopt.ir.runner import Runner
from gnnopt.ir.values import Op
from gnnopt.passes.fusable import DTYPES, lowered

aten = torch.ops.aten

MIN_WORK = 2**24
"""Multiplications in a call, below which fitting would take longer than many calls do."""
_GAIN, _FUNCTION_COST = 2.5, 24
_MOST_ELEMENTS, _LEAST_BITS = 256, 7
_ROUGH = V.PREDICATES | {Op.ABS, Op.DETACH, Op.SURVIVES, Op.TOTAL}
_SMOOTH = (aten.pow.Tensor_Tensor, aten.pow.Scalar, aten.softplus.default)


class _Reach(NamedTuple):
    """What a value is a function of, beside weights."""

    argument: Node | None = None
    keys: frozenset[tuple[Node, str | None]] = frozenset()
    """Each on the edges, or on the nodes of one side."""
    has_product: bool = False


def tabulate(program: Program, tolerance: float) -> None:
    if not any(has_role(x, Role.PRODUCT) and program.domain(x) is Domain.EDGE for x in program.graph.nodes):
        return
    for is_open in (False, True)[: 1 + bool(tolerance)]:
        rows = assign_rows(program)
        for graph in [x for x in program.graphs if not value(x).is_pooling]:
            finder = _Finder(program, rows, graph, tolerance, is_open)
            for argument, results in finder.results().items():
                finder.replace(argument, results)


def _width(node: Node) -> int:
    return math.prod(shape(node)[1:])


def _is_real(node: Node) -> bool:
    return is_tensor(node) and value(node).is_floating_point()


def _carriers(node: Node) -> list[Node]:
    """The users through which a gradient comes back to it."""
    users = (x for x in node.users if not calls(x, aten.detach.default, gradients.track))
    return [x for x in users if _is_real(x) or not is_tensor(x)]


class _Finder:
    def __init__(self, program: Program, rows: dict[Node, Rows], graph: Node, tolerance: float, is_open: bool) -> None:
        """With `is_open`, the caller may go on to differentiate by the argument, and by any tensor that it is given."""
        self._program, self._rows, self._graph = program, rows, graph
        self._tolerance, self._is_open = tolerance, is_open
        nodes = list(program.graph.nodes)
        self._taken = [x for x in nodes if calls(x, gradients.gradient)]
        self._asked = {x for node in self._taken for x in node.args[1]}
        given = [x for x in nodes if x.op == "placeholder" and is_tensor(x)]
        moving = self._asked | {x for x in given if not is_static(shape(x))}
        moving |= {x for x in nodes if has_effect(x) or calls(x, *ops.GRAPH_OPS)}
        self._moving = moving | closure(moving, "users")
        trained = [x for x in given if value(x).requires_grad] + [x for x in nodes if calls(x, gradients.track)]
        self._varying = closure(trained, _carriers) | set(trained)
        self._members: dict[Node, _Reach] = {}
        for node in (x for x in nodes if rows.get(x) == Rows(graph, Domain.EDGE)):
            if reach := self._reach(node):
                self._members[node] = reach

    # What can be taken in

    def _operands(self, node: Node) -> list[Node] | None:
        """Those with rows, if all others are weights."""
        if calls(node, ops.filled):
            return []
        if calls(node, ops.held):
            return None if node in self._asked or self._is_open else [node.args[0]]
        operands = row_operands(node)
        shared = (x for x in node.all_input_nodes if x not in (operands or ()))
        return operands if all(is_tensor(x) and x not in self._moving for x in shared) else None

    def _reach(self, node: Node) -> _Reach | None:
        if calls(node, ops.to_edges):
            ids = _is_real(node) and self._element(node.args[1])
            return _Reach(keys=frozenset({(ids, node.args[2])})) if ids else None
        if (operands := self._operands(node)) is None or (_is_real(node) and value(node).dtype not in DTYPES):
            return None
        reaches = [self._members.get(x) or self._leaf(x) for x in operands]
        if len(known := [x for x in reaches if x]) < len(reaches):
            return None
        argument, *others = {x.argument for x in known} - {None} or {None}
        if others or (argument and not (self._is_smooth(node) and value(node).dtype == value(argument).dtype)):
            return None
        keys = frozenset(key for x in known for key in x.keys)
        has_product = any(x.has_product for x in known)
        is_product = bool(argument) and has_role(node, Role.PRODUCT)
        # More keys, or more numbers, would only make the table larger than the work that it saves.
        grows = all(x.keys < keys for x in known if x.argument) or _width(node) > sum(map(_width, operands))
        return None if has_product and grows and not is_product else _Reach(argument, keys, has_product or is_product)

    def _leaf(self, node: Node) -> _Reach | None:
        if _width(node) != 1 or not value(node).is_cpu or value(node).is_complex():
            return None
        return _Reach(argument=node) if _is_real(node) else _Reach(keys=frozenset({(node, None)}))

    @shallow
    def _element(self, node: Node) -> Node | None:
        """The ids, in a short table, that a node's row is a function of."""
        if not (operands := row_operands(node)) or self._operands(node) is None:
            return None
        if calls(node, ops.lookup):
            return node.args[0] if shape(node.args[1])[0] <= _MOST_ELEMENTS else None
        ids, *others = {self._element(x) for x in operands}
        return None if others else ids

    def _is_smooth(self, node: Node) -> bool:
        if calls(node, ops.held, *_SMOOTH):
            return True
        result = _is_real(node) and lowered(node, self._rows[node])
        return bool(result) and not any(x.op in _ROUGH for x in V.walk([result]))  # type: ignore[list-item]

    # What is worth it, and safe

    def results(self) -> dict[Node, list[Node]]:
        """By their argument: the values that other work reads, less any last change of shape."""
        found: dict[Node, dict[Node, None]] = defaultdict(dict)
        for node, reach in self._members.items():
            if reach.argument and any(user not in self._members for user in node.users):
                while node in self._members and _only_reshapes(node):
                    node = node.args[0]
                is_long = _width(node) == 1 and node in self._members and self._work([node]) > 4 * _FUNCTION_COST
                if (reach.has_product or is_long) and self._is_sealed(node):
                    found[reach.argument][node] = None
        chosen = {}
        for argument, results in found.items():
            # The keys must be known before the table is read.
            early = closure([key for x in results for key, _ in self._members[x].keys], "all_input_nodes")
            chosen[argument] = [x for x in results if x not in early]
        return {x: results for x, results in chosen.items() if self._pays(x, results)}

    def _inside(self, results: list[Node]) -> set[Node]:
        return closure(results, lambda x: [y for y in x.all_input_nodes if y in self._members]) | set(results)

    def _work(self, results: list[Node]) -> int:
        def cost(node: Node) -> int:
            if calls(node, *_SMOOTH) or not (result := lowered(node, self._rows[node])):
                return _width(node) * _FUNCTION_COST
            values = V.walk([result])
            products = sum(x.size * x.args[0].shape[-1] for x in values if x.op is Op.PRODUCT)
            return products + sum(x.size * _FUNCTION_COST for x in values if x.op in V.FUNCTIONS)

        return sum(cost(x) for x in self._inside(results) if self._members[x].argument and not calls(x, ops.held))

    def _pays(self, argument: Node, results: list[Node]) -> bool:
        numbers = (degree_for(value(argument).dtype, self._tolerance) + 1) * sum(map(_width, results))
        work = self._work(results)
        is_large = work * typical(value(argument).shape[0]) >= MIN_WORK
        return is_large and work >= _GAIN * numbers and any(self._members[x].has_product for x in results)

    def _is_sealed(self, node: Node) -> bool:
        """Whether a first derivative by the argument is all that can be asked of it."""
        after = closure([node], _carriers) if node in self._varying else set()
        if any(x.args[3] and x in after for x in self._taken):
            return False
        inside = self._inside([node])
        seen = closure([x for x in inside if x in self._varying], _carriers)
        if not any(x in seen and _is_real(x) and value(x).requires_grad for x in self._outputs()):
            return True
        # Eager frees what a gradient has passed through, and then raises.
        argument = self._members[node].argument
        for x in (x for x in self._taken if info(x).frees_graph and not after.isdisjoint(x.args[0])):
            if argument in x.args[1] or argument in closure(x.args[1], _carriers):
                return True
        weights = {y for x in inside for y in x.all_input_nodes} - inside - {argument}
        return self._is_open and self._varying.isdisjoint(weights)

    def _outputs(self) -> list[Node]:
        """Whatever is stored outside the call too."""
        written = [x for x in self._program.graph.nodes if has_effect(x) and calls(x, aten.copy_.default)]
        return [*self._program.graph.output_node().all_input_nodes, *written]

    # The rewrite

    def replace(self, argument: Node, results: list[Node]) -> None:
        program = self._program
        keys = sorted({key for x in results for key in self._members[x].keys}, key=lambda key: (key[0], key[1] or ""))
        num_masks = sum(value(x).dtype == torch.bool for x, _ in keys)
        bits = (splines.KEY_BITS - num_masks) // max(len(keys) - num_masks, 1)
        if bits < _LEAST_BITS:
            return
        function, weights = self._function(argument, keys, results)
        widths, key_bits = list(map(_width, results)), [1 if value(x).dtype == torch.bool else bits for x, _ in keys]
        spline = splines.Spline(function, widths, key_bits, self._tolerance)
        count, like = program.new_size(256), value(argument)
        powers = degree_for(like.dtype, self._tolerance) + 1
        fields = [program.stand_in(like.shape[:1], torch.int64, like.device)]
        sizes = [(like.shape[0], 1), *((count, powers * width) for width in widths)]
        fields += [program.stand_in(x, like.dtype, like.device) for x in sizes]
        with program.replacing(results[0]):
            columns = [program.emit(ops.to_edges, self._graph, x, side) if side else x for x, side in keys]
            x, *columns = (program.emit(ops.reshape_rows, x, ()) for x in (argument, *columns))
            whole = program.emit_as(fields, splines.tabulated, spline, x, columns, weights)
            ids, t, *tables = (program.emit_as(field, operator.getitem, whole, i) for i, field in enumerate(fields))
            length = program.emit_as(count, len, tables[0])
        for result, table in zip(results, tables, strict=True):
            with program.replacing(result):
                y = program.emit(splines.polynomial, program.emit(ops.lookup, ids, table, length), t, _width(result))
                result.replace_all_uses_with(program.emit(ops.reshape_rows, y, shape(result)[1:]))
        note = f"a function of one number and {len(keys)} keys becomes a table of {sum(widths):,} polynomials"
        program.note_rewrite("reorder", note, results[0], RewriteKind.TABULATED)
        program.may_not_suit = True
        sort_nodes(program.graph)

    def _function(
        self, argument: Node, keys: list[tuple[Node, str | None]], results: list[Node]
    ) -> tuple[Runner, list[Node]]:
        """It computes in the type of its first input, whatever the program's."""
        body = fx.Graph()
        x, *columns = (body.placeholder(f"input{i}") for i in range(1 + len(keys)))
        leaves, weights = {(argument, None): x} | dict(zip(keys, columns, strict=True)), dict[Node, Node]()

        def weight(node: Node) -> Node:
            if node not in weights:
                with body.inserting_after(next(reversed(weights.values()), [x, *columns][-1])):
                    weights[node] = body.placeholder(f"weight{len(weights)}")
            return weights[node]

        made: dict[tuple[Node, str | None], Node] = {}

        @shallow
        def copied(node: Node, side: str | None) -> Node:
            if (node, side) not in made:
                made[node, side] = copy(node, side)
            return made[node, side]

        def copy(node: Node, side: str | None) -> Node:
            if (node, side) in leaves:
                return body.call_function(ops.reshape_rows, (leaves[node, side], shape(node)[1:]))
            if calls(node, ops.to_edges):
                return copied(*node.args[1:])
            if calls(node, ops.held):
                return copied(node.args[0], side)
            if calls(node, ops.filled):
                column = body.call_function(ops.reshape_rows, (x, (1,) * len(node.args[2])))
                column = body.call_function(aten.full_like.default, (column, node.args[3]), {"dtype": node.args[4]})
                new = body.call_function(ops.expand_rows, (column, node.args[2]))
            else:
                operands = {y: copied(y, side) for y in row_operands(node) or ()}
                new = body.node_copy(node, lambda y: operands.get(y) or weight(y))
                if calls(node, to_copy.default) and _is_real(node):
                    new.kwargs = {}
            return body.call_function(aten.type_as.default, (new, x)) if _is_real(node) else new

        body.output([body.call_function(ops.reshape_rows, (copied(y, None), (_width(y),))) for y in results])
        return Runner(body), list(weights)


def _only_reshapes(node: Node) -> bool:
    return calls(node, ops.reshape_rows, ops.expand_rows, aten.unsqueeze.default, aten.clone.default, ops.held)
