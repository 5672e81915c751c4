"""Prints work on many wide values as few loops over their columns, so that they share what they have in common.

    a += x * y, b += x * y * w, s = sum(x * g)   ->   for (column ...) { t = x * y; a += t; b += t * w; sums += x * g; }

A loop ends only where something needs a whole row of it: a sum along the row, a concatenation or another layout.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gnnopt.ir import values as V
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.cpu import lanes, nests
from gnnopt.kernels.cpu.expressions import Action, Expressions, Scope
from gnnopt.kernels.plan import Kernel

_MANY_VALUES = 96


def rolled_size(kernel: Kernel, width: int) -> int | None:
    """The least size of a wide value, in a kernel whose source would otherwise grow with its many rows of one size."""
    sizes = Counter(x.size for x in V.walk(kernel.roots(), set(kernel.reads)) if x.op in V.POINTWISE and x.size > width)
    if max(sizes.values(), default=0) < _MANY_VALUES:
        return None
    return min(size for size, count in sizes.items() if 3 * count >= _MANY_VALUES)


@contextmanager
def together(code: Expressions) -> Iterator[None]:
    """What is printed for each vector of a value inside comes at the end, in any order."""
    actions = code.waiting = []
    yield
    code.waiting = None
    _Plan(code, actions).print()


class _Plan:
    def __init__(self, code: Expressions, actions: list[Action]) -> None:
        self._code, self._actions = code, actions
        self._parts: dict[Value, list[tuple[int, Value]]] = {}
        self._operands: dict[Value, list[Value]] = {}

    def __contains__(self, x: object) -> bool:
        """Whether the value needs no computing."""
        assert isinstance(x, Value)
        known = self._code.scope(x).known
        return (x, 0) in known or (x, "array") in known or self._code.address(x) is not None

    def _is_looped(self, x: Value) -> bool:
        return self._code.is_wide(x) and x.op in V.POINTWISE and x not in self._parts and x not in self

    def _is_looped_sum(self, x: Value) -> bool:
        if x.op is not Op.SUM or x.size > 1 or x in self:
            return False
        return self._code.is_wide(x.args[0]) and not x.args[0].size % self._code.width

    def _needed(self) -> list[Value]:
        code = self._code
        needed = {code.resolve(action.x) for action in self._actions}
        order = V.walk([action.x for action in self._actions], self)
        for x in (x for x in reversed(order) if x in needed):
            if x in self:
                self._operands[x] = []
            elif code.is_wide(x) and (parts := nests.concatenated(x, self)):
                self._parts[x], self._operands[x] = parts, [code.resolve(part) for _, part in parts]
            else:
                self._operands[x] = [code.resolve(arg) for arg in x.args]
            needed.update(self._operands[x])
        return [x for x in order if x in needed]

    def print(self) -> None:
        code = self._code
        levels: dict[Value, int] = defaultdict(int)
        kept: dict[int, dict[Value, None]] = defaultdict(dict)
        """By level: the results that its loops must leave."""
        for x in self._needed():
            is_made = x in self._parts or self._is_looped_sum(x)
            levels[x] = 0
            for arg in self._operands[x]:
                follows = is_made or (self._is_looped(x) and code.scope(x) is code.scope(arg))
                if is_stored := self._is_looped(arg) and not follows:
                    kept[levels[arg]][arg] = None
                levels[x] = max(levels[x], levels[arg] + is_stored)
            if is_made:
                kept[levels[x]][x] = None
                levels[x] += 1
        for level in range(max(levels.values(), default=0) + 1):
            self._print_level(list(kept[level]), [x for x in self._actions if levels[code.resolve(x.x)] == level])

    def _print_level(self, kept: list[Value], actions: list[Action]) -> None:
        code, arrays = self._code, {}
        sums: dict[Scope, dict[Value, str]] = defaultdict(dict)
        work = code.waiting = []
        for x in kept:
            scope = code.scope(x)
            if x.op is Op.SUM:
                name = sums[scope][x] = code.fresh("sum")
                scope.lines.append(f"vec {name} = {lanes.ZERO};")
                work.append(_summed(code, name, x.args[0], scope))
                continue
            arrays[x], parts = code.allocate(x), self._parts.get(x, [(0, x)])
            if sum(part.size for _, part in parts) < x.size:
                scope.lines.append(f"memset({arrays[x]}, 0, {x.size} * sizeof(real));")
            for start, part in parts:
                code.store(part, lanes.at(arrays[x], start), scope)
        code.waiting = None
        groups: dict[tuple[Scope, int], list[Action]] = defaultdict(list)
        for action in work + actions:
            groups[action.scope, action.x.size * code.is_wide(action.x)].append(action)
        for (_, size), group in groups.items():
            for shared in [group] if size else [[action] for action in group]:
                code.print_actions(shared)
        for x, pointer in arrays.items():
            code.scope(x).known[x, "array"] = pointer
        for scope, names in sums.items():
            self._finish_sums(scope, names)

    def _finish_sums(self, scope: Scope, names: dict[Value, str]) -> None:
        """Several vectors are summed along their lanes at once."""
        code, width, pending = self._code, self._code.width, iter(names.items())

        def let(expression: str) -> str:
            return code.let(scope, expression)

        while batch := list(itertools.islice(pending, width)):
            vectors = [name for _, name in batch]
            targets = [k for k in range(len(batch)) for _ in range(width)]
            (packed,) = lanes.reduce(
                targets,
                len(batch),
                width,
                code.block,
                vectors.__getitem__,
                lambda name, k, vectors=vectors: let(f"{name} + {vectors[k]}"),  # type: ignore[misc]
                let,
            )
            for k, (x, _) in enumerate(batch):
                scope.known[x, 0] = lanes.pick([(packed, lanes.locate(k, len(batch), width, 0)[1])] * width, let)


def _summed(code: Expressions, name: str, x: Value, scope: Scope) -> Action:
    return Action(x, scope, lambda read, _: [f"{name} = {code.added(name, x, read)};"])
