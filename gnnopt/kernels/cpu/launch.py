"""Calls a region's kernels. Every tensor is checked here, so that no kernel can touch stray memory."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Value
from gnnopt.kernels.cpu.printer import print_kernel
from gnnopt.kernels.schedule import Kernel, schedule

Entry = Callable[[ctypes.Array[ctypes.c_int64]], int]

_CPU = torch.device("cpu")
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_NO_EDGES = (0,) * 9


class CpuRegion:
    """A region's schedule and its C sources. Masks and edge ids are integer tensors as wide as the numbers."""

    def __init__(self, region: Region, vector_bytes: int) -> None:
        self.region = region
        self.schedule = schedule(region)
        kernels = self.schedule.kernels
        self.sources = [print_kernel(kernel, region.dtype.itemsize, vector_bytes) for kernel in kernels]
        last_use = {x: kernel for kernel in kernels for x in kernel.writes + kernel.reads}
        self._steps = [
            (
                kernel,
                kernel.writes,
                [x for x, last in last_use.items() if last is kernel and x not in self.schedule.outputs],
            )
            for kernel in kernels
        ]

    def run(self, entries: Sequence[Entry], graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, which may share memory with inputs or with each other."""
        rows = {
            Domain.NONE: (),
            Domain.EDGE: (graph.num_edges,),
            Domain.SRC: (graph.counts["src"],),
            Domain.DST: (graph.counts["dst"],),
            Domain.NODE: (graph.counts["dst"],),
        }
        if not self.region.bipartite and graph.counts["src"] != graph.counts["dst"]:
            raise ValueError("a kernel for one set of nodes was given a bipartite graph")
        memory = {x: self._checked(x, t, rows[x.domain]) for x, t in zip(self.region.inputs, tensors, strict=True)}
        for entry, (kernel, writes, dead) in zip(entries, self._steps, strict=True):
            for x in kernel.reads:
                if x.op == "degree":
                    memory[x] = graph.degree(x.attr, self.region.dtype, _CPU)
            for x in writes:
                memory[x] = torch.empty((*rows[x.domain], *x.shape), dtype=self._dtype(x), device=_CPU)
            _call(entry, kernel, graph, rows[kernel.domain], [memory[x].data_ptr() for x in kernel.reads + writes])
            for x in dead:
                del memory[x]
        return [
            memory[stored] if stored.shape == x.shape else memory[stored].view((*rows[x.domain], *x.shape))
            for x, stored in zip(self.region.outputs, self.schedule.outputs, strict=True)
        ]

    def _dtype(self, x: Value) -> torch.dtype:
        return self.region.dtype if x.kind == "real" else torch.int64 if x.kind == "seed" else _BITS[self.region.dtype]

    def _checked(self, x: Value, tensor: Tensor, rows: tuple[int, ...]) -> Tensor:
        dtype, shape = self._dtype(x), (*rows, *x.shape)
        if x.kind == "mask" and tensor.dtype == torch.bool:
            tensor = tensor.to(dtype).neg_()
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu or tensor.layout != torch.strided:
            raise ValueError(
                f"a kernel needs a dense {dtype} tensor of shape {shape} on the CPU, "
                f"but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )
        if tensor._is_zerotensor():
            return torch.zeros(shape, dtype=dtype, device=_CPU)
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError("a kernel was given a tensor whose storage has been freed")
        tensor = tensor.resolve_neg().contiguous()
        if (tensor.storage_offset() + tensor.numel()) * dtype.itemsize > tensor.untyped_storage().nbytes():
            raise ValueError("a kernel was given a tensor that is larger than its storage")
        return tensor


def _call(entry: Entry, kernel: Kernel, graph: Structure, rows: tuple[int, ...], pointers: list[int]) -> None:
    """Fill a `call_t` of driver.h."""
    side = kernel.side
    edges = _NO_EDGES if side is None else graph.cached(("c", side), lambda: _describe(graph, side))
    words = (torch.get_num_threads(), rows[0] if rows else 1, *edges, *pointers)
    if entry((ctypes.c_int64 * len(words))(*words)):
        raise MemoryError("a kernel could not allocate its working memory")


def _describe(graph: Structure, side: Side) -> tuple[int, ...]:
    edges = graph.adjacency(side)
    tables = (edges.ranges, edges.hubs, edges.chunks)
    arrays = (edges.offsets, edges.neighbours, edges.edge_ids, *tables)
    return (*map(len, tables), *(array.ctypes.data for array in arrays))
