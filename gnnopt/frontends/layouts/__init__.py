"""Gives edges and nodes the first axis, and one axis only, however the model lays them out.

    x[table].relu().max(1)        table: [N, k]

    ->  rows_back(x[flat_ids(table)], [N, k]).relu().max(1)             a gather of rows       (gathers.py)
    ->  rows_back(x[flat_ids(table)].relu(), [N, k]).max(1)             `rows_back` sinks      (sinking.py)
    ->  scatter_rows(x[flat_ids(table)].relu(), kept_ids([N, k], [0]))  until it meets a reduction

A `rows_back` that cannot sink further stays, and gives the rest of the model the tensor that it expects.
"""

from gnnopt.capture.recorder import Recorder
from gnnopt.frontends.layouts.gathers import Gathers
from gnnopt.frontends.layouts.rows import Rows
from gnnopt.frontends.layouts.sinking import Sinking
from gnnopt.ir.info import info
from gnnopt.ir.ops import rows_back
from gnnopt.ir.program import Program, calls, is_tensor, sort_nodes, value


def flatten_rows(program: Program, recorder: Recorder) -> None:
    rows, recipes = Rows(program, recorder), program.recipes.of(list(program.graph.nodes), {})
    gathers, sinking, has_changed = Gathers(rows), Sinking(rows), False
    for node in list(program.graph.nodes):
        if node.op != "call_function" or info(node).mark or not node.users:
            continue
        if is_tensor(node) and recipes[node] and not value(node).is_floating_point():
            continue
        with program.replacing(node):
            replacement = gathers.rewrite(node)
            if replacement is None and any(calls(x, rows_back) for x in node.all_input_nodes):
                replacement = sinking.rewrite(node)
            elif replacement is None:
                replacement = sinking.rewrite_part(node)
        if replacement is not None:
            node.replace_all_uses_with(replacement)
            program.graph.erase_node(node)
            has_changed = True
    if has_changed:
        sort_nodes(program.graph)
        program.prune()
