"""Online softmax: a maximum, and the sums of exponentials shifted by it, in one sweep.

A sum whose terms are proportional to exp(e - max e) can use the maximum so far, if it is rescaled whenever that grows.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.movement import has_edges
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.plan import Sweep, stored_as


class Running(NamedTuple):
    """Two names for a maximum under way, to which a back end gives values at each edge."""

    shift: Value
    """The maximum so far."""
    decay: Value
    """exp(the previous maximum - shift)"""


@dataclass
class OnlineSweep:
    terms: dict[Value, Value]
    """Each reduction, and what an edge contributes to it."""
    stores: list[Value]
    totals: list[Value]
    running: dict[Value, Running] = field(default_factory=dict)
    rescale: dict[Value, Value] = field(default_factory=dict)
    """For a sum, the factor that it takes before each term, as an expression of a `decay`."""


def merge_sweeps(sweeps: list[Sweep]) -> list[OnlineSweep]:
    merged: list[OnlineSweep] = []
    for sweep in sweeps:
        if not merged or not _absorb(merged[-1], sweep):
            merged.append(OnlineSweep({x: x.args[0] for x in sweep.reductions}, sweep.stores, sweep.totals))
    return merged


def _core(x: Value) -> Value:
    return V.beneath(x, (Op.RESHAPE, Op.EXPAND, Op.DETACH))


def _absorb(first: OnlineSweep, second: Sweep) -> bool:
    if first.running or second.stores or second.totals or any(x.op is not Op.EDGE_SUM for x in second.reductions):
        return False
    running: dict[Value, Running] = {}
    shifts: dict[Value, Value] = {}
    # Holds each value that depends on the first sweep: its factor, or None if it is not proportional to one.
    factors: dict[Value, Value | None] = dict.fromkeys(first.terms)
    for x in V.walk(second.roots(), first.terms):
        if x in factors or not any(arg in factors for arg in x.args):
            continue
        if maximum := _shifted_by(x, first):
            names = (V.make(op, (maximum,), Domain.EDGE, maximum.shape) for op in (Op.SHIFT, Op.DECAY))
            shift, decay = running.setdefault(maximum, Running(*names))
            subtracted = x.args[0].args[1]
            gathered = _core(subtracted)
            shifts[gathered] = V.reshape(shift, gathered.shape)
            (factors[x],) = V.substitute([subtracted], {gathered: V.reshape(decay, gathered.shape)})
        else:
            factors[x] = _factor(x, factors)
    rescale = {x: factors[x.args[0]] for x in second.reductions if x.args[0] in factors}
    if None in rescale.values():
        return False
    first.terms.update(zip(second.reductions, V.substitute(second.roots(), shifts), strict=True))
    first.running, first.rescale = running, {x: factor for x, factor in rescale.items() if factor}
    return True


def _shifted_by(x: Value, sweep: OnlineSweep) -> Value | None:
    """The maximum m of e, if x is exp(e - m). Either may be detached, which changes no number."""
    if x.op is not Op.EXP or x.args[0].op is not Op.SUB:
        return None
    score, shift = map(_core, x.args[0].args)
    if shift.op is not Op.GATHER:
        return None
    maximum = stored_as(shift.args[0])
    if maximum.op is Op.WHERE and _core(maximum.args[0]) is has_edges(shift.attr, maximum.domain):
        maximum = stored_as(maximum.args[1])
    is_own = maximum.op in {Op.EDGE_MAX, *V.AMAXIMA} and maximum in sweep.terms and maximum.attr == shift.attr
    return maximum if is_own and _core(maximum.args[0]) is score else None


def _factor(x: Value, factors: dict[Value, Value | None]) -> Value | None:
    dependent = [arg for arg in x.args if arg in factors]
    factor = factors[dependent[0]]
    if factor is None or len(dependent) > 1:
        return None
    if x.op in (Op.MUL, Op.NEG) or (x.op is Op.DIV and dependent[0] is x.args[0]):
        return factor
    if x.op in (Op.RESHAPE, Op.EXPAND):
        return (V.reshape if x.op is Op.RESHAPE else V.expand)(factor, x.shape)
    return None
