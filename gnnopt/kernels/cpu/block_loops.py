"""Cuts a sweep's loop into several loops over a block of edges.

A function of a few numbers per edge, such as the exponential of attention scores, leaves most lanes idle. Between two
loops it runs on whole vectors, several edges to each. The loops are also shorter chains of dependent operations, so
the processor overlaps more edges. Where there is no such function, the extra loops cost more than they gain.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gnnopt.ir import values as V
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.plan import edge_values

_NARROW = 16
_MAX_HELD = 256
"""Numbers per edge, beyond which wide values are computed again."""
_WORTH_HOLDING = 3
"""Operations per number."""


@dataclass
class BlockLoop:
    """A loop that computes `held` for each edge of a block. Then come `functions`, each of one held value."""

    held: list[Value] = field(default_factory=list)
    functions: list[Value] = field(default_factory=list)


def block_loops(roots: list[Value], in_memory: Iterable[Value], lanes: int) -> list[BlockLoop]:
    """The loops that come before the one that computes `roots`."""
    ready = set(in_memory)
    values = [x for x in edge_values(roots, ready) if x not in ready]
    functions = {x for x in values if x.op in V.FUNCTIONS and x.size < lanes}
    if not functions:
        return []
    depth = _depths(values, functions)
    loops = [*(BlockLoop() for _ in range(int(max(depth.values())))), BlockLoop(roots)]
    for number in reversed(range(1, len(loops))):
        earlier = {x for x in values if (depth[x] <= number if x in functions else depth[x] % 1 and depth[x] < number)}
        for x in edge_values(loops[number].held, earlier | ready):
            if x in functions:
                _add(loops[int(depth[x]) - 1].functions, x)
                _add(loops[int(depth[x]) - 1].held, x.args[0])
            elif x in earlier:
                _add(loops[int(depth[x])].held, x)
    _hold_wide_values(loops, ready)
    return [loop for loop in loops[:-1] if loop.held]


def _add(values: list[Value], x: Value) -> None:
    if x not in values:
        values.append(x)


def _depths(values: list[Value], functions: set[Value]) -> dict[Value, float]:
    """The loop that can first compute each value, plus a half if it is narrow and follows a long sum there."""
    depth: dict[Value, float] = {}
    for x in values:
        before = max((depth.get(arg, 0) for arg in x.args), default=0)
        if x in functions:
            depth[x] = math.floor(before) + 1
        elif x.size > _NARROW:
            depth[x] = math.ceil(before)
        else:
            depth[x] = math.floor(before) + 0.5 if x.op is Op.SUM and x.args[0].size > _NARROW else before
    return depth


def _hold_wide_values(loops: list[BlockLoop], ready: set[Value]) -> None:
    """What one loop computes anyway, a later one may load."""
    computed_in: dict[Value, BlockLoop] = {}
    room = _MAX_HELD
    for loop in loops:
        worthwhile = {x for x in computed_in if x.op in V.POINTWISE and _work(x, ready) >= _WORTH_HOLDING * x.size}
        for x in edge_values(loop.held, ready | worthwhile):
            if x in worthwhile and x not in ready and x.size <= room:
                computed_in[x].held.append(x)
                ready.add(x)
                room -= x.size
        for x in edge_values(loop.held, ready):
            computed_in.setdefault(x, loop)
        ready.update(loop.held, loop.functions)


def _work(x: Value, ready: set[Value]) -> int:
    cone = (y for y in edge_values([x], ready) if y.op in V.POINTWISE and y not in ready)
    return sum(y.size * (_WORTH_HOLDING if y.op in V.FUNCTIONS else 1) for y in cone)
