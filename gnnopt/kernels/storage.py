"""Chooses the buffers that hold 16 bits a number. Kernels widen them as they load, and compute in float32.

A value that one kernel leaves for another is rounded only where that cannot set two computations of it at odds:

    h = sum(x[src] * w), y = sum(h[src] * w)      h is stored in 16 bits
    m = max(s), y = exp(s - m[dst])               m is not, since `s` is computed again in full
"""

import torch

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.plan import Kernel, Schedule

_LEAST_SIZE = 16
"""Of a value between kernels. A shorter row takes a cache line anyway."""
_LINEAR = V.LAYOUT | V.IDENTITIES | V.CONTRACTIONS | {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.WHERE, Op.GATHER}
_SUMS = (Op.EDGE_SUM, Op.TOTAL)


def narrow_buffers(region: Region, schedule: Schedule) -> dict[Value, torch.dtype]:
    wanted: dict[Value, set[torch.dtype]] = {}
    for x, (_, dtype) in zip(schedule.outputs, region.typed_outputs, strict=True):
        wanted.setdefault(x, set()).add(dtype)
    types = dict(region.typed_inputs)
    for x in (x for kernel in schedule.kernels for x in kernel.writes if x.domain is not Domain.NONE):
        if len(wanted.get(x, ())) == 1:
            (types[x],) = wanted[x]
        elif x not in wanted and region.storage and x.size >= _LEAST_SIZE:
            types[x] = region.storage
    narrow = {x: dtype for x, dtype in types.items() if x.kind == "real" and dtype.itemsize == 2}
    exact = set().union(*map(_read_exactly, schedule.kernels)) if narrow else set()
    return {x: dtype for x, dtype in narrow.items() if x.op is Op.INPUT or x not in exact}


def _read_exactly(kernel: Kernel) -> set[Value]:
    """What reaches a function, a comparison, a maximum or a divisor, with no sum over rows on the way."""
    reads = set(kernel.reads)
    exact: set[Value] = set()
    for x in reversed(V.walk(kernel.roots() + kernel.reductions, reads)):
        if x not in reads and x.op not in _SUMS:
            exact.update(x.args if x in exact else () if x.op in _LINEAR else x.args[x.op is Op.DIV :])
    return exact & reads
