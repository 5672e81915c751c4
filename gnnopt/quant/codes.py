"""Quantised matrices, and what an integer kernel does to its sums before it stores them."""

import functools
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.graph.allocation import empty

MAX_BITS = 8
MAX_SUM = 2**31 - 1
SMALLEST_RANGE = 1e-30
"""Numbers that span less all get the code 0."""
LEVELS, LEVEL_BITS = 16, 3
"""A row's level lies from -8 to 7, and stands for that power of 8. ranges.py says why."""

Layout = Literal["bytes", "slots", "rows", "columns"]
"""One int8 for each code, less 128; words with `slots`; or planes of each row, or each column, as `pack` makes them."""
Output = Literal["float", "rows", "columns"]
"""Numbers; or codes with a scale for each row, or for each column."""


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


@functools.cache
def slots(width: int, bits: int) -> tuple[int, int]:
    """The 32-bit words of a row, a multiple of four, and the bits of a slot. Slot k of word j has column k * words + j.

    Vectors of any size then pack and unpack a row by shifts alone. A slot is as wide as the fewest words allow, and has
    at least two bits, so that three one-bit rows add up in place.
    """
    sizes = [(4 * -(-width * slot // 128), slot) for slot in (8, 4, 2) if slot >= bits]
    return min(sizes, key=lambda size: size[0])


def _to_slots(codes: Tensor, bits: int) -> Tensor:
    (rows, width), (words, slot) = codes.shape, slots(codes.shape[1], bits)
    padded = F.pad(codes.to(torch.uint8), (0, words * 32 // slot - width)).reshape(rows, 4, 8 // slot, words)
    octets = functools.reduce(torch.bitwise_or, (x << k * slot for k, x in enumerate(padded.unbind(2))))
    return torch.stack(octets.unbind(1), 2).view(rows, 4 * words).view(torch.int32)


def _from_slots(data: Tensor, width: int, bits: int) -> Tensor:
    slot, octets = slots(width, bits)[1], data.view(torch.uint8).view(*data.shape, 4).mT.contiguous()
    return torch.stack([octets >> shift & 2**slot - 1 for shift in range(0, 8, slot)], 2).flatten(1)[:, :width]


class Codes(NamedTuple):
    """A matrix of numbers, each `low + scale * code`."""

    data: Tensor
    layout: Layout
    bits: int
    shape: tuple[int, int]
    statistics: Tensor
    """[scale, low, sum of the codes] of each row, or [scale, low] of each column. A NaN scale stands for NaN."""
    levels: Tensor | None = None
    """With a scale for each column, an int8 for each row: its numbers are times 8 ** level. None if all are 0."""

    def unsigned(self) -> Tensor:
        if self.layout == "bytes":
            return self.data.view(torch.uint8) ^ 128
        if self.layout == "slots":
            return _from_slots(self.data, self.shape[1], self.bits)
        return unpack(self.data, self.shape[1]) if self.layout == "rows" else unpack(self.data, self.shape[0]).T

    def laid_out(self, layout: Layout) -> "Codes":
        if layout == self.layout:
            return self
        return self._replace(data=lay_out(self.unsigned(), layout, self.bits), layout=layout)


def lay_out(codes: Tensor, layout: Layout, bits: int) -> Tensor:
    if layout == "bytes":
        return (codes.to(torch.uint8) ^ 128).view(torch.int8).contiguous()
    if layout == "slots":
        return _to_slots(codes, bits)
    return pack(codes if layout == "rows" else codes.T, bits)


def inverse(scale: Tensor) -> Tensor:
    return torch.where(scale > SMALLEST_RANGE, 1 / scale, 0)


def column_codes(y: Tensor, low: Tensor, inverse: Tensor, bits: int) -> Tensor:
    return ((y - low) * inverse + 0.5).floor().nan_to_num(0).clamp(0, 2**bits - 1)


def rounded(y: Tensor, ranges: Tensor, bits: int) -> Tensor:
    return column_codes(y, ranges[1], inverse(ranges[0]), bits) * ranges[0] + ranges[1]


def level_factors(levels: Tensor) -> Tensor:
    """8 ** -level, exactly."""
    return torch.rsub(levels.int(), 127 << 23, alpha=LEVEL_BITS << 23).view(torch.float32)


class Epilogue(NamedTuple):
    """From the integer sums s to the output, with the `tables` r and c, rounding at each step in this order:

    y = r0 * (c0 * s + r2 * c1) + r1 * c2 + c3 + addend, or else the float input; then ReLU if asked; then times r3.
    A column's codes are (y - c4) * c5, rounded and clipped. Tensors but `levels` are contiguous float32.

    If summed rows have levels, s and r2 are float32 totals of each level's sum and number of rows, times 8 ** level.
    They are added in the falling order of a level's low four bits, so level 0 comes last.
    """

    shape: tuple[int, int]
    device: torch.device
    relu: bool
    output: Output
    bits: int
    of_rows: Tensor | None
    """The `statistics` of a product's input."""
    degree: Tensor | None
    of_columns: Tensor | None
    """The `statistics` of rows that are summed; or of weights, then the sums of their numbers and of their codes."""
    before: Tensor | None
    bias: Tensor | None
    addend: Tensor | None
    after: Tensor | None
    ranges: Tensor | None
    """The `statistics` of an output by columns. If None, they and its levels are found as in ranges.py."""
    levels: Tensor | None = None
    """Those that go with `ranges`. `after` has their factors."""

    @property
    def finds_ranges(self) -> bool:
        return self.output == "columns" and self.ranges is None

    def within(self, ranges: Tensor, levels: Tensor | None) -> "Epilogue":
        after = self.after
        if levels is not None:
            after = level_factors(levels) if after is None else after * level_factors(levels)
        return self._replace(after=after, ranges=ranges, levels=levels)

    def halves(self) -> tuple["Epilogue", "Epilogue"]:
        """One that stores the numbers, and one that makes codes of them."""
        return self._replace(output="float"), self._replace(relu=False, after=None)

    def tables(self) -> tuple[Tensor, Tensor]:
        r = torch.ones(4, self.shape[0], dtype=torch.float32, device=self.device)
        c = r.new_zeros(7, self.shape[1])
        if self.of_rows is not None and self.of_columns is not None:
            r[:3], c[:3], c[6] = self.of_rows, self.of_columns[:3], self.of_columns[3]
        if self.degree is not None and self.of_columns is not None:
            r[2], c[:2] = self.degree, self.of_columns
        if self.before is not None:
            r[:2] *= self.before
        if self.after is not None:
            r[3] = self.after
        if self.bias is not None:
            c[3] = self.bias
        if self.ranges is not None:
            c[4], c[5] = self.ranges[1], inverse(self.ranges[0])
        return r, c

    def allocate(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """The output and its statistics."""
        (rows, width), device = self.shape, self.device
        if self.output == "float":
            return (numbers := empty(self.shape, torch.float32, device)), numbers
        statistics = empty((3, rows), torch.float32, device) if self.ranges is None else self.ranges.clone()
        if layout == "bytes":
            return empty(self.shape, torch.int8, device), statistics
        if layout == "slots":
            return empty((rows, slots(width, self.bits)[0]), torch.int32, device), statistics
        lines, length = (rows, width) if layout == "rows" else (width, rows)
        return torch.zeros((self.bits, lines, -(-length // 32)), dtype=torch.int32, device=device), statistics

    def result(self, data: Tensor, layout: Layout, statistics: Tensor) -> Tensor | Codes:
        return data if self.output == "float" else Codes(data, layout, self.bits, self.shape, statistics, self.levels)
