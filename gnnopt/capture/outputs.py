"""Keeps what the caller can see of a program's results: their gradients, strides, shared memory and independence."""

import operator
from collections import Counter
from collections.abc import Iterator

import networkx as nx
import torch
from torch import Tensor

from gnnopt.capture.copies import order_of_fake
from gnnopt.capture.gradients import drop_unused_graphs
from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.ir import gradients, ops
from gnnopt.ir.info import info, set_info
from gnnopt.ir.program import Node, Program, calls, has_effect, is_tensor, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import entry_of

aten = torch.ops.aten


def _is_differentiable(node: Node) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in pytree.tree_leaves(info(node).value))


def _is_view(node: Node) -> bool:
    target = node.args[0].target if calls(node, operator.getitem) else node.target
    return getattr(target, "is_view", False)


def _chain(node: Node) -> list[Node]:
    """The value whose memory it is, and then each view down to this one."""
    chain = [node]
    while _is_view(chain[-1]):
        chain.append(chain[-1].args[0])
    return chain[::-1]


def hold_outputs(program: Program, saved: set[int]) -> set[Node]:
    """Returns the inputs that some result is a view of. `saved` has the storages that eager keeps for backward.

    No pass rewrites across a node with an effect. So a result that is used further becomes one, and its gradient then
    passes through the very tensor that the caller holds.
    """
    drop_unused_graphs(program)
    graph = program.graph
    output: Node = graph.output_node()
    live = closure([output, *filter(has_effect, graph.nodes)], "all_input_nodes") | set(filter(has_effect, graph.nodes))
    chains = [_chain(node) for node in output.args[0]]
    sharers = Counter(chain[0] for chain in chains)
    inputs = (value(x) for x in graph.find_nodes(op="placeholder") if is_tensor(x))
    has_odd_input = any(x.is_floating_point() and order_of_fake(x) for x in inputs)
    pinned: dict[Node, Node] = {}

    def after(node: Node, target: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Node:
        with graph.inserting_before(next(x for x in _following(node) if x.op != "placeholder")):
            made = graph.call_function(target, args, kwargs)  # type: ignore[arg-type]
        set_info(made, info(node), effect=True)
        return made

    def pin(node: Node, base: Node | None) -> Node:
        if base is not None:
            made = after(max(node, base), node.target, (base, *node.args[1:]), node.kwargs)
        elif node.op == "placeholder" or calls(node, aten.copy_.default, gradients.track):
            return node
        else:
            made = after(node, ops.held, (node, order_of_fake(value(node))), {})
        if _is_differentiable(node):
            users = [x for x in node.users if x is not made and x is not output]
            # The caller may edit it in place, which must not reach a tensor that only our backward keeps.
            is_exposed = base is None and storage_of(value(node)) not in saved and not live.isdisjoint(users)
            used = after(made, aten.clone.default, (made,), {}) if is_exposed else made
            for user in users:
                user.replace_input_with(node, used)
        return made

    for chain in chains:
        is_shared = sharers[chain[0]] > 1 or chain[0].op == "placeholder" or calls(chain[0], aten.copy_.default)
        is_used = _is_differentiable(chain[-1]) and not live.isdisjoint(chain[-1].users)
        if not (is_shared or is_used or has_odd_input or order_of_fake(value(chain[-1]))):
            continue
        base = None
        for node in chain if is_shared else chain[-1:]:
            base = pinned[node] = pinned.get(node) or pin(node, base)
    output.args = ([pinned.get(chain[-1], chain[-1]) for chain in chains],)
    return {chain[0] for chain in chains if chain[0].op == "placeholder"}


def _following(node: Node) -> Iterator[Node]:
    while True:
        yield (node := node.next)


def mark_branches(program: Program) -> None:
    """Eager can take the gradient of one result and later of another, if they share nothing that backward frees.

    Such branches get a number each, and are never fused or merged.
    """
    results = [node for node in program.graph.output_node().all_input_nodes if _is_differentiable(node)]
    if len(results) < 2:
        return
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    joined = nx.Graph()
    for node in filter(_is_differentiable, nodes):
        freed = [x for x in node.all_input_nodes if x in joined]
        keeps_nothing = _is_view(node) or (entry_of(node.target).linear_in and not calls(node, *ops.GRAPH_OPS))
        if freed or not keeps_nothing:
            joined.add_node(node)
            joined.add_edges_from((x, node) for x in freed)
    branches = [part for part in nx.connected_components(joined) if not part.isdisjoint(results)]
    if len(branches) < 2:
        return
    for number, part in enumerate(branches):
        for node in part:
            info(node).branch = number
    for node in reversed(nodes):
        if node not in joined and len(numbers := {info(user).branch for user in node.users}) == 1:
            info(node).branch = numbers.pop()
