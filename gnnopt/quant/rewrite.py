"""The quantise pass: products by a weight, and plain sums over edges, become integer operators that exchange codes."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gnnopt.graph.structure import opposite
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, is_static, is_tensor, op_name, shape, sort_nodes, value
from gnnopt.ir.recursion import shallow
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.passes.differences import is_plain_sum
from gnnopt.quant.integer_op import IntegerOp

aten = torch.ops.aten

Weights = Callable[[Node, bool], int | None]
"""The number of the quantised matrix that a placeholder holds, given whether it is [width out, width in]."""

_PRODUCTS = (aten.linear.default, aten.matmul.default)


def quantise(program: Program, runner: Any, weights: Weights, earlier: list[Program]) -> list[tuple[str, str, str]]:
    """Returns the name, reason and line of each product and aggregation that stays in floating point."""
    taken = [x.target.ranges for other in earlier for x in other.graph.nodes if isinstance(x.target, IntegerOp)]
    rewriter = _Rewriter(program, runner, weights, max((n + 1 for n in taken if n is not None), default=0))
    for node in list(program.graph.nodes):
        if _is_matrix(node) and node.op == "call_function":
            with program.replacing(node):
                made = rewriter.linear(node) if calls(node, *_PRODUCTS) else rewriter.aggregate(node)
            if made is not None:
                node.replace_all_uses_with(made)
                program.note_rewrite("quantise", f"{made.target.kind} in integers", node, RewriteKind.QUANTISED)
    program.prune()
    while any(rewriter.absorb(node) for node in list(program.graph.nodes) if isinstance(node.target, IntegerOp)):
        program.prune()
    sort_nodes(program.graph)
    for node in program.graph.nodes:
        # Weights can be loaded afresh, so no such operator's result may be cached with a graph.
        info(node).effect = info(node).effect or isinstance(node.target, IntegerOp)
    return [(op_name(x), reason, info(x).where) for x in program.graph.nodes if (reason := _why_floating(program, x))]


def _why_floating(program: Program, node: Node) -> str | None:
    if has_role(node, Role.PRODUCT):
        return "it is not a float32 matrix of rows times a weight that serves nothing else"
    if calls(node, ops.edge_softmax) or (calls(node, ops.to_nodes) and node.args[3] not in ("sum", "mean")):
        return "only sums and means over edges are quantised"
    return "its messages are not float32 rows scaled by numbers on nodes" if calls(node, ops.to_nodes) else None


def _is_matrix(node: Node) -> bool:
    return (
        is_tensor(node)
        and value(node).dtype == torch.float32
        and len(shape(node)) == 2
        and is_static(shape(node)[1:])
        and shape(node)[1] > 0
    )


def _is_column(x: Any, rows: Node) -> bool:
    return is_tensor(x) and shape(x) == (shape(rows)[0], 1) and value(x).dtype == torch.float32


@shallow
def _factors(node: Node) -> list[Any]:
    if calls(node, aten.mul.Tensor):
        return [factor for x in node.args for factor in _factors(x)]
    is_scalar = calls(node, ops.reshape_rows) and set(shape(node)[1:]) <= {1}
    return _factors(node.args[0]) if is_scalar else [node]


class _Rewriter:
    def __init__(self, program: Program, runner: Any, weights: Weights, first_range: int) -> None:
        self.program, self.runner, self.weights = program, runner, weights
        self._quantised: dict[tuple[Any, ...], Node] = {}
        self._ranges = itertools.count(first_range)

    def _op(self, op: IntegerOp, like: Node, source: Node, **operands: Any) -> Node:
        node = self.program.graph.call_function(op, (source,), {k: x for k, x in operands.items() if x is not None})
        info(node).value = value(like) if op.output == "float" else None
        info(node).where = info(like).where or self.program._where
        return node

    def _vector(self, *columns: Node | None) -> Node | None:
        """The product of numbers for each row."""
        vectors = [self.program.emit(ops.reshape_rows, x, ()) for x in columns if x is not None]
        return functools.reduce(functools.partial(self.program.emit, aten.mul.Tensor), vectors) if vectors else None

    def _codes(self, x: Node, output: Any, scales: list[Node]) -> Node:
        if (key := (x, output, *scales)) not in self._quantised:
            while calls(x, aten.mul.Tensor) and (scale := next((y for y in x.args if _is_column(y, x)), None)):
                other = x.args[x.args[0] is scale]
                if not _is_matrix(other) or shape(other) != shape(x):
                    break
                x, scales = other, [*scales, scale]
            ranges = next(self._ranges) if output == "columns" else None
            op = IntegerOp(self.runner, "quantise", shape(x)[1], output=output, ranges=ranges)
            self._quantised[key] = self._op(op, x, x, after=self._vector(*scales))
        return self._quantised[key]

    def linear(self, node: Node) -> Node | None:
        x, weight, bias = (*node.args, None)[:3]
        if not _is_matrix(x) or (bias is not None and shape(bias) != shape(node)[1:]):
            return None
        if (number := self.weights(weight, calls(node, aten.linear.default))) is None:
            return None
        return self._op(
            IntegerOp(self.runner, "linear", shape(node)[1], number), node, self._codes(x, "rows", []), bias=bias
        )

    def aggregate(self, node: Node) -> Node | None:
        if not calls(node, ops.to_nodes) or node.args[3] not in ("sum", "mean"):
            return None
        graph, message, side, reduce = node.args
        factors = [x for x in _factors(message) if not (calls(x, ops.filled) and x.args[3] == 1)]
        if not all(calls(x, ops.to_edges) and x.args[0] is graph and value(x).dtype == torch.float32 for x in factors):
            return None
        theirs, own = ([x.args[1] for x in factors if x.args[2] == end] for end in (opposite(side), side))
        rows = next((x for x in theirs if shape(x)[1:] == shape(node)[1:]), None)
        if rows is None:
            return None
        theirs.remove(rows)
        if any(set(shape(x)[1:]) - {1} for x in theirs + own):
            return None
        emit = self.program.emit
        if reduce == "mean":
            degree = emit(ops.degree, graph, side, torch.float32, value(node).device)
            own.append(emit(aten.reciprocal.default, emit(aten.clamp.default, degree, 1)))
        if before := self._vector(*own):
            # A node with no edge never read its own factor, which may be infinite.
            degree = emit(ops.degree, graph, side, torch.float32, value(node).device)
            before = emit(aten.masked_fill.Scalar, before, emit(aten.eq.Scalar, degree, 0), 0)
        if scale := self._vector(*theirs):
            degree = emit(ops.degree, graph, opposite(side), torch.float32, value(node).device)
            theirs = [emit(aten.masked_fill.Scalar, scale, emit(aten.eq.Scalar, degree, 0), 0)]
        op = IntegerOp(self.runner, "aggregate", shape(node)[1], side=side)
        return self._op(op, node, self._codes(rows, "columns", theirs), graph=graph, before=before)

    def absorb(self, node: Node) -> bool:
        """Take an operator's only user into its epilogue, if it comes next in the epilogue's order."""
        op, operands = node.target, dict(node.kwargs)
        if op.output != "float" or len(node.users) != 1:
            return False
        (user,) = node.users
        other = next((x for x in user.args[:2] if x is not node), None)
        is_open = not op.relu and "after" not in operands
        with self.program.replacing(user):
            if isinstance(user.target, IntegerOp):
                if user.target.kind != "quantise" or user.args[0] is not node:
                    return False
                operands["after"] = self._vector(operands.get("after"), user.kwargs.get("after"))
                op = replace(op, output=user.target.output, ranges=user.target.ranges)
            elif not _is_matrix(user) or shape(user) != shape(node):
                return False
            elif calls(user, aten.relu.default) and is_open:
                op = replace(op, relu=True)
            elif _is_column(other, node) and (
                calls(user, aten.mul.Tensor) or (calls(user, aten.div.Tensor) and user.args[1] is other)
            ):
                name = "before" if is_open and not {"bias", "addend"} & operands.keys() else "after"
                other = self.program.emit(aten.reciprocal.default, other) if calls(user, aten.div.Tensor) else other
                operands[name] = self._vector(operands.get(name), other)
            elif calls(user, aten.add.Tensor) and is_plain_sum(user) and is_open and other is not None:
                name = {shape(node): "addend", shape(node)[1:]: "bias", (1, op.width): "bias"}.get(shape(other), "")
                if not name or name in operands:
                    return False
                operands[name] = other
            else:
                return False
            user.replace_all_uses_with(self._op(op, node, node.args[0], **operands))
        return True
