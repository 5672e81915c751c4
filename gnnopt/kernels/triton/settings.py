"""How a kernel may be launched, and the block of rows that follows from it.

A row's edges are added in their own order under every setting. `vector` and `warps` can change the order of a sum
along a row, and with `window` that of a total over all rows.
"""

from typing import NamedTuple

from gnnopt.ir.domain import Domain
from gnnopt.kernels.plan import Kernel
from gnnopt.kernels.triton.blocks import MIN_DOT
from gnnopt.kernels.triton.footprint import Footprint

_WARP, _MAX_WARPS = 32, 16
_MAX_PER_THREAD = 32
"""Of the widest value. More would spill."""
_MAX_LIVE = 160
"""Numbers in a thread."""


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
    if footprint.has_products:
        return (MIN_DOT * footprint.peak + footprint.matrices) // (_WARP * _product_warps(footprint))
    # Beyond eight warps, each thread has fewer registers.
    return footprint.peak // min(max(footprint.widest, _WARP), _WARP * 8)


def _product_warps(footprint: Footprint) -> int:
    return 8 if footprint.widest > _WARP else 4


def block_for(kernel: Kernel, footprint: Footprint, settings: Settings) -> Block:
    """By default, the block that fills the registers without spilling, from a count of the values held at once.

    A sweep then takes one warp where it can: Triton moves data between its lanes by shuffles, and no barrier holds a
    short row back for a long one.
    """
    widest, gathered, held, peak, *_ = footprint
    fitting = (n for n in (8 if held <= 6 * widest else 4, 4, 2) if n * peak <= _MAX_LIVE * widest)
    per_thread = next(fitting, 1)
    warps = min(max(widest // (_WARP * per_thread), 1 if kernel.sweeps else 4) * settings.warps, _MAX_WARPS)
    if kernel.domain is Domain.NONE:
        return Block(1, warps)
    if footprint.has_products:
        # The least that `tl.dot` takes, since backward holds a gradient of each matrix as well.
        return Block(MIN_DOT * settings.warps, _product_warps(footprint))
    if settings.vector:
        per_thread = min(settings.vector * widest // gathered, _MAX_PER_THREAD)
    return Block(min(max(_WARP * warps * per_thread // widest, 1), _WARP * warps), warps)
