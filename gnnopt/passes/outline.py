"""Replaces groups of operators by calls to regions."""

import operator
from typing import NamedTuple

import torch
from torch import fx

from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import NodeInfo, info, set_info
from gnnopt.ir.lowering import lower
from gnnopt.ir.program import Node, Program, Rows, calls, shape, sort_nodes, value
from gnnopt.ir.region import Region
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rows import operand_rows
from gnnopt.ir.runner import Runner
from gnnopt.ir.values import Kind, Value

_KINDS: dict[torch.dtype, Kind] = {torch.bool: "mask", torch.int64: "seed"}


class Group(NamedTuple):
    graph: Node
    dtype: torch.dtype
    members: list[Node]
    results: list[Node]
    """The members that the rest of the program may read."""


def input_value(node: Node, domain: Domain, position: int) -> Value:
    return V.argument(position, domain, shape(node)[domain is not Domain.NONE :], _KINDS.get(value(node).dtype, "real"))


def outline(program: Program, groups: list[Group], rows: dict[Node, Rows]) -> None:
    built = [_build(group, rows) for group in groups]
    items: dict[Node, Node] = {}
    for group, (region, _, operands) in zip(groups, built, strict=True):
        with program.graph.inserting_before(group.results[-1]):
            call = program.graph.call_function(region, (group.graph, *operands))
            set_info(call, NodeInfo([value(x) for x in group.results], info(group.results[-1]).where))
            for position, result in enumerate(group.results):
                items[result] = program.graph.call_function(operator.getitem, (call, position))
                set_info(items[result], info(result))
    for result, item in items.items():
        result.replace_all_uses_with(item)
    sort_nodes(program.graph)
    bodies = {region: body for region, body, _ in built}
    for node in program.graph.nodes:
        if node.target in bodies:
            _keep_used_outputs(node, bodies[node.target])


def _build(group: Group, rows: dict[Node, Rows]) -> tuple[Region, fx.Graph, list[Node]]:
    inputs: dict[tuple[Node, Domain], Value] = {}
    values: dict[Node, Value] = {}

    def read(x: Node, by_row: bool) -> Value:
        domain = operand_rows(node, rows[node]).domain if by_row else Domain.NONE
        if x in values and rows[x].domain is domain:
            return values[x]
        return inputs.setdefault((x, domain), input_value(x, domain, len(inputs)))

    for node in group.members:
        values[node] = lower(node, rows[node].domain, read)
    operands = [x for x, _ in inputs]

    body = fx.Graph()
    copies = {x: body.placeholder(f"input{i}") for i, x in enumerate((group.graph, *operands))}
    for node in group.members:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output([copies[x] for x in group.results])

    outputs = [values[x] for x in group.results]
    resident = {x for (node, _), x in inputs.items() if is_resident(node)}
    region = Region(list(inputs.values()), outputs, group.dtype, value(group.graph).bipartite, resident=resident)
    region.input_types = [value(x).dtype for x in operands]
    types = {value(x).dtype for x in group.members} - {torch.bool}
    region.storage = types.pop() if len(types) == 1 and group.dtype not in types else None
    return region, body, operands


def is_resident(node: Node) -> bool:
    """Whether the value is an input or a result of the program, or a view of one."""
    while has_role(node, Role.ROW_VIEW):
        node = node.args[0]
    return node.op == "placeholder" or calls(node, ops.held)


def _keep_used_outputs(call: Node, body: fx.Graph) -> None:
    region, users = call.target, sorted(call.users, key=lambda user: user.args[1])
    used = [user.args[1] for user in users]
    output: Node = body.output_node()
    output.args = ([output.args[0][position] for position in used],)
    region.outputs = [region.outputs[position] for position in used]
    region.reference, region.output_types = Runner(body), [value(user).dtype for user in users]
    info(call).value = [value(user) for user in users]
    for position, user in enumerate(users):
        user.args = (call, position)
