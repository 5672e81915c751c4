"""Finds ranges and levels as quant/ranges.py does. All that is found stays on the device, so the host never waits."""

import triton
import triton.language as tl

from gnnopt.quant import codes, ranges

LEVELS, LEVEL_BITS = tl.constexpr(codes.LEVELS), tl.constexpr(codes.LEVEL_BITS)
SMALLEST_RANGE, GREATEST_ERROR = tl.constexpr(codes.SMALLEST_RANGE), tl.constexpr(float(ranges.GREATEST_ERROR))
SAMPLED_ROWS, SAMPLE_STRIDE = tl.constexpr(ranges.SAMPLED_ROWS), tl.constexpr(ranges.SAMPLE_STRIDE)
NARROWING = tl.constexpr(ranges.NARROWING)
PARTS = tl.constexpr(256)
"""The most programs that share a column's rows."""


@triton.jit
def power_of_8(level: tl.tensor) -> tl.tensor:
    return ((level * LEVEL_BITS + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _load(
    x: tl.tensor,
    after: tl.tensor,
    row: tl.tensor,
    has_row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
) -> tl.tensor:
    y = tl.load(x + row[:, None] * WIDTH + column[None, :], has_row[:, None] & (column[None, :] < WIDTH), 0)
    if RELU:
        y = tl.where(y < 0, 0, y)
    if after is not None:
        y *= tl.load(after + row, has_row, 0)[:, None]
    return y


@triton.jit(do_not_specialize=["rows"])
def count_exponents(
    x: tl.tensor,
    after: tl.tensor,
    rows: tl.tensor,
    exponents: tl.tensor,
    counts: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The exponent of each row's greatest magnitude, and how many rows have each."""
    row, exponent = tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        y = _load(x, after, row, row < rows, start + tl.arange(0, COLUMNS), WIDTH, RELU)
        exponent = tl.maximum(exponent, tl.max(y.to(tl.int32, bitcast=True) >> 23 & 255, 1))
    exponent = tl.where(exponent < 255, exponent, 0)
    tl.store(exponents + row, exponent.to(tl.uint8), row < rows)
    found, each = tl.histogram(exponent, 256), tl.arange(0, 256)
    tl.atomic_add(counts + each, found, (found > 0) & (each > 0), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def find_extremes(
    x: tl.tensor,
    after: tl.tensor,
    rows: tl.tensor,
    exponents: tl.tensor,
    counts: tl.tensor,
    levels: tl.tensor,
    factors: tl.tensor,
    extremes: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each row's level, `after` times its factor, and [programs, 2, WIDTH] extremes."""
    found = tl.load(counts + tl.arange(0, 256))
    median = tl.sum((tl.cumsum(found, 0) < (tl.sum(found) + 1) // 2).to(tl.int32))
    first, column = tl.program_id(0).to(INDEX) * ROWS, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    low, high = tl.full((ROWS, COLUMNS), float("inf"), tl.float32), tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    while first < rows:
        row = first + tl.arange(0, ROWS)
        has_row, writes = row < rows, row < tl.where(tl.program_id(1) == 0, rows, 0)
        exponent = tl.load(exponents + row, has_row, 0).to(tl.int32)
        steps = tl.where(exponent > 0, tl.abs(exponent - median) // LEVEL_BITS, 0)
        level = tl.where(exponent > median, tl.minimum(steps, LEVELS // 2 - 1), -tl.minimum(steps, LEVELS // 2))
        factor = power_of_8(-level)
        y = _load(x, after, row, has_row, column, WIDTH, RELU) * factor[:, None]
        low, high = tl.where(has_row[:, None] & (y < low), y, low), tl.where(has_row[:, None] & (y > high), y, high)
        if after is not None:
            factor *= tl.load(after + row, has_row, 0)
        tl.store(levels + row, level.to(tl.int8), writes)
        tl.store(factors + row, factor, writes)
        first += tl.num_programs(0) * ROWS
    own = extremes + tl.program_id(0).to(INDEX) * 2 * WIDTH + column
    tl.store(own, tl.min(low, 0), column < WIDTH)
    tl.store(own + WIDTH, tl.max(high, 0), column < WIDTH)


@triton.jit
def _within(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, tl.where(x < most, x, most), 0)


@triton.jit
def _errors(y: tl.tensor, scale: tl.tensor, low: tl.tensor, unit: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    inverse = tl.where(scale > SMALLEST_RANGE, tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale), 0)
    code = _within((y - low) * inverse + 0.5, (1 << BITS) - 1.0).to(tl.int32)
    miss = (code.to(tl.float32) * scale + low - y) * unit
    return miss * miss * (1.0 * (1 << 20 + BITS))


@triton.jit(do_not_specialize=["rows", "parts"])
def choose_ranges(
    x: tl.tensor,
    after: tl.tensor,
    rows: tl.tensor,
    levels: tl.tensor,
    extremes: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    BITS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    own = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    column, part = own[None, :], tl.arange(0, PARTS).to(INDEX)[:, None]
    place, inside = extremes + part * 2 * WIDTH + column, (part < parts) & (column < WIDTH)
    low = tl.min(tl.load(place, inside, float("inf")), 0, keep_dims=True)
    high = tl.max(tl.load(place + WIDTH, inside, float("-inf")), 0, keep_dims=True)
    span, ones = high - low, tl.full((1, COLUMNS), 1, tl.float32)
    unit, top = tl.div_rn(ones, tl.maximum(span, SMALLEST_RANGE)), ones * ((1 << BITS) - 1)

    number, count = tl.arange(0, SAMPLED_ROWS), ones * tl.minimum(rows, SAMPLED_ROWS).to(tl.float32)
    row, is_sampled = (number.to(tl.int64) * SAMPLE_STRIDE % rows).to(INDEX), (number < rows)[:, None]
    factor = power_of_8(-tl.load(levels + row).to(tl.int32))
    sample = _load(x, after, row, number < rows, own, WIDTH, RELU) * factor[:, None]
    places = tl.where(is_sampled, _within((sample - low) * unit * 65536, 65536.0), 0).to(tl.int32)
    mean = tl.div_rn(tl.sum(places, 0, keep_dims=True).to(tl.float32), count * 65536)
    sampled_share = tl.div_rn(count, ones * rows.to(tl.float32))

    best_scale, best_low, least, share = tl.div_rn(span, top), low, ones * float("inf"), ones
    for _ in range(CANDIDATES):
        scale, start = tl.div_rn(span * share, top), low + _within(mean - 0.5 * share, 1 - share) * span
        errors = _errors(sample, scale, start, unit, BITS)
        errors = tl.where(is_sampled, tl.where(errors < GREATEST_ERROR, errors, GREATEST_ERROR), 0).to(tl.int32)
        tails = _errors(low, scale, start, unit, BITS) + _errors(high, scale, start, unit, BITS)
        found = tl.sum(errors, 0, keep_dims=True).to(tl.float32) + tails * sampled_share
        best_scale, best_low = tl.where(found < least, scale, best_scale), tl.where(found < least, start, best_low)
        least, share = tl.where(found < least, found, least), share * NARROWING
    tl.store(out + column, best_scale, column < WIDTH)
    tl.store(out + WIDTH + column, best_low, column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def mask_levels(levels: tl.tensor, rows: tl.tensor, masks: tl.tensor, WORDS: tl.constexpr, INDEX: tl.constexpr) -> None:
    """A word, zero at first, with a bit for each level that some row has; then a plane of the rows of each level."""
    word, words = tl.program_id(0).to(INDEX) * WORDS + tl.arange(0, WORDS), tl.cdiv(rows, 32).to(INDEX)
    row = word[:, None] * 32 + tl.arange(0, 32)[None, :]
    low_bits, present = tl.where(row < rows, tl.load(levels + row, row < rows, 0).to(tl.int32) & LEVELS - 1, -1), 0
    for level in range(LEVELS):
        mask = tl.sum((low_bits == level).to(tl.int32) << tl.arange(0, 32)[None, :], 1)
        tl.store(masks + 1 + level * words + word, mask, word < words)
        present |= tl.max((mask != 0).to(tl.int32)) << level
    tl.atomic_or(masks, present, sem="relaxed")
