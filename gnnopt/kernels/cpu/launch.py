"""Calls generated C."""

import ctypes
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.ir import values as V
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import load_libraries, source_for
from gnnopt.kernels.cpu.printer import print_kernel
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.launch import Code

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_NO_EDGES = (0,) * 9


def _compares(x: Value) -> bool:
    """Backward finds the edge that gave a maximum by computing it again."""
    return x.op in V.AMAXIMA or (x.op is Op.EQ and x.args[1].op is not Op.CONST)


class CpuCode(Code):
    def __init__(self, region: Region, toolchain: Toolchain) -> None:
        super().__init__(region, torch.device("cpu"))
        sizes, is_exact = (region.dtype.itemsize, toolchain.vector_bytes), any(map(_compares, V.walk(region.outputs)))
        self.sources = [print_kernel(x, *sizes, is_exact=is_exact) for x in self.schedule.kernels]
        self._toolchain = toolchain

    def wanted(self) -> list[str]:
        """The C of all that a run loads."""
        options = self._toolchain, self.region.dtype
        products = [source_for("dense.c", *options)] * any(x.contractions() for x in self.schedule.kernels)
        return [source_for("driver.c", *options, CHUNK_EDGES=edges.CHUNK_EDGES), *products, *self.sources]

    @cached_property
    def _entries(self) -> list[tuple[Callable[..., int], int]]:
        """What runs each kernel, and the address of dense.c's routines if it takes products."""
        driver, *libraries = load_libraries(self._toolchain, self.wanted())
        return [
            (
                partial(driver.run, ctypes.byref(ctypes.c_char.in_dll(library, "kernel"))),
                ctypes.addressof(ctypes.c_char.in_dll(libraries[0], "routines")) if kernel.contractions() else 0,
            )
            for library, kernel in zip(
                libraries[len(libraries) - len(self.sources) :], self.schedule.kernels, strict=True
            )
        ]

    def integer_type(self, x: Value) -> torch.dtype:
        """As wide as the numbers, so that all share one vector type."""
        return _BITS[self.region.dtype]

    def prepare(self, graph: Structure, side: Side) -> None:
        self._tables(graph, side, False)

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        """Fill a `call_t` of driver.h."""
        side, (entry, routines) = self.schedule.kernels[position].side, self._entries[position]
        tables = _NO_EDGES if side is None else self._tables(*graph.locate(side), bool(routines))
        words = (torch.get_num_threads(), rows, *tables, routines, *[buffer.data_ptr() for buffer in buffers])
        if entry((ctypes.c_int64 * len(words))(*words)):
            raise MemoryError("a kernel could not allocate its working memory")

    def _tables(self, graph: Structure, side: Side, is_heavy: bool) -> tuple[int, ...]:
        def describe() -> tuple[tuple[int, ...], edges.Work]:
            adjacency = edges.adjacency(self._toolchain, graph, side)
            work = edges.divide(self._toolchain, adjacency.offsets, is_heavy=is_heavy)
            return (*work.counts, *(array.ctypes.data for array in adjacency), *work.addresses), work

        return graph.cache.get(("c", side, is_heavy), describe)[0]
