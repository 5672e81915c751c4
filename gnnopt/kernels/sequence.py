"""Runs kernels in order, from plain data. Every tensor is checked here, so that no kernel can touch stray memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.compat.tensors import is_zero_tensor
from gnnopt.graph.allocation import empty
from gnnopt.graph.operators import FLOATS
from gnnopt.graph.structure import Side, Structure


class Buffer(NamedTuple):
    kind: str
    dtype: torch.dtype
    rows: int
    """Which count it has: 0 for none, 1 for the edges', and then the graph's own in their order."""
    shape: tuple[int, ...]


class Launch(NamedTuple):
    """Buffers are given by their places."""

    side: Side | None
    rows: int
    derived: list[tuple[int, str, Any]]
    """The "degree" on a side, or the "ends" of `Structure.listed`."""
    writes: list[int]
    buffers: list[int]
    dead: list[int]
    has_products: bool


class Result(NamedTuple):
    buffer: int
    rows: int
    shape: tuple[int, ...] | None
    """Of the view that is taken, if one is."""
    dtype: torch.dtype | None
    """If it is not the buffer's."""


class Sequence(NamedTuple):
    """All that a run needs is worked out ahead, since on a small graph it would cost more than the kernels."""

    dtype: torch.dtype
    bipartite: bool
    buffers: list[Buffer]
    inputs: int
    """They are the first buffers."""
    launches: list[Launch]
    outputs: list[Result]


RECORDS: dict[str, Any] = {"buffer": Buffer, "launch": Launch, "result": Result, "sequence": Sequence}
"""By the names under which they are stored."""


class Launcher(ABC):
    def __init__(self, sequence: Sequence, device: torch.device) -> None:
        self.sequence, self.device = sequence, device

    @abstractmethod
    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        """Run one kernel on its reads and then its writes."""

    @abstractmethod
    def prepare(self, graph: Structure, side: Side) -> Any:
        """What kernels need in order to walk the edges of each node on `side`. It is cached with the graph."""

    def run(self, graph: Structure, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The outputs, which may share memory with inputs or with each other."""
        (dtype, bipartite, buffers, inputs, launches, outputs), device = self.sequence, self.device
        rows = [(), (graph.num_edges,), *zip(graph.counts.values())]
        if not bipartite and rows[2] != rows[3]:
            raise ValueError("a kernel for one set of nodes was given a bipartite graph")
        memory: list[Any] = [self._checked(x, t, rows[x.rows]) for x, t in zip(buffers[:inputs], tensors, strict=True)]
        memory += [None] * (len(buffers) - inputs)
        for position, (side, count, derived, writes, places, dead, _) in enumerate(launches):
            if side and derived:
                self.prepare(*graph.locate(side))  # Degrees and ends then come from its format.
            for i, name, ends in derived:
                memory[i] = (
                    graph.degree(ends, dtype, device) if name == "degree" else graph.listed(ends[0], ends[1], device)
                )
            for i in writes:
                x = buffers[i]
                memory[i] = empty(rows[x.rows] + x.shape, x.dtype, device)
            self.call(position, graph, (*rows[count], 1)[0], [memory[i] for i in places])
            for i in dead:
                memory[i] = None
        results = []
        for i, count, shape, other_type in outputs:
            result = memory[i] if shape is None else memory[i].view(rows[count] + shape)
            results.append(result if other_type is None else result.to(other_type))
        return results

    def _checked(self, x: Buffer, tensor: Tensor, rows: tuple[int, ...]) -> Tensor:
        dtype, shape = x.dtype, rows + x.shape
        if tensor.dtype is not dtype:
            if x.kind == "mask" and tensor.dtype == torch.bool:
                tensor = tensor.to(dtype).neg_()
            elif x.kind == "real" and tensor.dtype in FLOATS:
                tensor = checked(tensor, shape, tensor.dtype, self.device).to(dtype)
        return checked(tensor, shape, dtype, self.device)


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
