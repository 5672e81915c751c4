"""Row-wise work crosses `to_edges`."""

from torch import fx

from gnnopt.compat.symbols import typical
from gnnopt.graph.structure import Side
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, is_tensor, value
from gnnopt.ir.registry import entry_of
from gnnopt.ir.rowwise import row_operands

_FEW_EDGES = 256


def hoist_rowwise(program: Program, node: Node) -> Node | None:
    """f(to_edges(x), to_edges(y)) -> to_edges(f(x, y)), for a deterministic row-wise f and one endpoint."""
    operands = row_operands(node)
    if not operands or entry_of(node.target).only_repeats or not all(calls(x, ops.to_edges) for x in operands):
        return None
    graph, _, side = operands[0].args
    if any((x.args[0], x.args[2]) != (graph, side) for x in operands):
        return None
    if not has_fewer_rows(operands[0]):
        return None
    rows = {x: x.args[1] for x in operands}
    # A linear operator's derivative reads no operand, so a row that no edge touches cannot turn its gradient to NaN.
    is_linear = bool(entry_of(node.target).linear_in)
    if not is_linear and any(is_tensor(x) and value(x).is_floating_point() for x in node.all_input_nodes):
        rows = {x: only_touched(program, graph, row, (side,)) for x, row in rows.items()}
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: rows.get(x, x))
    hoisted = program.emit(node.target, *args, **kwargs)
    if all(info(row).touched == (graph.name, (side,)) for row in rows.values()):
        info(hoisted).touched = (graph.name, (side,))
    return program.emit(ops.to_edges, graph, hoisted, side)


def has_fewer_rows(gather: Node) -> bool:
    """Whether work is less before a gather than after. A table may have as many rows as there are edges, or more.

    So may a large graph, such as one of angles between the shortest bonds. A small one says little of the next.
    """
    graph, side = value(gather.args[0]), gather.args[2]
    rows, edges = typical(graph.counts[side]), typical(graph.num_edges)
    return rows < edges if graph.is_looked_up(side) or graph.is_pooling else rows <= edges or edges < _FEW_EDGES


def only_touched(program: Program, graph: Node, x: Node, sides: tuple[Side, ...]) -> Node:
    if info(x).touched != (graph.name, sides):
        x = program.emit(ops.touched, graph, x, sides)
        info(x).touched = (graph.name, sides)
    return x
