"""Counts what a kernel holds and does, from which its block is chosen and whether it is split."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.triton.blocks import WARP, padded, padded_size
from gnnopt.kernels.triton.parts import CutKernel
from gnnopt.kernels.triton.views import view_of

_PRODUCT_VALUES, _BASE_ACCESSES = 16, 40
"""A product compiles as slowly as that many values. Triton's other passes cost as much as that many accesses."""


class Footprint(NamedTuple):
    """Sizes are for one row, in padded numbers."""

    widest: int
    gathered: int
    """The widest that it loads for an edge."""
    thinnest: int
    """The narrowest of those loads that is as wide as a warp."""
    held: int
    """All that it loads and accumulates."""
    peak: int
    """The most that is live at once."""
    matrices: int
    """The gradients of matrices that it accumulates, which all rows share."""
    vectors: int
    """The fewest of a row that a product takes; 0 if there is no product."""
    effort: int
    """Of compiling. To lay out each load and store, Triton walks the whole function."""

    @classmethod
    def of(cls, kernel: CutKernel) -> "Footprint":
        reads, parts = set(kernel.reads), kernel.written()
        views = {x: view for x in V.walk(parts, reads) if (view := view_of(x, reads, kernel.side))}
        every = V.walk(kernel.roots() + parts, views)
        products = [x for x in every if x.op in V.CONTRACTIONS and x not in views]
        accesses = sum(x in views for x in every) + len(parts) + len(kernel.reductions)
        effort = (len(every) + _PRODUCT_VALUES * len(products)) * (accesses + _BASE_ACCESSES)

        gradients = [x for x in parts if x.op is Op.TOTAL and x.args[0].op is Op.OUTER]
        matrices = {x.args[1] if x.op is Op.PRODUCT else x for x in products + gradients}
        values = [x for x in every if x.op is not Op.CONST and x not in matrices]
        loaded = [x for x in values if x in views or x.op is Op.GATHER]
        streamed = [x for x in loaded if x in views and (views[x].through or views[x].stored.domain is Domain.EDGE)]
        sums = [x for x in values if (x.op in V.REDUCTIONS or x.op is Op.TOTAL) and x not in views]
        widest = max(map(padded_size, values), default=1)
        # A sweep loads all that an edge needs at once, and holds its row's values from first to last.
        pinned = {*sums, *(x for x in loaded if x.domain is Domain.EDGE and kernel.sweeps)}
        peak = _size(pinned) + _peak([x for x in every if x not in pinned], set(values))
        # A product of several vectors in each row holds them all, as two tf32 halves, long before it needs them.
        peak += 2 * _size({arg for x in products for arg in x.args if arg not in matrices and len(arg.shape) > 1})
        gathered = max(map(padded_size, streamed), default=widest)
        thinnest = min((size for x in streamed if (size := padded_size(x)) >= WARP), default=max(gathered, WARP))
        vectors = min((math.prod(padded(x.args[0].shape[:-1])) for x in products), default=0)
        return cls(widest, gathered, thinnest, _size(loaded + sums), peak, _size(gradients), vectors, effort)


def _size(values: Iterable[Value]) -> int:
    return sum(map(padded_size, values))


def _peak(order: list[Value], counted: set[Value]) -> int:
    """If they are computed in that order. A broadcast takes no room of its own, nor what all rows share."""
    sizes = {x: padded_size(V.beneath(x, (Op.EXPAND,))) for x in order if x in counted and x.domain is not Domain.NONE}
    live: set[Value] = set()
    now = peak = 0
    for x in reversed(order):
        fresh = {arg for arg in x.args if arg in sizes} - live
        now += sum(map(sizes.__getitem__, fresh)) - (sizes[x] if x in live else 0)
        live |= fresh
        peak = max(peak, now)
    return peak
