"""Launches the kernels of bit_kernels.py and range_kernels.py."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from gnnopt.graph.structure import Side, Structure, opposite
from gnnopt.kernels.triton import bit_mma, modules
from gnnopt.quant.codes import LEVELS, Codes, Epilogue, Layout
from gnnopt.quant.ranges import candidates
from gnnopt.quant.reference import Integers
from gnnopt.quant.triton import bit_kernels, range_kernels
from gnnopt.quant.triton.bit_tiles import build_bit_tiles

_MAX_COLUMNS = 128
_WORDS_AT_ONCE = 1024
"""Few enough that 8-bit products cannot overflow 32 bits."""


def _row_layout(bits: int) -> Layout:
    """A one-bit MMA does eight times the work of an int8 one, and a product takes bits squared of them."""
    return "rows" if bits * bits < 8 else "bytes"


def _block(width: int, most: int = _MAX_COLUMNS) -> int:
    return min(max(triton.next_power_of_2(width), 32), most)


def _with_ranges(x: Tensor, epilogue: Epilogue) -> Epilogue:
    (count, width), columns = x.shape, _block(x.shape[1])
    rows, across = 4096 // columns, -(-width // columns)
    exponents, levels, factors = (x.new_empty(count, dtype=t) for t in (torch.uint8, torch.int8, torch.float32))
    parts, counts = min(blocks := -(-count // rows), range_kernels.PARTS.value), x.new_zeros(256, dtype=torch.int32)
    extremes, ranges, given = x.new_empty(parts, 2, width), x.new_empty(2, width), [x, epilogue.after, count]
    launch = functools.partial(modules.launch, WIDTH=width, RELU=epilogue.relu)
    launch(range_kernels.count_exponents, (blocks,), [*given, exponents, counts], ROWS=rows, COLUMNS=columns)
    args = [*given, exponents, counts, levels, factors, extremes]
    launch(range_kernels.find_extremes, (parts, across), args, ROWS=rows, COLUMNS=columns, num_warps=8)
    args = [*given, levels, extremes, parts, ranges]
    settings = {"BITS": epilogue.bits, "CANDIDATES": candidates(epilogue.bits), "COLUMNS": 16, "num_warps": 8}
    launch(range_kernels.choose_ranges, (-(-width // 16),), args, **settings)
    return epilogue._replace(after=factors, ranges=ranges, levels=levels)


def _level_masks(levels: Tensor | None) -> Tensor | None:
    if levels is None or not len(levels):
        return None
    masks = levels.new_zeros(1 + LEVELS * (words := -(-len(levels) // 32)), dtype=torch.int32)
    modules.launch(range_kernels.mask_levels, (-(-words // 32),), [levels, len(levels), masks], WORDS=32)
    return masks


class TritonIntegers(Integers):
    def _run(self, function: Any, args: list[Any], epilogue: Epilogue, rows: int, columns: int, **settings: Any) -> Any:
        count, width = epilogue.shape
        # A column's range needs all rows, and a row's scale needs the whole row in one program.
        if epilogue.finds_ranges or (epilogue.output == "rows" and columns < width):
            first, second = epilogue.halves()
            return self.quantise(self._run(function, args, first, rows, columns, **settings), second)
        layout = _row_layout(epilogue.bits) if epilogue.output == "rows" else "columns"
        output = "float" if epilogue.output == "float" else layout
        settings |= {"WIDTH": width, "RELU": epilogue.relu, "OUTPUT": output, "BITS": epilogue.bits}
        settings |= {"ROWS": rows, "COLUMNS": columns}

        def run(native: bool | None) -> Sequence[Tensor]:
            out, statistics = epilogue.allocate(layout)
            if count:
                tail = [
                    count,
                    *epilogue.tables(),
                    epilogue.addend,
                    out.view(torch.uint8) if output == "columns" else out,
                    statistics,
                ]
                choice = {} if native is None else {"NATIVE": native}
                modules.launch(
                    function, (-(-count // rows), -(-width // columns)), [*args, *tail], **settings, **choice
                )
            return out, statistics

        key = (*settings.items(), *(x is None for x in (*args, epilogue.addend)))
        uses_mma = function is bit_kernels.plane_product and count
        out, statistics = bit_mma.run_checked(key, epilogue.device, run) if uses_mma else run(None)
        return epilogue.result(out, layout, statistics)

    def prepare(self, weights: Codes) -> Codes:
        return weights.laid_out(_row_layout(weights.bits))

    def quantise(self, x: Tensor, epilogue: Epilogue) -> Tensor | Codes:
        epilogue = _with_ranges(x, epilogue) if epilogue.finds_ranges else epilogue
        columns = _block(x.shape[1], 2**16 if epilogue.output == "rows" else _MAX_COLUMNS)
        rows, warps = max(2048 // columns, 1), min(max(columns // 512, 4), 16)
        return self._run(bit_kernels.quantise, [x], epilogue, rows, columns, num_warps=warps)

    def linear(self, x: Codes, weights: Codes, epilogue: Epilogue) -> Tensor | Codes:
        a, columns = x.laid_out(weights.layout).data, _block(epilogue.shape[1])
        if weights.layout == "bytes":
            return self._run(
                bit_kernels.byte_product, [a, weights.data], epilogue, 32, columns, LENGTH=x.shape[1], num_warps=4
            )
        return self._planes([a, weights.data, None, None, None], x.bits, epilogue)

    def _planes(self, args: list[Any], left_bits: int, epilogue: Epilogue) -> Tensor | Codes:
        planes, columns = args[1], _block(epilogue.shape[1], 64)
        settings = {"A_BITS": left_bits, "B_BITS": len(planes), "num_warps": 1}
        return self._run(bit_kernels.plane_product, [*args, planes.shape[2]], epilogue, 8, columns, **settings)

    def tables(self, graph: Structure, side: Side, device: torch.device) -> tuple[Any, list[Tensor]]:
        def build() -> list[Tensor]:
            return list(build_bit_tiles(graph.ids(side, device), graph.ids(opposite(side), device), graph.counts[side]))

        key = ("bit tiles", side, device)
        return key, graph.cache.get(key, build)

    def aggregate(self, x: Codes, graph: Structure, side: Side, epilogue: Epilogue) -> Tensor | Codes:
        offsets, blocks, words = self.tables(graph, side, x.data.device)[1]
        return self._planes([words, x.laid_out("columns").data, offsets, blocks, _level_masks(x.levels)], 1, epilogue)

    def bit_product(self, a: Tensor, b: Tensor) -> Tensor:
        (rows, width), columns = (a.shape[1], b.shape[1]), _block(b.shape[1], 64)
        settings = {"WIDTH": width, "RELU": False, "OUTPUT": "sums", "BITS": 1, "ROWS": 8, "COLUMNS": columns}
        settings |= {"A_BITS": len(a), "B_BITS": len(b), "num_warps": 1}
        total = a.new_zeros((rows, width), dtype=torch.int64)
        for left, right in zip(a.split(_WORDS_AT_ONCE, 2), b.split(_WORDS_AT_ONCE, 2), strict=True):

            def run(native: bool, left: Tensor = left.contiguous(), right: Tensor = right.contiguous()) -> list[Tensor]:  # noqa: B008
                sums = a.new_empty((rows, width))
                args = [left, right, None, None, None, left.shape[2], rows, None, None, None, sums, None]
                modules.launch(
                    bit_kernels.plane_product, (-(-rows // 8), -(-width // columns)), args, NATIVE=native, **settings
                )
                return [sums]

            total += bit_mma.run_checked(tuple(settings.items()), a.device, run)[0]
        return total
