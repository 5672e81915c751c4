"""Prints a sweep's loops over a row's edges, and what they prefetch."""

import itertools
from typing import NamedTuple

from gnnopt.graph.formats import LOOKAHEAD
from gnnopt.ir.values import Value
from gnnopt.kernels.cpu import lanes
from gnnopt.kernels.cpu.accumulators import Accumulator
from gnnopt.kernels.cpu.block_loops import BlockLoop, block_loops
from gnnopt.kernels.cpu.expressions import Expressions, Scope
from gnnopt.kernels.cpu.shared_loops import together
from gnnopt.kernels.plan import Sweep

_BLOCK = LOOKAHEAD
"""The edges that several loops take in turn. Each prefetches for the next block, so that memory is never idle."""
LINE_BYTES = 64
_MAX_PREFETCHED_LINES = 16


class Supply(NamedTuple):
    """What is computed ahead for a loop: the lines that see to it at each turn, and where each value then lies."""

    lines: list[str]
    located: dict[Value, str]


class _Loop(NamedTuple):
    body: list[str]
    after: list[str]


def edge_loops(
    code: Expressions,
    sweep: Sweep,
    accumulators: list[Accumulator],
    stash: dict[Value, str],
    real_bytes: int,
    supply: Supply,
) -> list[str]:
    """C for the edges from `first` to `end`. `stash` has the address of each value that later sweeps will load."""
    code.streams, lasting = {}, dict(code.located)
    code.located |= supply.located
    in_memory = [*lasting, *code.kernel.reads]
    loops = (
        [_printed(code, loop) for loop in block_loops(sweep.roots(), in_memory, code.width)] if not supply.lines else []
    )
    code.edge = Scope(list(supply.lines))
    with together(code):
        for accumulator in accumulators:
            accumulator.update(code.edge)
        for x in sweep.stores:
            code.store(x, code.row_of(x), code.edge)
        for x, pointer in stash.items():
            code.store(x, pointer, code.edge)
    code.located = lasting | stash
    if not loops:
        return each_edge(code, "j = first; j < end", prefetches_of(code, LOOKAHEAD // 2, real_bytes) + code.edge.lines)

    loops.append(_Loop(code.edge.lines, []))
    prefetches = prefetches_of(code, _BLOCK, real_bytes)
    lengths = [0, *itertools.accumulate(len(loop.body) for loop in loops)]
    shares = itertools.pairwise(round(len(prefetches) * length / lengths[-1]) for length in lengths)
    lines = [
        f"for (int64_t block = first; block < end; block += {_BLOCK}) {{",
        f"const int64_t stop = block + {_BLOCK} < end ? block + {_BLOCK} : end;",
    ]
    for loop, (first, end) in zip(loops, shares, strict=True):
        lines += each_edge(code, "j = block; j < stop", prefetches[first:end] + loop.body) + loop.after
    return [*lines, "}"]


def each_edge(code: Expressions, bounds: str, body: list[str]) -> list[str]:
    ids = ", ".join(f"{name} = {array}[j]" for name, array in code.index_arrays().items())
    return [f"for (int64_t {bounds}; j++) {{", f"const int64_t {ids};", *body, "}"]


def _printed(code: Expressions, loop: BlockLoop) -> _Loop:
    code.edge, after = Scope(), []
    arrays = {x: code.allocate(x, _BLOCK) for x in loop.held + loop.functions}
    rows = {x: f"{array} + (j - block) * {x.size}" for x, array in arrays.items()}
    with together(code):
        for x in loop.held:
            code.store(x, rows[x], code.edge)
    for x in loop.functions:
        operand = arrays[x.args[0]]
        # The last vector reaches past the block's edges, where a stray denormal would be slow.
        code.task.lines.append(f"memset({operand}, 0, {_BLOCK * x.size} * sizeof(real));")
        after.append(f"for (int i = 0; i < (stop - block) * {x.size}; i += LANES) {{")
        after += [f"store({arrays[x]} + i, v_{x.op}(load({operand} + i)));", "}"]
    code.located = rows | code.located
    return _Loop(code.edge.lines, after)


def prefetches_of(code: Expressions, distance: int, real_bytes: int) -> list[str]:
    ahead = ((x, f"{code.index_arrays()[index]}[j + {distance}]") for x, index in code.streams)
    return [line for x, row in ahead for line in prefetch_row(code, x, row, real_bytes)]


def prefetch_row(code: Expressions, x: Value, row: str, real_bytes: int) -> list[str]:
    start = f"{code.buffers[x]} + (int64_t){row} * {x.size}"
    per_line = LINE_BYTES // (2 if code.buffers[x] in code.narrow else real_bytes)
    offsets = range(0, x.size, per_line)[:_MAX_PREFETCHED_LINES]
    return [f"__builtin_prefetch({lanes.at(start, offset)});" for offset in offsets]
