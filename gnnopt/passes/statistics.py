"""Batch norm on nodes or edges becomes operators that fuse with what comes before it and after.

y = batch_norm(x, w, b, mean, var)   ->   y = normalise(x, w, b); track(mean, var, moments(x, y))
(x - x.mean(0)) / (x.std(0) + eps)   ->   standardise(x, 1, 0, eps, 0)
"""

import math
import operator

import torch

from gnnopt.ir import ops, statistics
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info, set_info
from gnnopt.ir.program import Node, Program, arguments, calls, has_effect, is_tensor, shape, sort_nodes, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.passes import costs
from gnnopt.passes.combinations import is_wide, times
from gnnopt.passes.equations import product_of
from gnnopt.passes.fusable import DTYPES
from gnnopt.passes.moments import Spread, centred_of, mean_of, spread_of

aten = torch.ops.aten

_ON_DEVICE = 512
"""Times a region's cost. Totals take about ten launches more than torch's operator, and so need that many numbers."""


def split_batch_norms(program: Program) -> None:
    _join_hand_written(program)
    for node in [x for x in program.graph.nodes if calls(x, aten.native_batch_norm.default) and _suits(program, x)]:
        x, weight, bias, mean, variance, _, momentum, eps = arguments(node).values()
        with program.replacing(node):
            y = program.emit(statistics.normalise, x, weight, bias, eps)
            info(y).is_costly = True
            if has_effect(node):
                tracked = program.graph.call_function(statistics.track, (mean, variance, None, momentum))
                set_info(tracked, info(node), value=None)
                with program.graph.inserting_before(tracked):
                    tracked.update_arg(2, program.emit(statistics.moments, x, y))
        for item in list(node.users):
            item.replace_all_uses_with(y)
            program.graph.erase_node(item)
        program.graph.erase_node(node)
        program.note_rewrite("reorder", "batch statistics as totals", y, RewriteKind.BATCH_NORM_SPLIT)


def _suits(program: Program, node: Node) -> bool:
    given, types = arguments(node), {value(x).dtype for x in node.all_input_nodes if is_tensor(x)}
    is_plain = all(calls(user, operator.getitem) and user.args[1] == 0 for user in node.users)
    is_tracked = {given[name] is not None for name in ("running_mean", "running_var")} == {has_effect(node)}
    if not (given["training"] and is_plain and is_tracked and len(types) == 1 and types <= set(DTYPES)):
        return False
    return _pays(program, given["input"])


def _pays(program: Program, x: Node) -> bool:
    if (rows := program.rows(x)) is None or rows.are_edges:
        return rows is not None
    return costs.pays(program, [x]) if value(x).is_cpu else costs.numbers(x) >= _ON_DEVICE * costs.REGION


def _join_hand_written(program: Program) -> None:
    before = len(program.rewrites)
    for node in list(program.graph.nodes):
        if calls(node, aten.mul.Tensor, aten.div.Tensor) and is_wide(node) and program.rows(node):
            with program.replacing(node):
                if (replacement := _standardised(program, node)) is not None:
                    node.replace_all_uses_with(replacement)
                    program.note_rewrite("reorder", "batch statistics as totals", node, RewriteKind.BATCH_NORM_SPLIT)
    if len(program.rewrites) > before:
        sort_nodes(program.graph)


def _standardised(program: Program, node: Node) -> Node | None:
    """For a product of centred rows, one over their deviation, and anything else."""
    emit, (number, above, below) = program.emit, product_of(node)
    centred = next((y for y in above if centred_of(y) and shape(y) == shape(node)), None)
    if centred is None or value(x := centred_of(centred)).dtype != value(node).dtype:
        return None
    spreads = ((side, y, spread_of(y)) for side in (above, below) for y in side)
    found = [(side, y, z) for side, y, z in spreads if z and z.x is x and z.power == (1 if side is below else -1)]
    if not found or not _pays(program, x):
        return None
    side, factor, spread = found[0]
    side.remove(factor)
    above.remove(centred)
    flat = x if len(shape(x)) == 2 else emit(ops.reshape_rows, x, (math.prod(shape(x)[1:]),))
    if spread.correction or spread.outside or spread.least or not spread.inside:
        y = emit(statistics.standardise, flat, spread.correction, spread.inside, spread.outside, spread.least)
    else:
        y = emit(statistics.normalise, flat, None, None, spread.inside)
    info(y).is_costly = True
    _track(program, x, y)
    y = times(program, number, y if flat is x else emit(ops.reshape_rows, y, shape(x)[1:]))
    for target, others in ((aten.mul.Tensor, above), (aten.div.Tensor, below)):
        for other in others:
            y = emit(target, y, other)
    return y


def _track(program: Program, x: Node, y: Node) -> None:
    """Running averages read the totals too, or else `x` would be stored for them."""
    emit, rows = program.emit, program.rows(x, is_made=True)
    for node in sorted(z for z in closure([x], "users") if calls(z, aten.detach.default) and not has_effect(z)):
        spread = spread_of(node.args[0])
        is_variance = spread in (Spread(x, 0, 2), Spread(x, 1, 2))
        if not (is_variance or mean_of(node.args[0]) is x) or math.prod(shape(node)) != shape(y)[1] or rows is None:
            continue
        latest = emit(aten.select.int, emit(statistics.moments, y.args[0], y), 0, int(is_variance))
        if spread and not spread.correction:
            side = {Domain.EDGE: None, Domain.SRC: "src"}.get(rows.domain, "dst")
            count = program.emit_as(value(x).shape[0], ops.num_rows, rows.graph, side)
            count = emit(aten.full.default, [], count, dtype=value(x).dtype, device=value(x).device)
            latest = emit(aten.sub.Tensor, latest, emit(aten.div.Tensor, latest, count))
            latest = emit(aten.masked_fill.Scalar, latest, emit(aten.eq.Scalar, count, 1), 0)
        node.update_arg(0, emit(aten.reshape.default, latest, shape(node)))
