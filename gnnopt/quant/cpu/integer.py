"""Calls integer.c."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.compat.tensors import has_vnni, int8_product
from gnnopt.graph.structure import Side, Structure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import call, shipped
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.memory import empty
from gnnopt.quant.codes import SMALLEST_RANGE, Codes, Epilogue
from gnnopt.quant.reference import Integers

_SOURCE = Path(__file__).with_name("integer.c")
_PANEL = 16
_OUTPUTS = ("float", "rows", "columns")


class CpuIntegers(Integers):
    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain, self._library = toolchain, shipped(toolchain, _SOURCE, SMALLEST_RANGE=SMALLEST_RANGE)
        # torch's int8 product is fast, and exact, only with the instructions that multiply bytes four at a time.
        self.uses_torch = has_vnni() and torch.backends.mkldnn.is_available()

    def _run(self, function: Any, epilogue: Epilogue, *args: Any) -> Tensor | Codes:
        out, statistics = epilogue.allocate("bytes")
        settings = (*epilogue.shape, epilogue.relu, _OUTPUTS.index(epilogue.output), 2**epilogue.bits - 1)
        tensors = (epilogue.by_row, epilogue.by_column, epilogue.addend, out, statistics)
        fields = np.array([torch.get_num_threads(), *settings, *(0 if x is None else x.data_ptr() for x in tensors)])
        if call(function, fields, *args):
            raise MemoryError("a kernel could not allocate its working memory")
        return epilogue.result(out, "bytes", statistics)

    def prepare(self, weights: Codes) -> Tensor:
        signed = weights.laid_out("bytes").data
        if self.uses_torch:
            return signed.T.contiguous()
        padded = F.pad(signed.short(), (0, -signed.shape[1] % 2, 0, -len(signed) % _PANEL))
        return padded.view(len(padded) // _PANEL, _PANEL, -1, 2).transpose(1, 2).contiguous()

    def quantise(self, x: Tensor, epilogue: Epilogue) -> Tensor | Codes:
        return self._run(self._library.quantise, epilogue, x)

    def linear(self, x: Codes, weights: Tensor, epilogue: Epilogue) -> Tensor | Codes:
        signed = x.laid_out("bytes").data
        if weights.dtype == torch.int16:
            return self._run(self._library.linear, epilogue, signed, x.shape[1], weights)
        sums = int8_product(signed, weights, out=empty(epilogue.shape, torch.int32, signed.device))
        return self._run(self._library.finish, epilogue, sums, x.shape[1])

    def aggregate(self, x: Codes, graph: Structure, side: Side, epilogue: Epilogue) -> Tensor | Codes:
        offsets, neighbours, _ = edges.adjacency(self._toolchain, graph, side)
        return self._run(self._library.aggregate, epilogue, x.laid_out("bytes").data, offsets, neighbours)

    def bit_product(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = (F.pad(x, (0, x.shape[2] % 2)).contiguous() for x in (a, b))
        out = torch.empty(a.shape[1], b.shape[1], dtype=torch.int64)
        call(self._library.bit_product, torch.get_num_threads(), a.shape[2] // 2, a, *a.shape[:2], b, *b.shape[:2], out)
        return out
