"""Launches generated Triton. Nothing here waits for the device once a graph's tables are on it."""

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.graph.tasks import divide
from gnnopt.ir.region import Region
from gnnopt.ir.values import Value
from gnnopt.kernels.launch import Code
from gnnopt.kernels.triton import modules
from gnnopt.kernels.triton.printer import Printed

_REALS = {torch.float32: "tl.float32", torch.float64: "tl.float64"}
_MAX_SUMMING_PROGRAMS = 8192
"""Enough to fill a device. It is the same on all of them, and so are the totals."""


class TritonCode(Code):
    reads_halves = True

    def __init__(self, region: Region, device: torch.device) -> None:
        super().__init__(region, device)
        self._printed = [Printed(kernel, _REALS[region.dtype]) for kernel in self.schedule.kernels]
        self.sources = [printed.source for printed in self._printed]

    def sweeps(self, position: int) -> int:
        return len(self._printed[position].sweeps)

    def integer_type(self, x: Value) -> torch.dtype:
        return torch.bool if x.kind == "mask" else torch.int32

    def prepare(self, graph: Structure, side: Side) -> list[Tensor]:
        return graph.cache.get(("tasks", side, self.device), lambda: _upload(graph, side, self.device))

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        printed = self._printed[position]
        kernel, (block, warps), module = printed.kernel, printed.settings, modules.load_module(printed.source)
        tables: list[list[Tensor]] = [[]]
        chunks = 0
        if side := kernel.side:
            whole, pieces, *edges = self.prepare(graph, side)
            tables, chunks = [[pieces, *edges]] * len(printed.sweeps) + [[whole, *edges]], len(pieces)
        # Without hubs nothing reads a partial result, but Triton wants a real address.
        partials = [self.empty(x, (max(chunks, 1),)) for x in printed.partials]
        counts = [chunks] * len(printed.sweeps) + [rows]
        programs = [-(-count // block) for count in counts]
        programs = [
            min(n, _MAX_SUMMING_PROGRAMS) if totals else n for n, totals in zip(programs, printed.totals, strict=True)
        ]

        places = {x: len(kernel.reads) + kernel.writes.index(x) for x in kernel.all_totals}
        parts, args = {}, [list(buffers) for _ in counts]
        for x, place in places.items():
            shares = [n * (x in totals) for n, totals in zip(programs, printed.totals, strict=True)]
            parts[place] = self.empty(x, (sum(shares),))
            for given, share in zip(args, parts[place].split(shares), strict=True):
                given[place] = share
        for name, given, table, count, grid in zip(printed.names, args, tables, counts, programs, strict=True):
            if grid:
                function = getattr(module, name)
                modules.launch(function, (grid,), [*given, *partials, *table, count], ROWS=block, num_warps=warps)
        for place, part in parts.items():
            torch.sum(part, 0, out=buffers[place])


def _upload(graph: Structure, side: Side, device: torch.device) -> list[Tensor]:
    edges = graph.adjacency(side)
    return [torch.from_numpy(ids).to(device) for ids in (*divide(edges.offsets), edges.neighbours, edges.edge_ids)]
