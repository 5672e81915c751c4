"""A region as generated Triton, and the choice of each kernel's settings."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.graph.structure import Structure
from gnnopt.ir.region import Region
from gnnopt.ir.values import Value
from gnnopt.kernels.launch import Code
from gnnopt.kernels.plan import Schedule
from gnnopt.kernels.triton import tuning
from gnnopt.kernels.triton.calls import Ready, TritonLauncher, Variant
from gnnopt.kernels.triton.footprint import Footprint
from gnnopt.kernels.triton.parts import CutKernel, in_parts
from gnnopt.kernels.triton.printer import Printed
from gnnopt.kernels.triton.settings import Settings, block_for
from gnnopt.kernels.triton.splitting import split

_REALS = {torch.float32: "tl.float32", torch.float64: "tl.float64"}


class TritonCode(Code, TritonLauncher):
    def __init__(self, region: Region, device: torch.device) -> None:
        super().__init__(region, device)
        self._launchers = [_Launcher(self, kernel) for kernel in self._kernels]
        self.sources = [launcher.printed(tuning.DEFAULT.unroll).source for launcher in self._launchers]

    def scheduled(self, region: Region) -> Schedule:
        shared = super().scheduled(region)
        self._kernels = [piece for kernel in shared.kernels for piece in split(in_parts(kernel))]
        return Schedule(list(self._kernels), shared.outputs)

    def sweeps(self, position: int) -> int:
        return len(self._launchers[position].printed(tuning.DEFAULT.unroll).sweeps)

    def integer_type(self, x: Value) -> torch.dtype:
        return torch.bool if x.kind == "mask" else torch.int32

    def default_variants(self) -> list[Variant]:
        return [launcher.variant(tuning.DEFAULT) for launcher in self._launchers]

    def default(self, position: int) -> Ready:
        return self._launchers[position].ready(tuning.DEFAULT)

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        launcher = self._launchers[position]
        launcher.ready(launcher.settings(graph, rows, buffers)).run(graph, rows, buffers)


class _Launcher:
    """One kernel, under any settings."""

    def __init__(self, code: TritonCode, kernel: CutKernel) -> None:
        self._code, self._kernel, self._footprint = code, kernel, Footprint.of(kernel)
        self._totals = {x: len(kernel.reads) + kernel.writes.index(x) for x in kernel.all_totals}
        self._printed: dict[int, Printed] = {}
        self._ready: dict[Settings, Ready] = {}
        self._chosen: dict[Any, Settings] = {}

    def printed(self, unroll: int) -> Printed:
        if unroll not in self._printed:
            self._printed[unroll] = Printed(
                self._kernel, _REALS[self._code.region.dtype], unroll, self._code.narrow_names
            )
        return self._printed[unroll]

    def variant(self, settings: Settings) -> Variant:
        printed, block = self.printed(settings.unroll), block_for(self._kernel, self._footprint, settings)
        totals = tuple(tuple(self._totals[x] for x in own) for own in printed.totals)
        code = self._code
        partials = tuple(
            (x.shape, code.region.dtype if x in code.narrow else code.dtype_of(x)) for x in printed.partials
        )
        return Variant(printed.source, tuple(printed.names), totals, partials, *block, settings.window)

    def ready(self, settings: Settings) -> Ready:
        if settings not in self._ready:
            self._ready[settings] = Ready(self.variant(settings), self._kernel.side, self._code.device)
        return self._ready[settings]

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
            times: dict[Variant, float] = {}

            def measure(settings: Settings) -> float:
                if (variant := self.variant(settings)) not in times:
                    times[variant] = timer.milliseconds(partial(self.ready(settings).run, graph, rows, buffers))
                return times[variant]

            self._chosen[key] = tuning.best_settings((self.printed(1).source, key), timer.device, measure)
        return self._chosen[key]
