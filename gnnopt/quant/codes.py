"""Quantised matrices, and what an integer kernel does to its sums before it stores them."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.kernels.memory import empty

MAX_BITS = 8
MAX_SUM = 2**31 - 1
SMALLEST_RANGE = 1e-30
"""Numbers that span less all get the code 0."""

Layout = Literal["bytes", "rows", "columns"]
"""One int8 for each code, less 128; or planes of each row, or of each column, as `pack` makes them."""
Output = Literal["float", "rows", "columns"]
"""Numbers; or codes with a scale found for each row, or given for each column."""


def check_bits(name: str, bits: int) -> None:
    if type(bits) is not int or not 1 <= bits <= MAX_BITS:
        raise ValueError(f"{name} must be an integer from 1 to {MAX_BITS}, not {bits!r}")


def pack(codes: Tensor, bits: int) -> Tensor:
    """[rows, length] codes as [bits, rows, words] int32: a plane for each bit, 32 codes a word, the first lowest."""
    words = -(-codes.shape[1] // 32)
    octets = F.pad(codes.to(torch.uint8), (0, 32 * words - codes.shape[1])).reshape(len(codes), 4 * words, 8)
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)
    planes = torch.stack([((octets >> bit & 1) << places).sum(2, dtype=torch.uint8) for bit in range(bits)])
    return (
        planes.view(torch.int32) if planes.numel() else planes.new_zeros((bits, len(codes), words), dtype=torch.int32)
    )


def unpack(planes: Tensor, length: int) -> Tensor:
    codes = planes.new_zeros((planes.shape[1], 4 * planes.shape[2], 8), dtype=torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=planes.device)
    for bit, plane in enumerate(planes if planes.numel() else ()):
        codes |= (plane.contiguous().view(torch.uint8)[..., None] >> places & 1) << bit
    return codes.flatten(1)[:, :length]


class Codes(NamedTuple):
    """A matrix of numbers, each `low + scale * code`."""

    data: Tensor
    layout: Layout
    bits: int
    shape: tuple[int, int]
    statistics: Tensor
    """[scale, low, sum of the codes] of each row, or [scale, low] of each column. A NaN scale stands for NaN."""

    def unsigned(self) -> Tensor:
        if self.layout == "bytes":
            return self.data.view(torch.uint8) ^ 128
        return unpack(self.data, self.shape[1]) if self.layout == "rows" else unpack(self.data, self.shape[0]).T

    def laid_out(self, layout: Layout) -> "Codes":
        if layout == self.layout:
            return self
        return self._replace(data=lay_out(self.unsigned(), layout, self.bits), layout=layout)


def lay_out(codes: Tensor, layout: Layout, bits: int) -> Tensor:
    if layout == "bytes":
        return (codes.to(torch.uint8) ^ 128).view(torch.int8).contiguous()
    return pack(codes if layout == "rows" else codes.T, bits)


class Epilogue(NamedTuple):
    """From the integer sums s to the output, with `by_row` r and `by_column` c, rounding at each step in this order:

    y = r0 * (c0 * s + r2 * c1) + r1 * c2 + c3 + addend, or else the float input; then ReLU if asked; then times r3.
    A column's codes are (y - c4) * c5, rounded and clipped. c6 is the sum of a weight's codes.
    """

    by_row: Tensor
    by_column: Tensor
    addend: Tensor | None
    relu: bool
    output: Output
    bits: int
    ranges: Tensor | None
    """The `statistics` of an output by columns."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_row.shape[1], self.by_column.shape[1]

    def allocate(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """The output and its statistics."""
        (rows, width), new = self.shape, self.by_row.new_empty
        statistics = new((3, rows)) if self.ranges is None else self.ranges.clone()
        if self.output == "float" or layout == "bytes":
            return empty(
                self.shape, torch.float32 if self.output == "float" else torch.int8, statistics.device
            ), statistics
        lines, length = (rows, width) if layout == "rows" else (width, rows)
        return new((self.bits, lines, -(-length // 32)), dtype=torch.int32).zero_(), statistics

    def result(self, data: Tensor, layout: Layout, statistics: Tensor) -> Tensor | Codes:
        return data if self.output == "float" else Codes(data, layout, self.bits, self.shape, statistics)
