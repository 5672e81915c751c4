"""A region as generated C."""

import ctypes
import re

import torch

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import load_libraries, source_for
from gnnopt.kernels.cpu.calls import CpuLauncher
from gnnopt.kernels.cpu.printer import print_kernel
from gnnopt.kernels.cpu.rows import with_joined_rows
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.launch import Code
from gnnopt.kernels.plan import Schedule

_COMMENT = re.compile(r" /\*.*?\*/")
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def _compares(x: Value) -> bool:
    """Backward finds the edge that gave a maximum by computing it again."""
    return x.op in V.AMAXIMA or (x.op is Op.EQ and x.args[1].op is not Op.CONST)


class CpuCode(Code, CpuLauncher):
    def __init__(self, region: Region, toolchain: Toolchain) -> None:
        super().__init__(region, torch.device("cpu"))
        self._toolchain, self.sources = toolchain, self.printed(toolchain.vector_bytes)

    def scheduled(self, region: Region) -> Schedule:
        return super().scheduled(with_joined_rows(region))

    def printed(self, vector_bytes: int) -> list[str]:
        itemsize, is_exact = self.region.dtype.itemsize, any(map(_compares, V.walk(self.region.outputs)))
        return [
            print_kernel(x, itemsize, vector_bytes, self.narrow_names, is_exact=is_exact) for x in self.schedule.kernels
        ]

    def may_be_narrow(self, x: Value) -> bool:
        """What all rows share is small, and dense.c takes it in full."""
        return x.domain is not Domain.NONE

    def wanted(self, toolchain: Toolchain | None = None) -> list[str]:
        """The C of all that a run loads, here or with another toolchain."""
        options = (toolchain := toolchain or self._toolchain), self.region.dtype
        own = self.sources if toolchain is self._toolchain else self.printed(toolchain.vector_bytes)
        products = [source_for("dense.c", *options)] * any(x.has_products for x in self.sequence.launches)
        # Work on nodes and the same on edges differ only in comments, and share a build.
        bare = [_COMMENT.sub("", source) for source in own]
        return [source_for("driver.c", *options, CHUNK_EDGES=edges.CHUNK_EDGES), *products, *bare]

    def libraries(self) -> list[ctypes.CDLL]:
        return load_libraries(self._toolchain, self.wanted())

    def integer_type(self, x: Value) -> torch.dtype:
        """As wide as the numbers, so that all share one vector type."""
        return _BITS[self.region.dtype]
