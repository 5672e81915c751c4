"""Prints matrix products, which want many rows at once, as a function that runs ahead of a kernel's own loop.

For `sum(tanh(relu(a[src] + b[dst]) W) V)`, whenever the loop over edges reaches the end of a block:

    for each edge of the next block: p[j] = relu(a[src] + b[dst])
    q = p W
    for each edge of the block: r[j] = tanh(q[j])
    s = r V

The loop itself then adds `s[j]` to its row. A block runs across rows, and all its arrays stay in the cache.
"""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field

from gnnopt.graph.formats import LOOKAHEAD
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.cpu import lanes
from gnnopt.kernels.cpu.expressions import Expressions, Scope
from gnnopt.kernels.cpu.loops import Supply, each_edge, prefetches_of
from gnnopt.kernels.cpu.shared_loops import together
from gnnopt.kernels.plan import Kernel, edge_values, stored_as, within

_BLOCKS = (96, 48, 24)
"""Rows in a block: the first whose arrays fit in `_CACHE_BYTES`. All are whole tiles of dense.c."""
_CACHE_BYTES = 192 << 10
_WIDEST_PANEL = 64
_MANY_SHARED = 24
_DEAR = V.FUNCTIONS | {Op.SUM, Op.DIV, Op.POW, Op.SURVIVES}
"""Operators whose results a later loop loads, where it would compute any other again."""


@dataclass
class _Step:
    """A loop that computes `held` for each row of a block, and then contractions of held values."""

    held: list[Value] = field(default_factory=list)
    contractions: list[Value] = field(default_factory=list)


class Producers:
    def __init__(self, code: Expressions, real_bytes: int, totals: dict[Value, int]) -> None:
        """`totals` has the place of each in a task's."""
        self._code, self._real_bytes = code, real_bytes
        self._totals = {x.args[0]: place for x, place in totals.items()}
        self._packed: dict[tuple[Value, bool], int] = {}
        self.bodies: list[list[str]] = []
        self.packing: list[str] = []
        self.packed_size = 0

    def supply(self, roots: list[Value], domain: Domain) -> Supply:
        """For the loop over the rows or edges of `domain` that computes these."""
        code, reads = self._code, set(self._code.kernel.reads)
        # Without sweeps, rows come in the order of memory.
        in_place = {x for x in reads if not code.kernel.sweeps and code.buffers[x] not in code.narrow}
        beside = _companions(roots, code.kernel, code.located) if code.kernel.sweeps else {}
        if not (steps := _steps(roots, domain, reads, code.located, in_place, beside)):
            return Supply([], {})
        made = [x for step in steps for x in step.held + step.contractions if x.op is not Op.OUTER]
        size = sum(x.size for x in made) * self._real_bytes
        # Each block reads all the matrices, so large ones want many rows, wherever those then lie.
        matrices = sum(x.args[0].shape[-1] * x.shape[-1] for step in steps for x in step.contractions)
        room = max(_CACHE_BYTES, matrices * self._real_bytes)
        block = next((rows for rows in _BLOCKS if rows * size <= room), _BLOCKS[-1])
        arrays = {x: code.allocate(x, block) for x in made}
        place, number = "j" if code.kernel.sweeps else "row", len(self.bodies)
        self.bodies.append(self._body(steps, arrays, place))
        start, stop = f"block{number}", f"stop{number}"
        code.task.lines.append(f"int64_t {start} = 0, {stop} = 0;")
        lines = [
            f"if (__builtin_expect({place} >= {stop}, 0)) {{",
            f"{start} = {place}, {stop} = {place} + {block} < last ? {place} + {block} : last;",
            f"produce{number}(call, task, {start}, {stop});",
            "}",
        ]
        return Supply(lines, {x: f"{array} + ({place} - {start}) * {x.size}" for x, array in arrays.items()})

    def _body(self, steps: list[_Step], arrays: dict[Value, str], place: str) -> list[str]:
        code, lines = self._code.ahead(), []
        rows = {x: f"{array} + ({place} - block) * {x.size}" for x, array in arrays.items()}
        for step in steps:
            code.row, code.edge, code.streams = Scope(), Scope(), {}
            with together(code):
                for x in step.held:
                    code.store(x, rows[x], code.scope(x))
            if step.held and code.kernel.sweeps:
                prefetches = prefetches_of(code, LOOKAHEAD // 4, self._real_bytes)
                lines += each_edge(code, "j = block; j < stop", prefetches + code.edge.lines)
            elif step.held:
                lines += ["for (int64_t row = block; row < stop; row++) {", *code.row.lines, "}"]
            lines += [self._contraction(x, arrays) for x in step.contractions]
            code.located |= {x: rows[x] for x in step.held + step.contractions if x in rows}
        self._code.scratch_size = code.scratch_size
        return [*code.task.lines, *lines]

    def _contraction(self, x: Value, arrays: dict[Value, str]) -> str:
        def block_of(operand: Value) -> str:
            operand = stored_as(operand)
            return arrays.get(operand) or f"{self._code.buffers[operand]} + block * {operand.size}"

        first, second = x.args
        depth, width = first.shape[-1], x.shape[-1]
        rows = "stop - block" if first.size == depth else f"(stop - block) * {first.size // depth}"
        if x.op is Op.OUTER:
            operands = f"{block_of(first)}, {block_of(second)}, {lanes.at('task->totals', self._totals[x])}"
            return f"call->dense->add_outer({rows}, {depth}, {width}, {operands});"
        if (second, x.attr) not in self._packed:
            self._packed[second, x.attr] = self.packed_size
            strides = f"1, {depth}" if x.attr else f"{width}, 1"
            matrix = f"call->buffer[{self._code.kernel.reads.index(stored_as(second))}]"
            into = lanes.at("packed", self.packed_size)
            self.packing.append(f"call->dense->pack({depth}, {width}, {strides}, {matrix}, {into});")
            self.packed_size += (depth + 1) * -(-width // _WIDEST_PANEL) * _WIDEST_PANEL
        packed = lanes.at("task->packed", self._packed[second, x.attr])
        return f"call->dense->multiply({rows}, {depth}, {width}, {block_of(first)}, {packed}, {arrays[x]});"


def _companions(roots: list[Value], kernel: Kernel, stashed: Container[Value]) -> dict[Value, list[Value]]:
    """For a product's operand that shares much work with the roots: what else is best computed in the same loop.

    In a tensor product's derivative, the gradients of the weights and of the rows are both made of the same sums.
    """
    reads = set(kernel.reads)
    values = [x for x in edge_values(roots, reads) if x not in reads]
    if not (products := {x for x in values if x.op in V.CONTRACTIONS}):
        return {}
    own = {x for x in edge_values(roots, reads | products) if x.op in V.POINTWISE and x.size > 1} - reads
    operands = dict.fromkeys(stored_as(x.args[0]) for x in values if x.op is Op.PRODUCT)
    shares = {x: own.intersection(edge_values([x], reads | products)) for x in operands}
    operand, shared = max(shares.items(), key=lambda pair: len(pair[1]), default=(None, set()))
    if operand is None or len(shared) < _MANY_SHARED:
        return {}
    loadable, blocked, following = set(kernel.indexed(reads)), {operand}, set(shared)
    for x in values:
        if x in stashed or (x.op is Op.GATHER and x not in loadable) or not blocked.isdisjoint(x.args):
            blocked.add(x)
        elif not following.isdisjoint(x.args):
            following.add(x)
    ends = [*roots, *(arg for x in values if x in blocked and x is not operand for arg in x.args)]
    found = [*dict.fromkeys(stored_as(x) for x in ends if x in following and x not in blocked)]
    return {operand: found} if 2 * sum(x.size for x in found) <= sum(x.size for x in shared) else {}


def _steps(
    roots: list[Value],
    domain: Domain,
    reads: set[Value],
    stashed: Container[Value],
    in_place: set[Value],
    beside: dict[Value, list[Value]],
) -> list[_Step]:
    """What is stashed belongs to the present row, and so serves the roots but no product.

    A product reads an operand that is `in_place` where it lies.
    """
    known = {x for x in V.walk(roots) if x in reads or x in stashed}
    wanted = [x for x in within(roots, domain, known) if x.op in V.CONTRACTIONS and x not in known]
    steps: list[_Step] = []
    depth: dict[Value, int] = {}
    for x in within([*itertools.chain(*beside.values()), *wanted], domain, reads):
        depth[x] = 0 if x in reads else max((depth.get(arg, 0) for arg in (*x.args, *beside.get(x, ()))), default=0)
        if x.op in V.CONTRACTIONS and x not in reads:
            steps += [_Step()] * (depth[x] == len(steps))
            steps[depth[x]].contractions.append(x)
            depth[x] += 1

    ready, computed_in = set(reads), dict[Value, _Step]()
    for step in [*steps, None] if steps else ():
        operands = [stored_as(y) for x in step.contractions for y in x.args if y.domain is domain] if step else roots
        operands = [*operands, *(y for x in operands for y in beside.get(x, ()))]
        fresh = [x for x in dict.fromkeys(operands) if x not in ready or (step and x in reads - in_place)]
        fresh = [x for x in fresh if not any(x in other.held for other in steps)]
        dear = _dear(list(computed_in), ready)
        for x in within(fresh, domain, ready | dear):
            if x in dear and x not in ready:
                computed_in[x].held.append(x)
                ready.add(x)
        if step is not None:
            step.held += [x for x in fresh if x not in ready or x in reads]
            computed_in = dict.fromkeys(within(fresh, domain, ready), step) | computed_in
            ready.update(step.held, step.contractions)
    return steps


def _dear(values: list[Value], ready: set[Value]) -> set[Value]:
    found: set[Value] = set()
    for x in V.walk(values, ready):
        if x not in ready and (x.op in _DEAR or any(arg in found and arg.domain is x.domain for arg in x.args)):
            found.add(x)
    return {x for x in values if x in found and x.op not in V.IDENTITIES and x.op is not Op.EXPAND}
