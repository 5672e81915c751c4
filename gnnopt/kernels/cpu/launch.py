"""Calls generated C."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.ir.region import Region
from gnnopt.ir.values import Value
from gnnopt.kernels.cpu.printer import print_kernel
from gnnopt.kernels.launch import Code

Entry = Callable[[ctypes.Array[ctypes.c_int64]], int]

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_NO_EDGES = (0,) * 9


class CpuCode(Code):
    def __init__(self, region: Region, vector_bytes: int, load: Callable[[Sequence[str]], list[Entry]]) -> None:
        super().__init__(region, torch.device("cpu"))
        self.sources = [print_kernel(kernel, region.dtype.itemsize, vector_bytes) for kernel in self.schedule.kernels]
        self._load = load

    @cached_property
    def _entries(self) -> list[Entry]:
        return self._load(self.sources)

    def integer_type(self, x: Value) -> torch.dtype:
        """As wide as the numbers, so that all share one vector type."""
        return _BITS[self.region.dtype]

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        """Fill a `call_t` of driver.h."""
        side = self.schedule.kernels[position].side
        edges = _NO_EDGES if side is None else graph.cached(("c", side), lambda: _describe(graph, side))
        words = (torch.get_num_threads(), rows, *edges, *(buffer.data_ptr() for buffer in buffers))
        if self._entries[position]((ctypes.c_int64 * len(words))(*words)):
            raise MemoryError("a kernel could not allocate its working memory")


def _describe(graph: Structure, side: Side) -> tuple[int, ...]:
    edges = graph.adjacency(side)
    tables = (edges.ranges, edges.hubs, edges.chunks)
    arrays = (edges.offsets, edges.neighbours, edges.edge_ids, *tables)
    return (*map(len, tables), *(array.ctypes.data for array in arrays))
