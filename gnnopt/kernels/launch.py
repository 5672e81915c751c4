"""A region's schedule as code: the order of its launches, and what a report says of them."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from gnnopt.graph.structure import KEYS, SIDES, Structure
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.plan import Kernel, Schedule
from gnnopt.kernels.schedule import schedule
from gnnopt.kernels.sequence import Buffer, Launch, Launcher, Result, Sequence
from gnnopt.kernels.storage import narrow_buffers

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


class Code(Launcher):
    """A region's schedule, and the source of each of its kernels in one back end's language."""

    sources: list[str]

    def __init__(self, region: Region, device: torch.device) -> None:
        self.region, self.schedule = region, self.scheduled(region)
        self.narrow = {x: dtype for x, dtype in narrow_buffers(region, self.schedule).items() if self.may_be_narrow(x)}
        self.narrow_names = {x: str(dtype).removeprefix("torch.") for x, dtype in self.narrow.items()}
        kernels = self.schedule.kernels
        last_use = {x: kernel for kernel in kernels for x in kernel.writes + kernel.reads}
        spent = {x: kernel for x, kernel in last_use.items() if x not in self.schedule.outputs}
        places = {x: i for i, x in enumerate(dict.fromkeys([*region.inputs, *last_use]))}
        launches = [
            Launch(
                kernel.side,
                _COUNTS[kernel.domain],
                [(places[x], x.op.value, x.attr) for x in kernel.reads if x.op in (Op.DEGREE, Op.ENDS)],
                [places[x] for x in kernel.writes],
                [places[x] for x in kernel.reads + kernel.writes],
                [places[x] for x in spent if spent[x] is kernel],
                bool(kernel.contractions()),
            )
            for kernel in kernels
        ]
        buffers = [Buffer(x.kind, self.dtype_of(x), _COUNTS[x.domain], x.shape) for x in places]
        outputs = [
            Result(
                places[stored],
                _COUNTS[x.domain],
                None if stored.shape == x.shape else x.shape,
                dtype if x.kind == "real" and dtype != self.dtype_of(stored) else None,
            )
            for (x, dtype), stored in zip(region.typed_outputs, self.schedule.outputs, strict=True)
        ]
        super().__init__(
            Sequence(region.dtype, region.bipartite, buffers, len(region.inputs), launches, outputs), device
        )

    @abstractmethod
    def integer_type(self, x: Value) -> torch.dtype:
        """How a mask or an edge id is stored. A mask in an integer type has all bits set where it is true."""

    def scheduled(self, region: Region) -> Schedule:
        return schedule(region)

    def may_be_narrow(self, x: Value) -> bool:
        return True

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

    def dtype_of(self, x: Value) -> torch.dtype:
        if x.kind == "real":
            return self.narrow.get(x, self.region.dtype)
        return torch.int64 if x.kind == "seed" else self.integer_type(x)


MakeCode = Callable[[Region], Code]
