"""Reverse-mode differentiation of region values. The result is again region values, so it can be repeated."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from gnnopt.ir import movement as M
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op, Value

# Given the result y, its gradient g and the operands: each operand's gradient, or None.
_POINTWISE: dict[Op, Callable[..., Sequence[Value | None]]] = {
    Op.ADD: lambda y, g, a, b: (g, g),
    Op.SUB: lambda y, g, a, b: (g, -g),
    Op.MUL: lambda y, g, a, b: (g * b, g * a),
    Op.DIV: lambda y, g, a, b: (g / b, -(g * y / b)),
    Op.NEG: lambda y, g, x: (-g,),
    Op.ABS: lambda y, g, x: (g * V.where(V.apply(Op.GT, x, 0), 1, V.where(V.apply(Op.GT, 0, x), -1, 0)),),
    Op.WHERE: lambda y, g, mask, a, b: (None, V.where(mask, g, 0), V.where(mask, 0, g)),
    Op.POW: lambda y, g, x, power: (g * (V.apply(Op.POW, x, power.attr - 1) * power), None),
    Op.EXP: lambda y, g, x: (g * y,),
    Op.EXPM1: lambda y, g, x: (g * (y + 1),),
    Op.LOG: lambda y, g, x: (g / x,),
    Op.LOG1P: lambda y, g, x: (g / (x + 1),),
    Op.SQRT: lambda y, g, x: (g / (y * 2),),
    Op.TANH: lambda y, g, x: (g * (1 - y * y),),
    Op.SIGMOID: lambda y, g, x: (g * ((1 - y) * y),),
    Op.ERF: lambda y, g, x: (g * (V.apply(Op.EXP, -(x * x)) * (2 / math.sqrt(math.pi))),),
    Op.SIN: lambda y, g, x: (g * V.apply(Op.COS, x),),
    Op.COS: lambda y, g, x: (-(g * V.apply(Op.SIN, x)),),
}


def _of_product(y: Value, g: Value, x: Value, matrix: Value) -> tuple[Value, Value]:
    return V.product(g, matrix, transposed=not y.attr), V.outer(g, x) if y.attr else V.outer(x, g)


def _of_outer(y: Value, g: Value, a: Value, b: Value) -> tuple[Value, Value]:
    (matrix,) = g.args
    return V.product(b, matrix, transposed=True), V.product(a, matrix, transposed=False)


# These rules read only the form of y and its operand, never their contents.
_STRUCTURAL: dict[Op, Callable[..., Sequence[Value | None]]] = {
    Op.RESHAPE: lambda y, g, x: (V.reshape(g, x.shape),),
    Op.SPREAD: lambda y, g, x: (g,),
    Op.EXPAND: lambda y, g, x: (V.sum_to(g, x.shape),),
    Op.SUM: lambda y, g, x: (V.expand(g, x.shape),),
    Op.SLICE: lambda y, g, x: (V.pad(g, y.attr[0], y.attr[1], x.shape[y.attr[0]]),),
    Op.PAD: lambda y, g, x: (V.narrow(g, y.attr[0], y.attr[1], x.shape[y.attr[0]]),),
    Op.PERMUTE: lambda y, g, x: (V.permute(g, [y.attr.index(axis) for axis in range(len(y.attr))]),),
    Op.GATHER: lambda y, g, x: (M.edge_sum(g, y.attr, x.domain),),
    Op.EDGE_SUM: lambda y, g, e: (M.gather(g, y.attr),),
    Op.EDGE_MAX: lambda y, g, e: (V.where(M.wins(y), M.gather(g, y.attr), 0),),
    **dict.fromkeys(V.AMAXIMA, lambda y, g, e: (M.shared_among_winners(g, y),)),
    Op.TOTAL: lambda y, g, x: (V.spread(g, x.domain),),
}


def varying(outputs: Iterable[Value], inputs: Iterable[Value]) -> set[Value]:
    """The values, among those that `outputs` depend on, through which a gradient can reach `inputs`."""
    active = set(inputs)
    for x in V.walk(outputs):
        if x.kind == "real" and x.op is not Op.DETACH and any(arg in active for arg in x.args):
            active.add(x)
    return active


def gradients(
    seeds: Sequence[tuple[Value, Value]], inputs: Sequence[Value], kept: Mapping[Value, Value]
) -> dict[Value, Value]:
    """The gradient of each input that the (output, gradient) pairs reach.

    `kept` renames forward values before the rules see them, so that no simplification reaches beneath one.
    """
    outputs = [output for output, _ in seeds]
    order = V.walk(outputs)
    renamed = dict(zip(order, V.substitute(order, kept), strict=True))
    active = varying(outputs, inputs)
    found: dict[Value, Value] = {}

    def contribute(x: Value, gradient: Value) -> None:
        found[x] = found[x] + gradient if x in found else gradient

    for output, gradient in seeds:
        if output in active:
            contribute(output, gradient)
    for y in reversed(order):
        if y not in found or not y.args:
            continue
        if y.op in _POINTWISE:
            parts = _POINTWISE[y.op](renamed[y], found[y], *(renamed[x] for x in y.args))
        elif y.op in V.CONTRACTIONS:
            parts = (_of_product if y.op is Op.PRODUCT else _of_outer)(y, found[y], *(renamed[x] for x in y.args))
        else:
            parts = _STRUCTURAL[y.op](y, found[y], *y.args)
        for x, part in zip(y.args, parts, strict=True):
            if part is None or x not in active:
                continue
            if x.domain is Domain.NONE and y.domain is not Domain.NONE:
                contribute(x, M.total(V.spread(part, y.domain)))
            else:
                contribute(x, V.spread(part, x.domain))
    return {x: found[x] for x in inputs if x in found}
