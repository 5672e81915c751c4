"""The running state of a sum or a maximum."""

from collections.abc import Callable

from gnnopt.ir.values import AMAXIMA, Op, Value
from gnnopt.kernels.cpu import lanes
from gnnopt.kernels.cpu.expressions import Expressions, Scope


class Cells:
    """A mutable row: vector variables if narrow, else scratch memory padded to whole vectors."""

    def __init__(self, code: Expressions, like: Value, stem: str, initial: str, scope: Scope) -> None:
        self._code, self._like = code, like
        self._names = [] if code.is_wide(like) else [code.fresh(stem) for _ in range(code.count(like))]
        self._pointer = "" if self._names else code.allocate(like)
        if self._names:
            scope.lines.extend(f"vec {name} = {initial};" for name in self._names)
        else:
            scope.lines.append(f"for (int step = 0; step < {like.size}; step += LANES) {self.set(None, initial)}")

    def get(self, k: int | None) -> str:
        return f"load({self._pointer} + step)" if k is None else self._names[k]

    def set(self, k: int | None, expression: str) -> str:
        return f"store({self._pointer} + step, {expression});" if k is None else f"{self._names[k]} = {expression};"

    def settle(self) -> list[str]:
        """Close the padding once updates are over."""
        size, width = self._like.size, self._code.width
        if self._names or size % width == 0:
            return []
        return [f"store({self._pointer} + {size - width}, load({self._pointer} + {size // width * width}));"]

    def save(self, pointer: str) -> list[str]:
        size, width = self._like.size, self._code.width
        if not self._names:
            return [f"memcpy({pointer}, {self._pointer}, {size} * sizeof(real));"]
        return [line for k, name in enumerate(self._names) for line in lanes.store(pointer, size, width, k, name)]

    def restore(self, pointer: str) -> list[str]:
        size, width = self._like.size, self._code.width
        if not self._names:
            return [f"memcpy({self._pointer}, {pointer}, {size} * sizeof(real));"]
        return [f"{name} = {lanes.load(pointer, size, width, k)};" for k, name in enumerate(self._names)]

    def publish(self, x: Value) -> None:
        """From here on, these cells are the value `x`."""
        if self._names:
            self._code.scope(x).known.update({(x, k): name for k, name in enumerate(self._names)})
        else:
            self._code.located[x] = self._pointer


class Accumulator:
    """One sum, or one maximum with or without its winner, of `term`."""

    def __init__(self, code: Expressions, results: list[Value], scope: Scope) -> None:
        self._code, self._results = code, results
        self.term = results[0].args[0]
        self._is_sum = results[0].op in (Op.EDGE_SUM, Op.TOTAL)
        self.cells = [Cells(code, self.term, *(("sum", "splat(0)") if self._is_sum else ("max", "splat(-INF)")), scope)]
        if any(x.op is Op.EDGE_ARGMAX for x in results):
            self.cells.append(Cells(code, self.term, "winner", "splat_id(-1)", scope))
        self.size = len(self.cells) * self.term.size

    def update(self, scope: Scope) -> None:
        self._code.each_vector(self.term, scope, self._step)

    def _step(self, read: Callable[[Value], str], k: int | None) -> list[str]:
        state, *winners = self.cells
        if self._is_sum:
            total = state.get(k)
            for summand in self._code.summands(self.term):
                total = self._code.added(total, summand, read)
            return [state.set(k, total)]
        term = read(self.term)
        lines = [w.set(k, f"v_where(v_gt({term}, {state.get(k)}), splat_id(edge), {w.get(k)})") for w in winners]
        larger = "v_max_or_nan" if self._results[0].op in AMAXIMA else "v_max"
        return [*lines, state.set(k, f"{larger}({term}, {state.get(k)})")]

    def settle(self) -> list[str]:
        return [line for cells in self.cells for line in cells.settle()]

    def save(self, pointer: str) -> list[str]:
        return [line for i, c in enumerate(self.cells) for line in c.save(lanes.at(pointer, i * self.term.size))]

    def restore(self, pointer: str) -> list[str]:
        return [line for i, c in enumerate(self.cells) for line in c.restore(lanes.at(pointer, i * self.term.size))]

    def merge(self, into: str, source: str) -> str:
        if self._is_sum:
            return f"merge_sum({into}, {source}, {self.term.size});"
        return f"merge_max({into}, {source}, {self.term.size}, {len(self.cells) - 1});"

    def publish(self) -> None:
        for x in self._results:
            self.cells[x.op is Op.EDGE_ARGMAX].publish(x)
