"""Launches generated Triton. Nothing here waits for the device once a graph's tables are known."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.kernels.sequence import Launcher
from gnnopt.kernels.triton import modules
from gnnopt.kernels.triton.building import Build, build_all

_MAX_SUMMING_PROGRAMS = 8192
"""Enough to fill a device. It is the same on all of them, and so are the totals."""


class TritonLauncher(Launcher):
    _is_built = False

    @abstractmethod
    def default(self, position: int) -> "Ready":
        """A kernel under its default settings."""

    def builds(self, graph: Structure) -> Iterator[Build]:
        """What a run on that graph launches by default."""
        for position, launch in enumerate(self.sequence.launches):
            yield from self.default(position).builds(graph, [self.sequence.buffers[i].dtype for i in launch.buffers])

    def run(self, graph: Structure, tensors: Iterable[Tensor]) -> list[Tensor]:
        if not self._is_built and not modules.INTERPRETED:
            build_all(self.builds(graph), self.device)
            self._is_built = True
        return super().run(graph, tensors)

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        self.default(position).run(graph, rows, buffers)

    def prepare(self, graph: Structure, side: Side) -> None:
        graph.grouped(side, self.device)


class Variant(NamedTuple):
    """Settings that give equal variants launch the same machine code in the same way."""

    source: str
    names: tuple[str, ...]
    totals: tuple[tuple[int, ...], ...]
    """The buffers that each function adds to. The last has them all."""
    partials: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    """The shape and type of each result of a hub's chunk."""
    rows: int
    warps: int
    window: int


class _Tables(NamedTuple):
    """The arguments with which the chunks of hubs and then the rows walk a graph, each ending with their number."""

    chunks: Sequence[Any]
    rows: Sequence[Any]


class Ready:
    def __init__(self, variant: Variant, side: Side | None, device: torch.device) -> None:
        self._variant, self._side, self._device = variant, side, device
        self._functions = tuple(getattr(modules.load_module(variant.source), name) for name in variant.names)

    def _partials(self, chunks: int) -> list[Tensor]:
        return [
            torch.empty((chunks, *shape), dtype=dtype, device=self._device) for shape, dtype in self._variant.partials
        ]

    @cached_property
    def _no_partials(self) -> list[Tensor]:
        """Without hubs nothing reads a partial result, but Triton wants a real address."""
        return self._partials(1)

    def _tables(self, graph: Structure, side: Side, window: int) -> _Tables:
        def build() -> _Tables:
            _, *edges = graph.grouped(side, self._device)
            rows, chunks = graph.end(side, self._device).tasks(window)
            return _Tables((chunks, *edges, len(chunks)), (rows, *edges, len(rows)))

        return graph.cache.get(("tasks", side, window, self._device), build)

    def builds(self, graph: Structure, types: list[torch.dtype]) -> list[Build]:
        """For buffers of those types. Only a graph with hubs needs the functions that take their chunks."""
        source, names, _, partials, block, warps, window = self._variant
        *arrays, chunks = self._tables(*graph.locate(self._side), window).chunks if self._side else (0,)
        every = (*types, *(dtype for _, dtype in partials), *(x.dtype for x in arrays))
        return [Build(source, name, every, block, warps) for name in (names if chunks else names[-1:])]

    def run(self, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        (_, _, totals, _, block, warps, window), functions, side = self._variant, self._functions, self._side
        of_chunks, of_rows = self._tables(*graph.locate(side), window) if side else ((0,), (rows,))
        if of_chunks[-1]:
            partials, walks = self._partials(of_chunks[-1]), [of_chunks] * (len(functions) - 1) + [of_rows]
        else:
            partials, walks, functions, totals = self._no_partials, [of_rows], functions[-1:], totals[-1:]
        if not totals[-1]:
            for function, walk in zip(functions, walks, strict=True):
                if grid := -(-walk[-1] // block):
                    modules.launch(function, (grid,), [*buffers, *partials, *walk], ROWS=block, num_warps=warps)
            return
        programs = [-(-walk[-1] // block) for walk in walks]
        programs = [min(n, _MAX_SUMMING_PROGRAMS) if own else n for n, own in zip(programs, totals, strict=True)]
        args, parts = [list(buffers) for _ in walks], {}
        for place in totals[-1]:
            shares = [n * (place in own) for n, own in zip(programs, totals, strict=True)]
            parts[place] = buffers[place].new_empty((sum(shares), *buffers[place].shape))
            for given, share in zip(args, parts[place].split(shares), strict=True):
                given[place] = share
        for function, given, walk, grid in zip(functions, args, walks, programs, strict=True):
            if grid:
                modules.launch(function, (grid,), [*given, *partials, *walk], ROWS=block, num_warps=warps)
        for place, part in parts.items():
            torch.sum(part, 0, out=buffers[place])
