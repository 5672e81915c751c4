"""SpMM on tensor cores, over the format of graph/tiles.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.graph.tiles import TILE
from gnnopt.kernels.triton import modules

_TILE = tl.constexpr(TILE)
_INTERPRETED = tl.constexpr(modules.INTERPRETED)
_PIPELINE_DEPTH = tl.constexpr(3)
_MAX_BLOCK = 128


@triton.jit
def _entries(bits: tl.tensor, start: tl.tensor, row: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Expands masks on chip. An edge's place is its column's start plus the number of bits below its own."""
    present = (bits >> row) & 1
    if weights is not None:
        below = bits & ((1 << row) - 1)
        below -= (below >> 1) & 0x5555
        below = (below & 0x3333) + ((below >> 2) & 0x3333)
        below = (below + (below >> 4)) & 0x0F0F
        present = tl.load(weights + start + ((below + (below >> 8)) & 0x1F), mask=present != 0, other=0)
    return present


@triton.jit
def _add_tile(
    total: tl.tensor,
    slot: tl.tensor,
    features: tl.tensor,
    inside: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    masks: tl.tensor,
    starts: tl.tensor,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    b = tl.load(features + tl.load(columns + slot).to(slot.dtype)[:, None] * WIDTH, mask=inside, other=0)
    row = tl.arange(0, _TILE)[:, None]
    a = _entries(tl.load(masks + slot)[None, :], tl.load(starts + slot)[None, :], row, weights).to(b.dtype)
    if PRECISION == "tf32x2":
        # Zeros and ones are exact in tf32, so only the features need a high and a low part.
        high = (b.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        total += tl.dot(a, high, tl.dot(a, b - high, input_precision="tf32"), input_precision="tf32")
    else:
        total += tl.dot(a, b, input_precision=PRECISION, out_dtype=total.dtype)
    return total


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    order: tl.tensor,
    columns: tl.tensor,
    masks: tl.tensor,
    starts: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    unit = units + 4 * tl.program_id(0).to(INDEX)
    first, end = tl.load(unit + 1).to(INDEX), tl.load(unit + 2).to(INDEX)
    lane = tl.arange(0, _TILE)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    features, inside = x + column, column < WIDTH
    total = tl.zeros((_TILE, BLOCK), partials.dtype.element_ty)
    if _INTERPRETED:
        # Triton 3.6's interpreter cannot take a range over loaded bounds, and only a range is pipelined.
        tile = first
        while tile < end:
            slot = tile * _TILE + lane
            total = _add_tile(total, slot, features, inside, weights, columns, masks, starts, WIDTH, PRECISION)
            tile += 1
    else:
        for tile in tl.range(first, end, num_stages=_PIPELINE_DEPTH):
            slot = tile * _TILE + lane
            total = _add_tile(total, slot, features, inside, weights, columns, masks, starts, WIDTH, PRECISION)

    # A tile's zeros times an infinite or NaN feature would spread NaN over the window, so redo it edge by edge.
    if tl.max((total != total).to(tl.int32)) != 0:
        total = tl.zeros((_TILE, BLOCK), total.dtype)
        kept = first * _TILE
        while kept < end * _TILE:
            bits = tl.load(masks + kept)
            b = tl.load(features + tl.load(columns + kept).to(INDEX) * WIDTH, mask=inside, other=0).to(total.dtype)
            a = _entries(bits, tl.load(starts + kept), lane[:, None], weights).to(total.dtype)
            total += tl.where((bits >> lane[:, None]) & 1 != 0, a * b, 0)
            kept += 1

    share = tl.load(unit + 3).to(INDEX)
    if share < 0:
        _store_window(y, total, order, tl.load(unit).to(INDEX), rows, column, WIDTH)
    else:
        tl.store(partials + (share * _TILE + lane[:, None]) * WIDTH + column, total, mask=inside)


@triton.jit
def _store_window(
    y: tl.tensor,
    total: tl.tensor,
    order: tl.tensor,
    window: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    position = window * _TILE + tl.arange(0, _TILE)[:, None]
    row = tl.load(order + position, mask=position < rows, other=0).to(window.dtype)
    tl.store(y + row * WIDTH + column, total, mask=(position < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def merge(
    y: tl.tensor,
    partials: tl.tensor,
    order: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Adds up a split window's units, in order."""
    split = splits + 3 * tl.program_id(0).to(INDEX)
    share, end = tl.load(split + 1).to(INDEX), tl.load(split + 2)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((_TILE, BLOCK), partials.dtype.element_ty)
    while share < end:
        row = share * _TILE + tl.arange(0, _TILE)[:, None]
        total += tl.load(partials + row * WIDTH + column, mask=column < WIDTH, other=0)
        share += 1
    _store_window(y, total, order, tl.load(split).to(INDEX), rows, column, WIDTH)


def _precision(dtype: torch.dtype, weighted: bool) -> str:
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3" if weighted else "tf32x2"


def tile_product(graph: Structure, side: Side, x: Tensor, weight: Tensor | None) -> Tensor:
    """For each node on `side`, the weighted sum of its neighbours' rows of the checked matrix `x`, in at least fp32."""
    rows, width = graph.counts[side], x.shape[1]
    order, columns, masks, starts, edge_ids, units, splits, slots = graph.tiles(side, x.device)
    # Weights would lose digits in a half type, and Triton's interpreter has no bfloat16 arithmetic.
    dtype = torch.promote_types(x.dtype, torch.float32)
    x = x.to(dtype) if weight is not None or _INTERPRETED.value else x
    weight = None if weight is None else weight.to(dtype).index_select(0, edge_ids)
    y = x.new_empty((rows, width), dtype=dtype)
    partials = y.new_empty((max(slots, 1), TILE, width))
    block = min(max(triton.next_power_of_2(width), TILE), _MAX_BLOCK)
    blocks, settings = -(-width // block), {"WIDTH": width, "BLOCK": block, "num_warps": max(block // 32, 1)}
    args = [x, weight, y, partials, order, columns, masks, starts, units, rows]
    modules.launch(multiply, (len(units), blocks), args, PRECISION=_precision(x.dtype, weight is not None), **settings)
    if len(splits):
        modules.launch(merge, (len(splits), blocks), [y, partials, order, splits, rows], **settings)
    return y
