"""Rewrites a program node by node, the earliest first, and looks again only near what has changed."""

import heapq
from collections.abc import Callable, Hashable, Iterable

from gnnopt.ir.program import Node, Program, has_effect, merge_key


class Worklist:
    """Rules count a value's users, so equal nodes are merged and unused ones erased after each rewrite."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._heap = [node for node in program.graph.nodes if node.op == "call_function"]
        self._waiting = set(self._heap)
        self._erased: set[Node] = set()
        self._by_key: dict[Hashable, Node] = {merge_key(node): node for node in self._heap}

    def rewrite(self, rule: Callable[[Program, Node], Node | None]) -> bool:
        """Returns whether anything changed."""
        changed = False
        while self._heap:
            self._waiting.remove(node := heapq.heappop(self._heap))
            if node in self._erased:
                continue
            last = node.prev
            with self._program.replacing(node):
                replacement = rule(self._program, node)
            made = []
            while (last := last.next) is not node:
                made.append(last)
            if replacement is not None:
                changed, users = True, node.replace_all_uses_with(replacement)
                self._erase_unused([node, *made])
                self._merge([*made, *users])
            else:
                self._erase_unused(made, revisit=False)
        return changed

    def _revisit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op == "call_function" and node not in self._waiting and node not in self._erased:
                self._waiting.add(node)
                heapq.heappush(self._heap, node)

    def _erase_unused(self, nodes: list[Node], *, revisit: bool = True) -> None:
        while nodes:
            node = nodes.pop()
            if node.op != "call_function" or node in self._erased:
                continue
            if not node.users and not has_effect(node):
                nodes += node.all_input_nodes
                self._program.graph.erase_node(node)
                self._erased.add(node)
            elif revisit and len(node.users) <= 2:
                self._revisit([node, *node.users, *(x for user in node.users for x in user.users)])

    def _merge(self, nodes: list[Node]) -> None:
        """These nodes are new or have new operands."""
        nodes.sort()
        while nodes:
            if (node := heapq.heappop(nodes)) in self._erased or node.op != "call_function":
                continue
            key = merge_key(node)
            other = self._by_key.get(key)
            if key is None or other is None or other is node or other in self._erased or merge_key(other) != key:
                self._by_key[key] = node
            else:
                node, later = sorted([node, other])
                self._by_key[key] = node
                for user in later.replace_all_uses_with(node):
                    heapq.heappush(nodes, user)
                self._erase_unused([later])
            self._revisit([node, *node.users])
