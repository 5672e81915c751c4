"""Lays the many values that edges read of one end side by side, in one row.

    (a * s)[src], (b * s)[src], ...   ->   cat([a * s, b * s, ...])[src][:n], ...

An edge then needs one address, and its loads do not fall in the same few sets of the cache, as those of many arrays do.
"""

import dataclasses
import functools
import itertools
import operator
from collections import defaultdict

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.plan import stored_as

_MANY, _LEAST_SIZE = 8, 8


def with_joined_rows(region: Region) -> Region:
    late: set[Value] = set()
    groups: dict[tuple[str, Domain], list[Value]] = defaultdict(list)
    for x in V.walk(region.outputs):
        if x.op in V.REDUCTIONS or x.op is Op.TOTAL or x.op in V.CONTRACTIONS or not late.isdisjoint(x.args):
            late.add(x)
        elif x.op is Op.GATHER and x.kind == "real" and x.size >= _LEAST_SIZE and stored_as(x.args[0]).args:
            groups[x.attr, x.args[0].domain].append(x)
    changes: dict[Value, Value] = {}
    for (side, _), gathers in groups.items():
        if len(gathers) >= _MANY:
            *starts, size = itertools.accumulate((x.size for x in gathers), initial=0)
            placed = list(zip(gathers, starts, strict=True))
            parts = (V.pad(V.reshape(x.args[0], (x.size,)), 0, start, size) for x, start in placed)
            row = V.make(Op.GATHER, (functools.reduce(operator.add, parts),), Domain.EDGE, (size,), attr=side)
            changes |= {x: V.reshape(V.narrow(row, 0, start, x.size), x.shape) for x, start in placed}
    return dataclasses.replace(region, outputs=V.substitute(region.outputs, changes)) if changes else region
