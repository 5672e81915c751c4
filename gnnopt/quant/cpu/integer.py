"""Calls the library that is made of this folder's C files."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.graph.allocation import empty
from gnnopt.graph.formats import LOOKAHEAD
from gnnopt.graph.structure import Side, Structure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import call, load_libraries, package_source
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.quant import ranges
from gnnopt.quant.codes import LEVEL_BITS, LEVELS, SMALLEST_RANGE, Codes, Epilogue, slots
from gnnopt.quant.reference import Integers

METHODS = ("shorts", "bytes", "lookup", "dot", "tiles")
"""Those of methods.c."""
_OUTPUTS = ("float", "rows", "columns")
_OPERANDS = ("of_rows", "degree", "of_columns", "before", "bias", "addend", "after", "ranges")
_EXPONENTS = 256


def source() -> str:
    """An exported file holds this library too, under the name "integer"."""
    first, *rest = (Path(__file__).with_name(f"{x}.c") for x in ("epilogue", "ranges", "methods", "products", "sums"))
    macros = {"SMALLEST_RANGE": SMALLEST_RANGE, "LOOKAHEAD": LOOKAHEAD, "LEVELS": LEVELS, "LEVEL_BITS": LEVEL_BITS}
    macros |= {x: getattr(ranges, x) for x in ("SAMPLED_ROWS", "SAMPLE_STRIDE", "NARROWING", "GREATEST_ERROR")}
    return "".join([package_source(first, **macros), *map(package_source, rest)])


@functools.cache
def _library(toolchain: Toolchain) -> ctypes.CDLL:
    return toolchain.prebuilt("integer") if toolchain.prebuilt else load_libraries(toolchain, [source()])[0]


class Weights(NamedTuple):
    """Arranged for one library on one processor, so never stored."""

    method: str
    plan: np.ndarray
    panels: Tensor


def _launch(function: Any, epilogue: Epilogue, threads: int, rest: Sequence[Tensor | None], *args: Any) -> None:
    """`rest` are the fields of epilogue_t from `out` on. Those left out are null."""
    settings = (*epilogue.shape, epilogue.relu, _OUTPUTS.index(epilogue.output), 2**epilogue.bits - 1)
    tensors = (*(getattr(epilogue, name) for name in _OPERANDS), *rest, *[None] * (6 - len(rest)))
    addresses = (0 if x is None else x.data_ptr() for x in tensors)
    if call(function, np.array([threads, *settings, *slots(epilogue.shape[1], epilogue.bits), *addresses]), *args):
        raise MemoryError("a kernel could not allocate its working memory")


class CpuIntegers(Integers):
    def __init__(self, toolchain: Toolchain, methods: tuple[str, ...] = METHODS) -> None:
        """A product takes the cheapest of `methods` that can do it here, or else "shorts"."""
        self._toolchain, self._library = toolchain, _library(toolchain)
        self._allowed = sum(1 << METHODS.index(name) for name in methods)

    def _run(self, function: Any, epilogue: Epilogue, *args: Any, levels: Tensor | None = None) -> Any:
        if epilogue.finds_ranges:
            return self._find_ranges(function, epilogue, args, levels)
        out, statistics = epilogue.allocate("slots")
        _launch(function, epilogue, torch.get_num_threads(), (out, statistics, levels), *args)
        return epilogue.result(out, "slots", statistics)

    def _find_ranges(self, function: Any, epilogue: Epilogue, args: Sequence[Any], levels: Tensor | None) -> Any:
        """The kernel that writes the numbers also notes their extremes. Numbers that are given are only read."""
        (rows, width), (first, second), threads = epilogue.shape, epilogue.halves(), torch.get_num_threads()
        (words, slot), new = slots(width, epilogue.bits), functools.partial(empty, device=epilogue.device)
        exponents, counts = new((rows,), torch.int8), new((threads * _EXPONENTS + 1,), torch.int64).zero_()
        extremes = torch.empty((threads, _EXPONENTS, 2, words * 32 // slot), dtype=torch.float32, device="cpu")
        y = None if function is self._library.quantise else new(epilogue.shape, torch.float32)
        _launch(function, first, threads, (y, None, levels, exponents, counts, extremes), *args)
        y, epilogue = (args[0], epilogue) if y is None else (y, second)
        out, found = new((rows, words), torch.int32), new((2, width), torch.float32)
        rest = (out, found, None, exponents, counts, extremes)
        _launch(self._library.quantise_by_columns, epilogue, threads, rest, y, ranges.candidates(epilogue.bits))
        return Codes(out, "slots", epilogue.bits, epilogue.shape, found, exponents if counts[0] else None)

    def prepare(self, weights: Codes) -> Weights:
        (width, length), plan = weights.shape, np.zeros(11, np.int64)
        plan[:5] = weights.bits, *slots(length, weights.bits), width, self._allowed
        call(self._library.plan_product, plan)
        method, size, steps = plan[5:8].tolist()
        rows = weights.laid_out("slots").data
        call(self._library.arrange_weights, plan, rows, rows.new_zeros(steps), panels := rows.new_zeros(size // 4))
        return Weights(METHODS[method], plan, panels)

    def quantise(self, x: Tensor, epilogue: Epilogue) -> Tensor | Codes:
        return self._run(self._library.quantise, epilogue, x)

    def linear(self, x: Codes, weights: Weights, epilogue: Epilogue) -> Tensor | Codes:
        return self._run(self._library.linear, epilogue, weights.plan, x.laid_out("slots").data, weights.panels)

    def aggregate(self, x: Codes, graph: Structure, side: Side, epilogue: Epilogue) -> Tensor | Codes:
        offsets, neighbours, _ = edges.adjacency(self._toolchain, graph, side)
        data = x.laid_out("slots").data
        return self._run(self._library.aggregate, epilogue, data, offsets, neighbours, levels=x.levels)

    def bit_product(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = (F.pad(x, (0, x.shape[2] % 2)).contiguous() for x in (a, b))
        out = torch.empty(a.shape[1], b.shape[1], dtype=torch.int64)
        call(self._library.bit_product, torch.get_num_threads(), a.shape[2] // 2, a, *a.shape[:2], b, *b.shape[:2], out)
        return out
