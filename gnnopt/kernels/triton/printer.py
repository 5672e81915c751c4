"""Prints one scheduled kernel as a Triton module. Nothing in it comes from the user's text.

A program takes a block of tasks, and each of its lane groups streams one task's edges. `chunks_k` runs sweep k on the
chunks of hubs and stores their partial results. `rows` runs every sweep on ordinary rows, and merges those of hubs.
"""

import textwrap

from gnnopt.graph.tasks import TASK_FIELDS
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.online import OnlineSweep, merge_sweeps
from gnnopt.kernels.triton.accumulators import Accumulators, add, declare, state_of
from gnnopt.kernels.triton.blocks import strides
from gnnopt.kernels.triton.expressions import Expressions, Scope, plus
from gnnopt.kernels.triton.parts import CutKernel

_SETTINGS = "count, ROWS: tl.constexpr, INDEX: tl.constexpr"
_INDEX_ARRAYS = {"neighbour": "neighbours", "edge": "edge_ids"}


class Printed:
    """A module's source, and what a launcher must know of it.

    Each function takes the kernel's reads, its writes and the `partials`; with sweeps, the graph; then the number of
    tasks. The buffer of a total has a row for each program, which the launcher sums.
    """

    def __init__(self, kernel: CutKernel, real: str, unroll: int, narrow: dict[Value, str]) -> None:
        self.kernel, self.real, self.unroll, self.narrow = kernel, real, unroll, narrow
        self.sweeps = merge_sweeps(kernel.sweeps)
        self.partials = [x for sweep in self.sweeps for x in state_of(sweep)]
        self.names = [*(f"chunks_{phase}" for phase in range(len(self.sweeps))), "rows"]
        functions = [_Function(self, phase) for phase in range(len(self.names))]
        self.totals = tuple(tuple(function.totals) for function in functions)
        """Those that each function adds to."""
        texts = [function.source() for function in functions]
        calls = sorted(set().union(*(function.code.calls for function in functions)))
        imports = ["import triton", "import triton.language as tl"]
        imports += [f"from gnnopt.kernels.triton.device import {', '.join(calls)}"] if calls else []
        self.source = "\n\n\n".join(["\n".join(imports), *reversed(texts)]) + "\n"


class _Function:
    def __init__(self, module: Printed, phase: int) -> None:
        self.module, self.phase, self.kernel = module, phase, module.kernel
        self.is_last = phase == len(module.sweeps)
        self.reads = {x: f"in{i}" for i, x in enumerate(self.kernel.reads)}
        self.writes = {x: f"out{i}" for i, x in enumerate(self.kernel.writes)}
        self.partials = {x: f"part{i}" for i, x in enumerate(module.partials)}
        self.code = Expressions(self.kernel, self.writes | self.reads, module.real, module.narrow)
        totals = self.kernel.all_totals if self.is_last else module.sweeps[phase].totals
        self.totals = {
            x: {part: declare(self.code, part.value, self.code.program) for part in self.kernel.parts[x]}
            for x in totals
        }

    def source(self) -> str:
        kernel, code = self.kernel, self.code
        for number, sweep in enumerate(self.module.sweeps[: self.phase + 1]):
            self._sweep(number, sweep)
        if self.is_last:
            for x in kernel.stores:
                self._write(x, code.scope(x))
            for x in kernel.totals:
                self._write(x, code.row)
        end = Scope()
        for x, names in self.totals.items():
            for (part, start), name in names.items():
                address = plus(f"{self.writes[x]} + program * {x.size}", start)
                code.store(address, part.shape, f"tl.sum({name}, 0, keep_dims=True)", end, strides(x.shape))

        work = [] if kernel.domain is Domain.NONE else [*self._tasks(), *code.row.lines]
        if self.totals:
            work = ["block = program", *_loop("block * ROWS < count", [*work, "block += tl.num_programs(0)"])]
        first = f"{'program' if self.totals else 'block'} = tl.program_id(0).to(INDEX)"
        graph = ["tasks", *_INDEX_ARRAYS.values()] if kernel.sweeps else []
        buffers = [*self.reads.values(), *self.writes.values(), *self.partials.values(), *graph]
        contents = (
            f"{name}: {x.domain.value} x {list(x.shape)}" for x, name in [*self.reads.items(), *self.writes.items()]
        )
        return "\n".join(
            [
                '@triton.jit(do_not_specialize=["count"])',
                f"def {self.module.names[self.phase]}({', '.join(buffers)}, {_SETTINGS}):",
                *_indented([*(f"# {line}" for line in textwrap.wrap("; ".join(contents), 110))] * self.is_last),
                *_indented([first, *code.program.lines, *work, *end.lines]),
            ]
        )

    def _write(self, x: Value, scope: Scope) -> None:
        for part in self.kernel.parts[x]:
            if x in self.totals:
                add(self.code, self.totals[x][part], part.value.args[0], scope)
            else:
                self.code.write(x, part, scope)

    def _tasks(self) -> list[str]:
        if not self.kernel.sweeps:
            return ["row = block * ROWS + tl.arange(0, ROWS)", "has_row = row < count"]
        fields = [
            f"{name} = tl.load(tasks + task * {len(TASK_FIELDS)} + {i}, mask=has_row, other=0).to(INDEX)"
            for i, name in enumerate(TASK_FIELDS)
        ]
        return ["task = block * ROWS + tl.arange(0, ROWS)", "has_row = task < count", *fields]

    def _sweep(self, number: int, sweep: OnlineSweep) -> None:
        code = self.code
        state = Accumulators(code, sweep)
        if self.is_last or number == self.phase:
            self._over_edges(sweep, state)
        if number == self.phase:
            for x, name in state.names.items():
                code.store(code.row_in(self.partials[x], "task", x), x.shape, name, code.row)
        elif state.names:
            code.edge = Scope("has_chunk")
            state.take_chunk(self.partials)
            code.row.lines += _steps(
                "chunks", ["has_chunk = step < chunks", "chunk = first_chunk + step", *code.edge.lines]
            )
            state.finish()

    def _over_edges(self, sweep: OnlineSweep, state: Accumulators) -> None:
        """A step loads for all its edges and then takes them in order, so unrolling changes no result."""
        code, unroll = self.code, self.module.unroll
        code.indices = set()
        further = {f"{x.attr[1]}_id": name for x, name in self.reads.items() if x.op is Op.ENDS}
        ids: list[str] = []
        loads: list[str] = []
        work: list[str] = []
        for copy in range(unroll):
            suffix = f"_{copy}" * (unroll > 1)
            code.edge = Scope(f"has_edge{suffix}", work, loads=loads, suffix=suffix)
            state.take_edge()
            for x in sweep.totals + sweep.stores:
                self._write(x, code.edge)
            # Each step fetches the next one's ids, so that a gather never waits for its own address.
            ids.append(f"has_edge{suffix} = {plus('step', copy)} < edges")
            ahead = f"step + {unroll + copy}"
            for kind, array in (_INDEX_ARRAYS | further).items():
                if kind in code.indices:
                    index, start = kind + suffix, f"{array} + first_edge"
                    code.row.lines.append(f"next_{index} = tl.load({plus(start, copy)}, mask=edges > {copy}, other=0)")
                    ids.append(f"{index} = next_{index}.to(INDEX)")
                    ids.append(f"next_{index} = tl.load({start} + {ahead}, mask={ahead} < edges, other=0)")
        code.row.lines += _steps("edges", ids + loads + work, unroll)


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _loop(condition: str, body: list[str]) -> list[str]:
    """Never a `for`: Triton 3.6's interpreter cannot take a range over loaded bounds."""
    return [f"while {condition}:", *_indented(body)]


def _steps(lengths: str, body: list[str], stride: int = 1) -> list[str]:
    return ["step = 0", f"steps = tl.max({lengths})", *_loop("step < steps", [*body, f"step += {stride}"])]
