"""How a kernel may be launched, and the block of rows that follows from it.

A row's edges are added in their own order under every setting. `vector` and `warps` can change the order of a sum
along a row, and with `window` that of a total over all rows.
"""

from typing import NamedTuple

from gnnopt.ir.domain import Domain
from gnnopt.kernels.plan import Kernel
from gnnopt.kernels.triton.blocks import MIN_DOT, WARP
from gnnopt.kernels.triton.footprint import Footprint

_MAX_WARPS = 16
_MAX_PER_THREAD = 32
"""Of the widest value. More would spill."""
_MAX_LIVE = 160
"""Numbers in a thread."""
_MAX_VECTORS = 32
"""That a product takes at once, where each row has several."""


class Settings(NamedTuple):
    window: int = 0
    """Rows are sorted by degree within each run of this many; with 0, all together."""
    unroll: int = 1
    """How many edges of a row are loaded before the first is used."""
    vector: int = 0
    """How many numbers of a neighbour's row each thread loads; with 0, as many as the registers are thought to hold."""
    warps: int = 1
    """A factor on a program's warps and rows. Programs of one warp fill at most half of a multiprocessor."""


OPTIONS = {"window": (0, 512), "unroll": (1, 4, 2, 8), "vector": (0, 4, 8, 2), "warps": (1, 2, 4)}
"""In the order in which they are tried."""


class Block(NamedTuple):
    rows: int
    warps: int


def least_registers(footprint: Footprint) -> int:
    """For a thread's numbers, in the block that spreads them most thinly."""
    if footprint.vectors:
        return (_product_rows(footprint) * footprint.peak + footprint.matrices) // (WARP * _product_warps(footprint))
    # Beyond eight warps, each thread has fewer registers.
    return footprint.peak // min(max(footprint.widest, WARP), WARP * 8)


def _product_rows(footprint: Footprint) -> int:
    """As few as `tl.dot` takes, since backward holds a gradient of each matrix as well."""
    return min(max(_MAX_VECTORS // footprint.vectors, 1), MIN_DOT)


def _product_warps(footprint: Footprint) -> int:
    return 8 if footprint.widest > WARP else 4


def block_for(kernel: Kernel, footprint: Footprint, settings: Settings) -> Block:
    """By default, the block that fills the registers without spilling, from a count of the values held at once.

    A sweep then takes one warp where it can: Triton moves data between its lanes by shuffles, and no barrier holds a
    short row back for a long one.
    """
    widest, gathered, thinnest, held, peak, *_ = footprint
    # Triton takes its layout only from loads that fill every thread. Without any, a thread may compute whole rows.
    filling = min(widest // thinnest, _MAX_PER_THREAD)
    most = max(8 if held <= 6 * widest else 4, filling)
    fitting = (n for n in (32, 16, 8, 4, 2) if n <= most and n * peak <= _MAX_LIVE * widest)
    per_thread = next(fitting, 1)
    warps = min(max(widest // (WARP * per_thread), 1 if kernel.sweeps else 4) * settings.warps, _MAX_WARPS)
    if kernel.domain is Domain.NONE:
        return Block(1, warps)
    if footprint.vectors:
        return Block(_product_rows(footprint) * settings.warps, _product_warps(footprint))
    if settings.vector:
        per_thread = min(settings.vector * widest // gathered, _MAX_PER_THREAD)
    return Block(min(max(WARP * warps * per_thread // widest, 1), WARP * warps), warps)
