"""Batch norm on nodes or edges becomes operators that fuse with what comes before it and after.

y = batch_norm(x, w, b, mean, var)   ->   y = normalise(x, w, b); track(mean, var, moments(x, y))
"""

import operator

import torch

from gnnopt.ir import statistics
from gnnopt.ir.info import info, set_info
from gnnopt.ir.program import Node, Program, arguments, calls, has_effect, is_tensor, value
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.passes import costs
from gnnopt.passes.fusable import DTYPES

aten = torch.ops.aten

_ON_DEVICE = 128
"""Times a region's cost. Totals take about ten launches more than torch's operator, and so need that many numbers."""


def split_batch_norms(program: Program) -> None:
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
    if (rows := program.rows(x := given["input"])) is None or rows.are_edges:
        return rows is not None
    return costs.pays(program, [x]) if value(x).is_cpu else costs.numbers(x) >= _ON_DEVICE * costs.REGION
