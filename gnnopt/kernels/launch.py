"""Runs a region's kernels in order. Every tensor is checked here, so that no kernel can touch stray memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.compat.tensors import is_zero_tensor
from gnnopt.graph.operators import FLOATS
from gnnopt.graph.structure import KEYS, SIDES, Side, Structure
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.memory import empty
from gnnopt.kernels.plan import Kernel
from gnnopt.kernels.schedule import schedule

_COUNTS = {domain: i for i, domain in enumerate(map(Domain, ("none", "edge", *SIDES, *KEYS)))} | {Domain.NODE: 3}


class KernelSummary(NamedTuple):
    """A kernel, for a report."""

    walks: str
    sweeps: int
    source: str
    passed_on: tuple[Value, ...] = ()
    """The edge values that it stores only for later kernels."""


class Choice(NamedTuple):
    method: str
    reason: str


class Code(ABC):
    """A region's schedule, and the source of each of its kernels in one back end's language."""

    sources: list[str]
    reads_halves = False
    """Whether kernels widen 16-bit numbers as they load them. If not, they are given a wider copy."""

    def __init__(self, region: Region, device: torch.device) -> None:
        self.region, self.device = region, device
        self.schedule = schedule(region)
        kernels = self.schedule.kernels
        last_use = {x: kernel for kernel in kernels for x in kernel.writes + kernel.reads}
        spent = {x: kernel for x, kernel in last_use.items() if x not in self.schedule.outputs}
        # All that a run needs is worked out here, since on a small graph it would cost more than the kernels.
        self._types = {x: self._dtype(x) for x in [*region.inputs, *last_use]}
        self._counts = {x: _COUNTS[x.domain] for x in [*self._types, *region.outputs]}
        self._launches = [
            (
                kernel.side,
                _COUNTS[kernel.domain],
                [x for x in kernel.reads if x.op in (Op.DEGREE, Op.ENDS)],
                kernel.writes,
                kernel.reads + kernel.writes,
                [x for x in spent if spent[x] is kernel],
            )
            for kernel in kernels
        ]

    @abstractmethod
    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        """Run one kernel on its reads and then its writes."""

    @abstractmethod
    def integer_type(self, x: Value) -> torch.dtype:
        """How a mask or an edge id is stored. A mask in an integer type has all bits set where it is true."""

    @abstractmethod
    def prepare(self, graph: Structure, side: Side) -> Any:
        """What kernels need in order to walk the edges of each node on `side`. It is cached with the graph."""

    def wanted(self) -> list[str]:
        """Sources that can be built ahead of the first run."""
        return []

    def sweeps(self, position: int) -> int:
        return len(self.schedule.kernels[position].sweeps)

    def summaries(self, graph: Structure) -> list[KernelSummary]:
        def walks(kernel: Kernel) -> str:
            rows = "parameters" if kernel.domain is Domain.NONE else f"{kernel.domain.value} rows"
            return {"dst": "CSR", "src": "CSC", None: rows}.get(kernel.side, "a table's rows")

        def passed_on(kernel: Kernel) -> tuple[Value, ...]:
            return tuple(x for x in kernel.writes if x.domain is Domain.EDGE and x not in self.schedule.outputs)

        return [
            KernelSummary(walks(kernel), self.sweeps(i), self.sources[i], passed_on(kernel))
            for i, kernel in enumerate(self.schedule.kernels)
        ]

    def empty(self, x: Value, rows: tuple[int, ...]) -> Tensor:
        return empty((*rows, *x.shape), self._dtype(x), self.device)

    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, which may share memory with inputs or with each other."""
        rows, counts, device = [(), (graph.num_edges,), *zip(graph.counts.values())], self._counts, self.device
        if not self.region.bipartite and rows[2] != rows[3]:
            raise ValueError("a kernel for one set of nodes was given a bipartite graph")
        memory = {x: self._checked(x, t, rows[counts[x]]) for x, t in zip(self.region.inputs, tensors, strict=True)}
        for position, (side, count, derived, writes, buffers, dead) in enumerate(self._launches):
            if side and derived:
                self.prepare(*graph.locate(side))  # Degrees and ends then come from its format.
            for x in derived:
                if x.op is Op.DEGREE:
                    memory[x] = graph.degree(x.attr, self.region.dtype, device)
                else:
                    memory[x] = graph.listed(x.attr[0], x.attr[1], device)
            for x in writes:
                memory[x] = empty(rows[counts[x]] + x.shape, self._types[x], device)
            self.call(position, graph, (*rows[count], 1)[0], [memory[x] for x in buffers])
            for x in dead:
                del memory[x]
        return [
            memory[stored] if stored.shape == x.shape else memory[stored].view(rows[counts[x]] + x.shape)
            for x, stored in zip(self.region.outputs, self.schedule.outputs, strict=True)
        ]

    def _dtype(self, x: Value) -> torch.dtype:
        return self.region.dtype if x.kind == "real" else torch.int64 if x.kind == "seed" else self.integer_type(x)

    def _checked(self, x: Value, tensor: Tensor, rows: tuple[int, ...]) -> Tensor:
        dtype, shape = self._types[x], rows + x.shape
        if tensor.dtype is not dtype:
            if x.kind == "mask" and tensor.dtype == torch.bool:
                tensor = tensor.to(dtype).neg_()
            elif x.kind == "real" and self.reads_halves and tensor.dtype in (torch.float16, torch.bfloat16):
                dtype = tensor.dtype
            elif x.kind == "real" and tensor.dtype in FLOATS:
                tensor = checked(tensor, shape, tensor.dtype, self.device).to(dtype)
        return checked(tensor, shape, dtype, self.device)


MakeCode = Callable[[Region], Code]


def may_wait(device: torch.device) -> bool:
    """Whether the host may wait for the device, which it may not while a CUDA graph is recorded."""
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def checked(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensor as contiguous memory that a kernel may read."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device or tensor.layout != torch.strided:
        raise ValueError(
            f"a kernel needs a dense {dtype} tensor of shape {shape} on {device}, "
            f"but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    if is_zero_tensor(tensor):
        return torch.zeros(shape, dtype=dtype, device=device)
    if not tensor.is_contiguous() or tensor.is_neg():
        if not tensor.untyped_storage().nbytes():
            raise ValueError("a kernel was given a tensor whose storage has been freed")
        return empty(shape, dtype, device).copy_(tensor.detach())
    if tensor.storage_offset() * dtype.itemsize + tensor.nbytes > tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError("a kernel was given a tensor whose storage has been freed or is too small")
    return tensor
