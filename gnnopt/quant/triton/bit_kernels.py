"""Quantised products on tensor cores. Each ends in the epilogue of quant/codes.py, which requantises and repacks."""

import triton
import triton.language as tl

from gnnopt.kernels.triton.bit_mma import and_popcount
from gnnopt.quant.triton.range_kernels import LEVELS, power_of_8


@triton.jit
def _store(
    y: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    OUTPUT: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """`row` and `column` are vectors. OUTPUT is "float", or "bytes" or "rows" with a scale by row, or "columns"."""
    has_row, has_column, top = row < rows, column < WIDTH, (1 << BITS) - 1.0
    inside = has_row[:, None] & has_column[None, :]
    if RELU:
        y = tl.where(y < 0, 0, y)
    y *= tl.load(by_row + 3 * rows + row, mask=has_row)[:, None]
    poisoned = (inside & (y * 0 != 0)).to(tl.int32)
    if OUTPUT == "float":
        tl.store(out + row[:, None] * WIDTH + column[None, :], y, mask=inside)
    elif OUTPUT == "columns":
        low, inverse = (
            tl.load(by_column + 4 * WIDTH + column, has_column),
            tl.load(by_column + 5 * WIDTH + column, has_column),
        )
        codes = _rounded((y - low[None, :]) * inverse[None, :], inside, top)
        tl.store(statistics + column, float("nan"), mask=tl.max(poisoned, 0) != 0)
        octets = tl.reshape(codes, (y.shape[0] // 8, 8, y.shape[1]))
        octet, line = tl.min(tl.reshape(row, (y.shape[0] // 8, 8)), 1)[:, None] // 8, tl.cdiv(rows, 32) * 4
        for bit in tl.static_range(BITS):
            packed = tl.sum(((octets >> bit) & 1) << tl.arange(0, 8)[None, :, None], 1).to(tl.uint8)
            tl.store(
                out + (bit * WIDTH + column[None, :]) * line + octet,
                packed,
                mask=(octet * 8 < rows) & has_column[None, :],
            )
    else:
        low = tl.min(tl.where(inside, y, float("inf")), 1)
        span = tl.max(tl.where(inside, y, float("-inf")), 1) - low
        tops = tl.full(span.shape, top, tl.float32)
        codes = _rounded((y - low[:, None]) * tl.where(span > 1e-30, tl.div_rn(tops, span), 0)[:, None], inside, top)
        scale = tl.where((tl.max(poisoned, 1) != 0) | (span * 0 != 0), float("nan"), tl.div_rn(span, tops))
        tl.store(statistics + row, scale, mask=has_row)
        tl.store(statistics + rows + row, low, mask=has_row)
        tl.store(statistics + 2 * rows + row, tl.sum(codes, 1).to(tl.float32), mask=has_row)
        if OUTPUT == "bytes":
            tl.store(out + row[:, None] * WIDTH + column[None, :], (codes - 128).to(tl.int8), mask=inside)
        else:
            runs, word = tl.reshape(codes, (y.shape[0], y.shape[1] // 32, 32)), tl.arange(0, y.shape[1] // 32)[None, :]
            for bit in tl.static_range(BITS):
                packed = tl.sum(((runs >> bit) & 1) << tl.arange(0, 32)[None, None, :], 2)
                tl.store(
                    out + (bit * rows + row[:, None]) * ((WIDTH + 31) // 32) + word,
                    packed,
                    mask=has_row[:, None] & (word * 32 < WIDTH),
                )


@triton.jit
def _rounded(x: tl.tensor, inside: tl.tensor, top: tl.tensor) -> tl.tensor:
    x += 0.5
    return tl.where(inside & (x > 0), tl.where(x < top, x, top), 0).to(tl.int32)


@triton.jit
def _numbers(
    sums: tl.tensor,
    counts: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    addend: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    r, c = by_row + row[:, None], by_column + column[None, :]
    has_row, has_column = row[:, None] < rows, column[None, :] < WIDTH
    counts = tl.load(r + 2 * rows, has_row) if counts is None else counts
    inner = tl.load(c, has_column) * sums.to(tl.float32) + counts * tl.load(c + WIDTH, has_column)
    y = tl.load(r, has_row) * inner + tl.load(r + rows, has_row) * tl.load(c + 2 * WIDTH, has_column)
    y += tl.load(c + 3 * WIDTH, has_column)
    if addend is not None:
        y += tl.load(addend + row[:, None] * WIDTH + column[None, :], has_row & has_column)
    return y


@triton.jit(do_not_specialize=["rows"])
def quantise(
    x: tl.tensor,
    rows: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    OUTPUT: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row, column = (
        tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS),
        tl.program_id(1).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS),
    )
    y = tl.load(x + row[:, None] * WIDTH + column[None, :], (row[:, None] < rows) & (column[None, :] < WIDTH))
    _store(y, row, column, rows.to(INDEX), by_row, by_column, out, statistics, WIDTH, RELU, OUTPUT, BITS)


@triton.jit
def _as_block(even: tl.tensor, odd: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(tl.join(even, odd), (COLUMNS // 8, 8, 8)), (1, 0, 2)), (8, COLUMNS))


@triton.jit
def _plane_sums(
    a: tl.tensor,
    b: tl.tensor,
    offsets: tl.tensor,
    blocks: tl.tensor,
    masks: tl.tensor,
    level: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    A_BITS: tl.constexpr,
    B_BITS: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of even and of odd columns. With `masks` they are of one level's rows, and the third result counts those."""
    group = tl.program_id(0).to(words.dtype)
    # A zero that the compiler cannot see keeps it from vectorising loads, which would put four words in one lane.
    element = tl.arange(0, 4 * COLUMNS) ^ (words >> 31).to(tl.int32)
    left, right = group * 8 + element % 32 // 4, tl.program_id(1).to(words.dtype) * COLUMNS + element // 4
    even, odd, count = tl.zeros_like(element), tl.zeros_like(element), tl.zeros_like(element)
    if offsets is None:
        step, end = words * 0, tl.cdiv(words, 4)
    else:
        step, end = tl.load(offsets + group).to(words.dtype), tl.load(offsets + group + 1)
    while step < end:
        word = element % 4 + 4 * (step if offsets is None else tl.load(blocks + step))
        for i in tl.static_range(A_BITS):
            # One tile serves every plane of `b`.
            if offsets is None:
                tile = tl.load(a + (i * rows + left) * words + word, (left < rows) & (word < words), 0)
            else:
                tile = tl.load(a + step * 32 + element % 32)
            busy = 1
            if masks is not None:
                mask = tl.load(masks + 1 + level * words + word, word < words, 0)
                tile &= mask
                # Few tiles have a row of any other level than 0.
                if level != 0:
                    busy = tl.max((tile != 0).to(tl.int32))
                count += and_popcount(tile, mask, NATIVE)[0]
            if busy:
                for j in tl.static_range(B_BITS):
                    # Added in this order, the planes share their offsets. At 8 bits, one set for each would spill.
                    place = j * WIDTH * words + (right * words + word)
                    plane = tl.load(b + place, (right < WIDTH) & (word < words), 0)
                    first, second = and_popcount(tile, plane, NATIVE)
                    even, odd = even + (first << (i + j)), odd + (second << (i + j))
        step += 1
    return even, odd, count


@triton.jit(do_not_specialize=["rows", "words"])
def plane_product(
    a: tl.tensor,
    b: tl.tensor,
    offsets: tl.tensor,
    blocks: tl.tensor,
    masks: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    OUTPUT: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    A_BITS: tl.constexpr,
    B_BITS: tl.constexpr,
    NATIVE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Eight rows of `a` times some rows of `b`. With `offsets`, `a` is the tiles of bit_tiles.py.

    With the `masks` of `mask_levels`, the tiles are walked once for each level that some row has.
    """
    group, rows, words = tl.program_id(0).to(INDEX), rows.to(INDEX), words.to(INDEX)
    if masks is None:
        counts = None
        own = _plane_sums(a, b, offsets, blocks, None, 0, words, rows, WIDTH, COLUMNS, A_BITS, B_BITS, NATIVE)
        even, odd = own[0], own[1]
    else:
        even, present = tl.zeros((4 * COLUMNS,), tl.float32), tl.load(masks)
        odd, count = even, even
        for i in range(LEVELS - 1, -1, -1):
            if present >> i & 1:
                own = _plane_sums(a, b, offsets, blocks, masks, i, words, rows, WIDTH, COLUMNS, 1, B_BITS, NATIVE)
                weight = power_of_8((tl.full((), i, tl.int32) ^ LEVELS // 2) - LEVELS // 2)
                even, odd = even + own[0].to(tl.float32) * weight, odd + own[1].to(tl.float32) * weight
                count += own[2].to(tl.float32) * weight
        counts = _as_block(count, count, COLUMNS)
    sums = _as_block(even, odd, COLUMNS)
    row, column = group * 8 + tl.arange(0, 8), tl.program_id(1).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)
    if OUTPUT == "sums":
        tl.store(out + row[:, None] * WIDTH + column[None, :], sums, (row[:, None] < rows) & (column[None, :] < WIDTH))
    else:
        y = _numbers(sums, counts, row, column, rows, by_row, by_column, addend, WIDTH)
        _store(y, row, column, rows, by_row, by_column, out, statistics, WIDTH, RELU, OUTPUT, BITS)


@triton.jit(do_not_specialize=["rows"])
def byte_product(
    a: tl.tensor,
    b: tl.tensor,
    rows: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    OUTPUT: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LENGTH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row, column = (
        tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS),
        tl.program_id(1).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS),
    )
    sums, rows = tl.zeros((ROWS, COLUMNS), tl.int32), rows.to(INDEX)
    for start in range(0, LENGTH, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + row[:, None] * LENGTH + k[None, :], (row[:, None] < rows) & (k[None, :] < LENGTH), 0)
        right = tl.load(b + column[None, :] * LENGTH + k[:, None], (column[None, :] < WIDTH) & (k[:, None] < LENGTH), 0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    # Both operands were 128 less than their codes.
    of_rows = tl.load(by_row + 2 * rows + row, row < rows, 0).to(tl.int32)
    of_columns = tl.load(by_column + 6 * WIDTH + column, column < WIDTH, 0).to(tl.int32)
    sums += 128 * (of_rows[:, None] + of_columns[None, :] - 128 * LENGTH)
    y = _numbers(sums, None, row, column, rows, by_row, by_column, addend, WIDTH)
    _store(y, row, column, rows, by_row, by_column, out, statistics, WIDTH, RELU, OUTPUT, BITS)
