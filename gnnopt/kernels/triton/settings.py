"""How a kernel may be launched, and the block of rows that follows from it.

A row's edges are added in their own order under every setting. `vector` and `warps` can change the order of a sum
along a row, and with `window` that of a total over all rows.
"""

from typing import NamedTuple

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op
from gnnopt.kernels.plan import Kernel
from gnnopt.kernels.triton.blocks import MIN_DOT, padded_size

_WARP, _MAX_WARPS = 32, 16
_MAX_PER_THREAD = 32
"""Of the widest value. More would spill."""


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


class Footprint(NamedTuple):
    """What a kernel holds for one row, in padded numbers."""

    widest: int
    gathered: int
    """The widest that it loads for an edge."""
    held: int

    @classmethod
    def of(cls, kernel: Kernel) -> "Footprint":
        matrices = {x.args[1] if x.op is Op.PRODUCT else x for x in kernel.contractions()}
        values = [x for x in V.walk(kernel.roots(), set(kernel.reads)) if x.op is not Op.CONST]
        values = [x for x in values if x not in matrices]
        loaded = [x for x in values if x in kernel.reads or x.op is Op.GATHER]
        streamed = [x for x in loaded if x.domain is Domain.EDGE and (x.op is not Op.GATHER or x.attr != kernel.side)]
        widest = max(map(padded_size, values), default=1)
        held = sum(
            map(padded_size, loaded + kernel.reductions + [x for x in kernel.all_totals if x.args[0] not in matrices])
        )
        return cls(widest, max(map(padded_size, streamed), default=widest), held)


def block_for(kernel: Kernel, footprint: Footprint, settings: Settings) -> Block:
    """By default, the block that fills the registers without spilling, from a count of the values held at once.

    A sweep then takes one warp where it can: Triton moves data between its lanes by shuffles, and no barrier holds a
    short row back for a long one.
    """
    widest, gathered, held = footprint
    per_thread = 8 if held <= 6 * widest else 4
    warps = min(max(widest // (_WARP * per_thread), 1 if kernel.sweeps else 4) * settings.warps, _MAX_WARPS)
    if kernel.domain is Domain.NONE:
        return Block(1, warps)
    if kernel.contractions():
        # The least that `tl.dot` takes, since backward holds a gradient of each matrix as well.
        return Block(MIN_DOT * settings.warps, 8 if widest > _WARP else 4)
    if settings.vector:
        per_thread = min(settings.vector * widest // gathered, _MAX_PER_THREAD)
    return Block(min(max(_WARP * warps * per_thread // widest, 1), _WARP * warps), warps)
