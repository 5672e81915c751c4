"""Finds, at each call, how rows that are summed over edges become codes. Back ends equal this to the bit.

Codes add up only if they share a scale, so each column has one range. A hub's row can be a thousand times the others,
and would leave them no codes. So a row that is far from the median row is first divided by a power of 8, its level:

    the greatest magnitude of each row    1.2   0.7   900   1.9   0.004
    level                                   0     0     3     0      -2

Each level's codes are summed apart. At few bits a range is then narrowed, as far as lowers the error of a sample. Sums
over the sample are of integers, so their order does not matter.
"""

import torch
from torch import Tensor

from gnnopt.quant.codes import LEVEL_BITS, LEVELS, SMALLEST_RANGE, Codes, level_factors, rounded

SAMPLED_ROWS = 256
SAMPLE_STRIDE = 2_654_435_761
"""A prime above any number of rows, so no row is taken twice."""
NARROWING = 0.8
GREATEST_ERROR = 2**22
"""Of one number of the sample, so that their sum fits 32 bits."""
_ODD_ROWS = 4


def candidates(bits: int) -> int:
    """How many ranges are tried. Above 6 bits, clipping has little to gain."""
    return max(15 - 2 * bits, 1)


def _sampled(y: Tensor) -> Tensor:
    return torch.arange(min(len(y), SAMPLED_ROWS), device=y.device) * SAMPLE_STRIDE % len(y)


def _levels(y: Tensor) -> Tensor:
    """Rows of zeros, and those with NaN or infinity, have the level 0 and no say in the median."""
    exponents = y.amax(1).maximum(-y.amin(1)).view(torch.int32) >> 23 & 255
    counts = (exponents > 0) & (exponents < 255)
    median = exponents.float().masked_fill(~counts, torch.nan).nanmedian().nan_to_num().int()
    levels = (exponents - median).div(LEVEL_BITS, rounding_mode="trunc").clamp(-LEVELS // 2, LEVELS // 2 - 1)
    return (levels * counts).to(torch.int8)


def find(y: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """[scale, low] of each column, and the level of each row."""
    if not len(y):
        return y.new_zeros(2, y.shape[1]), y.new_zeros(0, dtype=torch.int8)
    y = y * level_factors(levels := _levels(y))[:, None]
    count, (low, high) = min(len(y), SAMPLED_ROWS), (y.amin(0), y.amax(0))
    sample, span = y[_sampled(y)], high - low
    unit, top = 1 / span.clamp(SMALLEST_RANGE), torch.full_like(span, 2**bits - 1)
    total = ((sample - low) * unit * 2**16).nan_to_num(0).clamp(0, 2**16).int().sum(0)
    mean = total.float() / torch.full_like(span, count * 2**16)
    sampled_share = torch.full_like(span, count) / torch.full_like(span, len(y))

    def error(ranges: Tensor) -> Tensor:
        """The sample may miss the extremes, and clipping them is not free."""
        errors = ((rounded(rows, ranges, bits) - rows) * unit).square() * 2 ** (20 + bits)
        total = errors[2:].nan_to_num(GREATEST_ERROR).clamp(max=GREATEST_ERROR).int().sum(0)
        return total.float() + (errors[0] + errors[1]) * sampled_share

    rows, share = torch.cat([low[None], high[None], sample]), torch.ones_like(span)
    best, least = torch.stack([span / top, low]), torch.full_like(span, torch.inf)
    for _ in range(candidates(bits)):
        # Round the mean, but within the extremes: the zeros of ReLU or of word counts stay exact.
        start = (mean - 0.5 * share).minimum(1 - share).clamp(0)
        ranges = torch.stack([span * share / top, low + start * span])
        is_better = (found := error(ranges)) < least
        best, least, share = ranges.where(is_better, best), found.where(is_better, least), share * NARROWING
    return best, levels


def still_suit(stored: Tensor, y: Tensor, found: Codes, tolerance: float) -> Tensor:
    """Whether calibrated ranges leave at most `tolerance` times the error of those just found.

    That is judged in steps of the found ranges: on the sample, on the rows that lie furthest out, and on the shortest.
    It must hold as the rows are, where a clipped hub shows, and with each at its level, where a lost short row does.
    Calibration knew no levels, and rows one level down occur in ordinary features, so short rows have a level's grace.
    """
    (step, low), top, count = stored, 2**found.bits - 1, min(len(y), _ODD_ROWS)
    reach = (y - (low + step * top / 2)).div_(step + SMALLEST_RANGE).abs_().amax(1)
    levels = y.new_zeros(len(y)) if found.levels is None else found.levels
    rows = torch.cat([_sampled(y), reach.topk(count).indices, levels.topk(count, largest=False).indices])
    y, levels, (scale, low) = y[rows], levels[rows, None], found.statistics
    factors = level_factors(levels)
    weights = level_factors(torch.stack([0 * levels, levels + (levels < 0)])) / (
        scale + 1e-4 * low.abs() + SMALLEST_RANGE
    )
    old, new = (
        torch.linalg.vector_norm((x - y) * weights, dim=(1, 2))
        for x in (rounded(y, stored, found.bits), rounded(y * factors, found.statistics, found.bits) / factors)
    )
    return (old <= tolerance * new + 0.01).all()
