"""Prints one scheduled kernel as a C file. Nothing in it comes from the user's text."""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, filterfalse

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.recursion import roomy
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.cpu import lanes
from gnnopt.kernels.cpu.accumulators import Accumulator
from gnnopt.kernels.cpu.edges import ROWS_AHEAD
from gnnopt.kernels.cpu.expressions import Expressions, Style
from gnnopt.kernels.cpu.loops import LINE_BYTES, edge_loops, prefetch_row
from gnnopt.kernels.cpu.producers import Producers
from gnnopt.kernels.cpu.shared_loops import rolled_size, together
from gnnopt.kernels.plan import Kernel, Sweep


@roomy
def print_kernel(
    kernel: Kernel, real_bytes: int, vector_bytes: int, narrow: dict[Value, str], *, is_exact: bool
) -> str:
    """The source of a function whose buffers are the kernel's reads and then its writes.

    `narrow` has the types of those in halves.h. With `is_exact`, a value rounds as it does in any other kernel.
    """
    return _Printer(kernel, real_bytes, vector_bytes, narrow, is_exact).source()


class _Printer:
    def __init__(
        self, kernel: Kernel, real_bytes: int, vector_bytes: int, narrow: dict[Value, str], is_exact: bool
    ) -> None:
        self.kernel, self.real_bytes, self.vector_bytes = kernel, real_bytes, vector_bytes
        self.reads = {x: f"in{i}" for i, x in enumerate(kernel.reads)}
        self.writes = {x: f"out{i}" for i, x in enumerate(kernel.writes)}
        rolled = rolled_size(kernel, width := vector_bytes // real_bytes)
        style = Style(width, 16 // real_bytes, rolled, fuses=bool(rolled) and not is_exact)
        buffers = self.writes | self.reads
        self.code = Expressions(kernel, buffers, style, {buffers[x]: narrow[x] for x in buffers if x in narrow})
        # A task's sums lie in the order of the buffers. dense.c adds an outer product to them directly.
        self.places = dict(
            zip(kernel.all_totals, accumulate((x.size for x in kernel.all_totals), initial=0), strict=False)
        )
        plain = [x for x in kernel.all_totals if x.args[0].op is not Op.OUTER]
        self.totals = {x: Accumulator(self.code, [x], self.code.task) for x in plain}
        self.producers = Producers(self.code, real_bytes, self.places)
        self.merges: list[str] = []
        self.partial_size = 0
        self.stash_size = sum(x.size for sweep in kernel.sweeps for x in sweep.stash)
        self.stash_used = 0

    def source(self) -> str:
        kernel, code = self.kernel, self.code
        for number, sweep in enumerate(kernel.sweeps):
            self._sweep(number, sweep)
        if not kernel.sweeps:
            lines, code.located = self.producers.supply(kernel.roots(), kernel.domain)
            code.row.lines += lines
        with together(code):
            for x in kernel.stores:
                self._store(x)
            for x in filter(self.totals.__contains__, kernel.totals):
                self.totals[x].update(code.row)
        flush = self._flush_totals()
        body = [
            *self._declarations(),
            *self._task_range(),
            *code.task.lines,
            *self._each_row(),
            *code.row.lines,
            "}",
            *["if (order) finish_lines();"] * any(map(self._fills_lines, kernel.stores)),
            *flush,
        ]
        return _indent(
            [
                *self._header(),
                *self._producers(),
                "",
                "static void run_rows(const call_t *call, const task_t *task) {",
                *body,
                "}",
                "",
                "static void merge_partials(int sweep, real *into, const real *from) {",
                *self.merges,
                "}",
                "",
                *self._description(),
            ]
        )

    def _fills_lines(self, x: Value) -> bool:
        is_real = self.writes[x] not in self.code.narrow
        return bool(self.kernel.sweeps) and is_real and not x.size * self.real_bytes % LINE_BYTES

    def _store(self, x: Value) -> None:
        code, pointer = self.code, f"{self.writes[x]} + row * {x.size}"

        def lines(read: Callable[[Value], str], k: int | None) -> list[str]:
            start = f"{pointer} + column" if k is None else lanes.at(pointer, k * code.width)
            return [f"store_lines(order != 0, {start}, {read(x)});"]

        if self._fills_lines(x):
            code.each_vector(x, code.row, lines)
        else:
            code.store(x, pointer, code.row)

    def _producers(self) -> list[str]:
        lines = ["", "static void pack_matrices(const call_t *call, real *packed) {", *self.producers.packing, "}"]
        for number, body in enumerate(self.producers.bodies):
            head = f"APART void produce{number}(const call_t *call, const task_t *task, int64_t block, int64_t stop) {{"
            lines += ["", head, *self._declarations(), *body, "}"]
        return lines

    def _header(self) -> list[str]:
        defines = [f"#define REAL_BITS {8 * self.real_bytes}", f"#define VECTOR_BYTES {self.vector_bytes}"]
        headers = ["vector", "dense", "driver", *["halves"] * bool(self.code.narrow)]
        return [*defines, *(f'#include "{name}.h"' for name in headers)]

    def _description(self) -> list[str]:
        sizes = {
            "sweeps": len(self.kernel.sweeps),
            "scratch": self.code.scratch_size,
            "packed": self.producers.packed_size,
            "stash": self.stash_size,
            "partial": self.partial_size,
            "first_total": len(self.reads) + len(self.writes) - len(self.places),
            "work": sum(x.size for x in V.walk(self.kernel.roots(), set(self.kernel.reads)) if x.op in V.POINTWISE),
        }
        return [
            f"static const int totals[] = {{{''.join(f'{x.size}, ' for x in self.places)}0}};",
            "const kernel_t kernel = {",
            "pack_matrices, run_rows, merge_partials, .totals = totals,",
            " ".join(f".{name} = {size}," for name, size in sizes.items()),
            "};",
        ]

    def _type(self, x: Value, name: str) -> str:
        return "int32_t" if x.op is Op.ENDS else self.code.narrow.get(name, "real")

    def _declarations(self) -> list[str]:
        buffers = [(f"const {self._type(x, name)}", x, name) for x, name in self.reads.items()]
        buffers += [(self._type(x, name), x, name) for x, name in self.writes.items() if x not in self.places]
        lines = [
            f"{kind} *const restrict {name} = call->buffer[{i}]; /* {x.domain.value} x {x.size} */"
            for i, (kind, x, name) in enumerate(buffers)
        ]
        if self.code.scratch_size:
            lines.append("real *const scratch = task->scratch;")
        if self.stash_size:
            lines.append("real *const restrict stash = task->stash;")
        if self.kernel.sweeps:
            lines.append("const int32_t *const neighbours = call->neighbours, *const edge_ids = call->edge_ids;")
        return lines

    def _task_range(self) -> list[str]:
        if not self.kernel.sweeps:
            return ["const int64_t last = task->end_row;"] * bool(self.producers.bodies)
        last = "const int64_t last = phase == WHOLE_ROWS ? call->offsets[task->end_row] : task->end_edge;"
        return ["const int phase = task->phase;", *[last] * bool(self.producers.bodies)]

    def _each_row(self) -> list[str]:
        if not self.kernel.sweeps:
            return ["for (int64_t row = task->first_row; row < task->end_row; row++) {"]
        own = dict.fromkeys([*self.code.own_rows, *filterfalse(self._fills_lines, self.kernel.stores)])
        later = f"order[place + {ROWS_AHEAD}]"
        return [
            "const int32_t *const order = call->order;",
            "for (int64_t place = task->first_row; place < task->end_row; place++) {",
            "const int64_t row = order ? order[place] : place;",
            "if (order) {",
            *(line for x in own for line in prefetch_row(self.code, x, later, self.real_bytes)),
            "}",
            "const int64_t first = phase == WHOLE_ROWS ? call->offsets[place] : task->first_edge;",
            "const int64_t end = phase == WHOLE_ROWS ? call->offsets[place + 1] : task->end_edge;",
        ]

    def _sweep(self, number: int, sweep: Sweep) -> None:
        code = self.code
        # A maximum and its winner are one accumulator.
        grouped: dict[tuple[Op, Value], list[Value]] = defaultdict(list)
        for x in sweep.reductions:
            grouped[Op.EDGE_MAX if x.op is Op.EDGE_ARGMAX else x.op, x.args[0]].append(x)
        accumulators = [Accumulator(code, results, code.row) for results in grouped.values()]
        stashed = {}
        for x in sweep.stash:
            stashed[x] = lanes.at(f"stash + (j - first) * {self.stash_size}", self.stash_used)
            self.stash_used += x.size
        totals = [self.totals[x] for x in sweep.totals if x in self.totals]
        supply = self.producers.supply(sweep.roots(), Domain.EDGE)
        loops = edge_loops(code, sweep, accumulators + totals, stashed, self.real_bytes, supply)

        saves, restores = [], []
        for accumulator in accumulators:
            into, source, partial, merged = (
                lanes.at(name, self.partial_size) for name in ("into", "from", "task->partial", "task->merged")
            )
            saves += accumulator.save(partial)
            restores += accumulator.restore(merged)
            self.merges.append(f"if (sweep == {number}) {accumulator.merge(into, source)}")
            self.partial_size += accumulator.size
            accumulator.publish()
        code.row.lines += [
            f"if (phase <= {number}) {{",
            *loops,
            *(line for accumulator in accumulators for line in accumulator.settle()),
            f"if (phase == {number}) {{",
            *saves,
            "continue;",
            "}",
            "} else {",
            *restores,
            "}",
        ]

    def _flush_totals(self) -> list[str]:
        """A hub's chunk is one task in several phases, so a task adds to its totals."""
        lines = []
        for x, total in self.totals.items():
            spare = self.code.allocate(x)
            lines += [*total.settle(), *total.save(spare), total.merge(lanes.at("task->totals", self.places[x]), spare)]
        return lines


def _indent(lines: list[str]) -> str:
    depth, text = 0, []
    for line in lines:
        depth -= line.startswith("}")
        text.append(line if line.startswith("#") or not line else "    " * depth + line)
        depth += line.endswith("{")
    return "\n".join(text) + "\n"
