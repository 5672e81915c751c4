"""Finds the values whose gradient only the program itself wants.

    pos = track(pos); basis = f(pos); energy = g(basis, weights); forces = gradient(energy, pos)

The caller never sees `pos`. So a later backward pass, which is for the weights, need not go on into `basis`.
"""

from torch import Tensor

from gnnopt.ir import gradients
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, is_tensor, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.region import Region
from gnnopt.ir.registry import Role, has_role


def mark_dead_gradients(program: Program) -> None:
    nodes = list(program.graph.nodes)
    if not (taken := [node for node in nodes if calls(node, gradients.gradient)]):
        return
    given = [x for x in nodes if x.op == "placeholder" and isinstance(info(x).value, Tensor)]
    seen = {x for x in given if value(x).requires_grad} | set(program.graph.output_node().all_input_nodes)
    seen |= closure(seen, _receivers)
    tracked = {x for x in nodes if calls(x, gradients.track)}
    private = (tracked | closure(tracked, _receivers)) - seen
    last = taken[-1]
    dead = [x for x in nodes if x in private and x < last and is_tensor(x) and any(map(_asks, x.users))]
    last.args = (*last.args[:-1], dead)


def _receivers(node: Node) -> list[Node]:
    return [user for user in node.users if not calls(user, gradients.track)]


def _asks(user: Node) -> bool:
    """Whether its backward pass leaves out the gradients that are not wanted."""
    return isinstance(user.target, Region) or has_role(user, Role.PRODUCT)
