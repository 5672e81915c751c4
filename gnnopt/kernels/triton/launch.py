"""Launches generated Triton. Nothing here waits for the device once a graph's tables and its settings are known."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.graph.tasks import divide
from gnnopt.ir.region import Region
from gnnopt.ir.values import Value
from gnnopt.kernels.launch import Code
from gnnopt.kernels.plan import Kernel
from gnnopt.kernels.triton import modules, tuning
from gnnopt.kernels.triton.printer import Printed
from gnnopt.kernels.triton.settings import Footprint, Settings, block_for

_REALS = {torch.float32: "tl.float32", torch.float64: "tl.float64"}
_MAX_SUMMING_PROGRAMS = 8192
"""Enough to fill a device. It is the same on all of them, and so are the totals."""


class TritonCode(Code):
    reads_halves = True

    def __init__(self, region: Region, device: torch.device) -> None:
        super().__init__(region, device)
        self._launchers = [_Launcher(self, kernel) for kernel in self.schedule.kernels]
        self.sources = [launcher.printed(tuning.DEFAULT.unroll).source for launcher in self._launchers]

    def sweeps(self, position: int) -> int:
        return len(self._launchers[position].printed(tuning.DEFAULT.unroll).sweeps)

    def integer_type(self, x: Value) -> torch.dtype:
        return torch.bool if x.kind == "mask" else torch.int32

    def prepare(self, graph: Structure, side: Side) -> None:
        graph.grouped(side, self.device)

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        launcher = self._launchers[position]
        launcher.run(launcher.variant(launcher.settings(graph, rows, buffers)), graph, rows, buffers)


class _Variant(NamedTuple):
    """Settings that give equal variants launch the same machine code in the same way."""

    functions: tuple[Any, ...]
    totals: tuple[tuple[Value, ...], ...]
    """Those that each function adds to."""
    rows: int
    warps: int
    window: int


class _Tables(NamedTuple):
    """The arguments with which the chunks of hubs and then the rows walk a graph, each ending with their number."""

    chunks: Sequence[Any]
    rows: Sequence[Any]


class _Launcher:
    """One kernel, under any settings."""

    def __init__(self, code: TritonCode, kernel: Kernel) -> None:
        self._code, self._kernel, self._footprint = code, kernel, Footprint.of(kernel)
        self._totals = {x: len(kernel.reads) + kernel.writes.index(x) for x in kernel.all_totals}
        self._printed: dict[int, Printed] = {}
        self._variants: dict[Settings, _Variant] = {}
        self._chosen: dict[Any, Settings] = {}

    def printed(self, unroll: int) -> Printed:
        if unroll not in self._printed:
            self._printed[unroll] = Printed(self._kernel, _REALS[self._code.region.dtype], unroll)
        return self._printed[unroll]

    def variant(self, settings: Settings) -> _Variant:
        if settings not in self._variants:
            printed, block = self.printed(settings.unroll), block_for(self._kernel, self._footprint, settings)
            functions = tuple(getattr(modules.load_module(printed.source), name) for name in printed.names)
            self._variants[settings] = _Variant(functions, printed.totals, *block, settings.window)
        return self._variants[settings]

    def settings(self, graph: Structure, rows: int, buffers: list[Tensor]) -> Settings:
        """The search may run the kernel any number of times, since none reads what it writes."""
        is_small = not self._kernel.side or graph.num_edges * self._footprint.gathered < tuning.MIN_NUMBERS
        if is_small or torch.are_deterministic_algorithms_enabled():
            return tuning.DEFAULT
        # Graphs share their settings within a factor of four in edges, and of two in mean degree.
        sizes = graph.num_edges.bit_length() // 2, (graph.num_edges // rows).bit_length()
        if (key := (sizes, *[x.dtype for x in buffers])) not in self._chosen:
            if (timer := tuning.timer_for(self._code.device)) is None:
                return tuning.DEFAULT
            times: dict[_Variant, float] = {}

            def measure(settings: Settings) -> float:
                if (variant := self.variant(settings)) not in times:
                    times[variant] = timer.milliseconds(partial(self.run, variant, graph, rows, buffers))
                return times[variant]

            self._chosen[key] = tuning.best_settings((self.printed(1).source, key), timer.device, measure)
        return self._chosen[key]

    def _partials(self, chunks: int) -> list[Tensor]:
        return [self._code.empty(x, (chunks,)) for x in self.printed(tuning.DEFAULT.unroll).partials]

    @cached_property
    def _no_partials(self) -> list[Tensor]:
        """Without hubs nothing reads a partial result, but Triton wants a real address."""
        return self._partials(1)

    def _tables(self, graph: Structure, side: Side, window: int) -> _Tables:
        def build() -> _Tables:
            offsets, *edges = graph.grouped(side, self._code.device)
            rows, chunks = divide(offsets, window)
            return _Tables((chunks, *edges, len(chunks)), (rows, *edges, len(rows)))

        return graph.cache.get(("tasks", side, window, self._code.device), build)

    def run(self, variant: _Variant, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        functions, totals, block, warps, window = variant
        side = self._kernel.side
        of_chunks, of_rows = self._tables(*graph.locate(side), window) if side else ((0,), (rows,))
        if of_chunks[-1]:
            partials, walks = self._partials(of_chunks[-1]), [of_chunks] * (len(functions) - 1) + [of_rows]
        else:
            partials, walks, functions, totals = self._no_partials, [of_rows], functions[-1:], totals[-1:]
        if not self._totals:
            for function, walk in zip(functions, walks, strict=True):
                if grid := -(-walk[-1] // block):
                    modules.launch(function, (grid,), [*buffers, *partials, *walk], ROWS=block, num_warps=warps)
            return
        programs = [-(-walk[-1] // block) for walk in walks]
        programs = [min(n, _MAX_SUMMING_PROGRAMS) if own else n for n, own in zip(programs, totals, strict=True)]
        args, parts = [list(buffers) for _ in walks], {}
        for x, place in self._totals.items():
            shares = [n * (x in own) for n, own in zip(programs, totals, strict=True)]
            parts[place] = self._code.empty(x, (sum(shares),))
            for given, share in zip(args, parts[place].split(shares), strict=True):
                given[place] = share
        for function, given, walk, grid in zip(functions, args, walks, programs, strict=True):
            if grid:
                modules.launch(function, (grid,), [*given, *partials, *walk], ROWS=block, num_warps=warps)
        for place, part in parts.items():
            torch.sum(part, 0, out=buffers[place])
