"""Calls built kernels through driver.c."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.kernels.cpu import edges, locality
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.sequence import Launcher, Sequence

_NO_EDGES = (0,) * 10


class CpuLauncher(Launcher):
    _toolchain: Toolchain

    @abstractmethod
    def libraries(self) -> list[ctypes.CDLL]:
        """driver.c; dense.c, if some kernel takes products; and each kernel."""

    @cached_property
    def _entries(self) -> list[tuple[Callable[..., int], int]]:
        """What runs each kernel, and the address of dense.c's routines if it takes products."""
        (driver, *libraries), launches = self.libraries(), self.sequence.launches
        return [
            (
                partial(driver.run, ctypes.byref(ctypes.c_char.in_dll(library, "kernel"))),
                ctypes.addressof(ctypes.c_char.in_dll(libraries[0], "routines")) if launch.has_products else 0,
            )
            for library, launch in zip(libraries[len(libraries) - len(launches) :], launches, strict=True)
        ]

    @cached_property
    def _traffic(self) -> locality.Traffic:
        return locality.Traffic.of(self.sequence)

    def run(self, graph: Structure, tensors: Iterable[Tensor]) -> list[Tensor]:
        if not locality.is_due(self, graph, self._traffic):
            return super().run(graph, tensors)
        if not self._traffic.repays_moving or not (moved := locality.renumbered(self._toolchain, graph)):
            return super().run(locality.Ordered(self._toolchain, graph), tensors)
        given = zip(self.sequence.buffers[: self.sequence.inputs], tensors, strict=True)
        results = super().run(moved.graph, [moved.inward(t) if x.rows in locality.NODES else t for x, t in given])
        wanted = zip(self.sequence.outputs, results, strict=True)
        return [moved.outward(t) if x.rows in locality.NODES else t for x, t in wanted]

    def prepare(self, graph: Structure, side: Side) -> None:
        self._tables(graph, side, False)

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        """Fill a `call_t` of driver.h."""
        side, (entry, routines) = self.sequence.launches[position].side, self._entries[position]
        tables = _NO_EDGES if side is None else self._tables(*graph.locate(side), bool(routines))
        words = (torch.get_num_threads(), rows, *tables, routines, *[buffer.data_ptr() for buffer in buffers])
        if entry((ctypes.c_int64 * len(words))(*words)):
            raise MemoryError("a kernel could not allocate its working memory")

    def _tables(self, graph: Structure, side: Side, is_heavy: bool) -> tuple[int, ...]:
        def describe() -> tuple[tuple[int, ...], edges.Work]:
            adjacency = edges.adjacency(self._toolchain, graph, side)
            work = edges.divide(self._toolchain, adjacency.offsets, is_heavy=is_heavy)
            order = 0 if (found := graph.cache.find("order")) is None else found.ctypes.data
            return (*work.counts, *(array.ctypes.data for array in adjacency), *work.addresses, order), work

        return graph.cache.get(("c", side, is_heavy), describe)[0]


class Prebuilt(CpuLauncher):
    """Kernels from the cache or from a file."""

    def __init__(self, sequence: Sequence, toolchain: Toolchain, libraries: Callable[[], list[ctypes.CDLL]]) -> None:
        super().__init__(sequence, torch.device("cpu"))
        self._toolchain, self._libraries = toolchain, libraries

    def libraries(self) -> list[ctypes.CDLL]:
        return self._libraries()
