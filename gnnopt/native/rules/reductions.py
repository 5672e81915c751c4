"""ATen's reductions, normalisations and products."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gnnopt.ir import values as V
from gnnopt.ir.values import Op, Value
from gnnopt.native import maps
from gnnopt.native import tensors as T
from gnnopt.native.maps import cast, computed, formula
from gnnopt.native.rules.table import rule
from gnnopt.native.steps import NoForm, Var, constant, with_origin


def _axes(x: Var, dims: Any) -> list[int]:
    return [x.axis(dims)] if isinstance(dims, int) else [x.axis(dim) for dim in dims or range(x.rank)]


def _finished(y: Var, axes: Sequence[int], keepdim: bool) -> Var:
    return y if keepdim else T.squeeze(y, axes)


def _real(x: Var, dtype: Any = None) -> Var:
    if not (dtype or x.dtype).is_floating_point:
        raise NoForm(f"it is given {x.dtype}")
    return cast(x, dtype or x.dtype)


@rule("sum.dim_IntList")
def total(x: Var, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Var:
    y = T.reduce(cast(x, dtype or x.dtype), "ADD", axes := _axes(x, dims))
    return _finished(cast(y, dtype or y.dtype), axes, keepdim)


@rule("mean.dim")
def mean(x: Var, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Var:
    count = constant(T.product_of(T.size(x, axis) for axis in _axes(x, dims)))
    return formula(Value.__truediv__, total(_real(x, dtype), dims, keepdim), count)


def extreme(how: str, x: Var, dims: Any = None, keepdim: bool = False) -> Var:
    return _finished(T.reduce(x, how, axes := _axes(x, dims)), axes, keepdim)


def _truths(how: str, x: Var, dims: Any = None, keepdim: bool = False) -> Var:
    x = cast(x.detach(), torch.bool)
    count = total(x if how == "any" else computed(("eq", x, 0)), dims, keepdim)
    return computed(("ne" if how == "any" else "eq", count, 0))


every, some = functools.partial(_truths, "all"), functools.partial(_truths, "any")
rule("sum.default")(lambda x, dtype: total(x, dtype=dtype))
rule("mean.default")(lambda x, dtype: mean(x, dtype=dtype))
rule("max.default", "amax")(functools.partial(extreme, "MAX"))
rule("min.default", "amin")(functools.partial(extreme, "MIN"))
rule("all.default", "all.dim")(every)
rule("any.default", "any.dim")(some)
rule("cumsum.default")(lambda x, dim, dtype: cast(y := T.cumsum(cast(x, dtype or x.dtype), dim), dtype or y.dtype))


def _root(squares: Value) -> Value:
    """With torch's gradient of zero at the origin."""
    return V.where(origin := V.apply(Op.EQ, squares, 0), 0, V.apply(Op.SQRT, V.where(origin, 1, squares)))


@rule("linalg_vector_norm")
def _norm(x: Var, order: float, dims: Any, keepdim: bool, dtype: Any) -> Var:
    x = _real(x, dtype)
    if order == 1:
        return total(formula(functools.partial(V.apply, Op.ABS), x), dims, keepdim)
    if order != 2:
        raise NoForm(f"a norm of order {order}")
    return formula(_root, total(formula(lambda x: x * x, x), dims, keepdim))


@rule("var.correction")
def variance(x: Var, dims: Any, correction: Any, keepdim: bool) -> Var:
    squares = total(
        formula(lambda x, centre: (x - centre) * (x - centre), _real(x), mean(x, dims, True)), dims, keepdim
    )
    count, lost = T.product_of(T.size(x, axis) for axis in _axes(x, dims)), 1 if correction is None else correction
    return formula(lambda s, n: s / V.where(V.apply(Op.GT, n, lost), n - lost, 0), squares, constant(count))


rule("std.correction")(lambda *args: formula(_root, variance(*args)))


def _shifted(x: Var, dim: int) -> tuple[Var, Var, Var]:
    """The greatest, the exponentials about it, and their sum."""
    top = T.reduce(_real(x), "MAX", [dim]).detach()
    weights = computed(("exp", ("sub", x, top)), within=x.dtype)
    return top, weights, T.reduce(weights, "ADD", [dim])


@rule("_safe_softmax")
def _safe_softmax(x: Var, dim: int, dtype: torch.dtype | None) -> Var:
    return softmax(cast(x, dtype or x.dtype), dim, is_safe=True)


@rule("_softmax")
def softmax(x: Var, dim: int, *_: Any, is_safe: bool = False) -> Var:
    """A safe one gives zeros where all the scores are masked."""
    top, *parts = _shifted(x, dim)
    share = "div", *parts
    y = computed(("where", ("eq", top, -torch.inf), 0, share) if is_safe else share, within=x.dtype)

    def backward(g: Var) -> list[Var]:
        along = T.reduce(computed(("mul", g, y), within=x.dtype), "ADD", [dim])
        return [computed(("mul", y, ("sub", g, along)), within=x.dtype)]

    return y.derived([x], backward)


@rule("_log_softmax")
def _log_softmax(x: Var, dim: int, _: bool) -> Var:
    top, _weights, whole = _shifted(x, dim)
    y = computed(("sub", ("sub", x, top), computed(("log", whole), within=x.dtype)), within=x.dtype)
    return y.derived(
        [x], lambda g: [computed(("sub", g, ("mul", ("exp", y), T.reduce(g, "ADD", [dim]))), within=y.dtype)]
    )


def standardised(x: Var, axes: Sequence[int], weight: Var | None, bias: Var | None, eps: Any) -> tuple[Var, Var, Var]:
    """Then the mean and the biased variance. The weight and the bias broadcast."""
    if {y.dtype for y in (_real(x), weight, bias) if y} != {x.dtype}:
        raise NoForm("weights of another type")
    real = functools.partial(computed, within=x.dtype)
    count = T.product_of(T.size(x, axis) for axis in axes)
    centre = real(("div", T.reduce(x, "ADD", axes), count))
    near = "sub", x, centre
    spread = real(("div", T.reduce(real(("mul", near, near)), "ADD", axes), count))
    scale = real(("div", 1, ("sqrt", ("add", spread, eps))))
    unit = "mul", near, scale
    scaled = ("mul", unit, weight) if weight else unit
    operands = [y for y in (x, weight, bias) if y]
    shapes = {y: maps.shape_of(y) for y in operands}
    is_outside = weight is None or weight.rank == x.rank

    def backward(g: Var) -> list[Var | None]:
        """A weight that is constant along the axes multiplies last, so that its gradient's sums serve twice."""
        along = real(("mul", g, unit))
        inner = [g, along] if is_outside else [real(("mul", y, weight)) for y in (g, along)]
        first, second = (real(("div", T.reduce(y, "ADD", axes), count)) for y in inner)
        factor = real(("mul", scale, weight)) if weight and is_outside else scale
        of_x = real(("mul", ("sub", ("sub", inner[0], first), ("mul", unit, second)), factor))
        sums = [(y, T.reduce(z, "ADD", axes) if is_outside else z) for y, z in ((weight, along), (bias, g)) if y]
        return [of_x, *(maps.sum_to(z, shapes[y], y.rank) for y, z in sums)]

    return with_origin([real(("add", scaled, bias) if bias else scaled)], operands, backward)[0], centre, spread


@rule("layer_norm")
def layer_norm(x: Var, shape: Sequence[int], weight: Any, bias: Any, eps: float, *_: Any) -> Var:
    if len(shape) == x.rank:
        return T.squeeze(layer_norm(T.unsqueeze(x, 0), shape, weight, bias, eps), [0])
    if bias and not weight:
        return maps.add(layer_norm(x, shape, None, None, eps), bias)
    return standardised(x, range(x.rank - len(shape), x.rank), weight, bias, eps)[0]


def batch_norm(x: Var, weight: Var | None, bias: Var | None, eps: Any) -> tuple[Var, Var, Var]:
    """Then each channel's mean and unbiased variance."""
    axes = [0, *range(2, x.rank)]
    weight, bias = (y and T.arrange(y, [-1, 0, *[-1] * (x.rank - 2)]) for y in (weight, bias))
    count = T.product_of(T.size(x, axis) for axis in axes)
    x = maps.provided(x, computed(("gt", count, 1)), "BAD_SIZE", "batch statistics need several rows")
    y, centre, spread = standardised(x, axes, weight, bias, eps)
    unbiased = computed(("mul", spread, ("div", count, ("sub", count, 1))), within=x.dtype)
    return y, T.squeeze(centre, axes), T.squeeze(unbiased, axes)


@rule("matmul.default", "mm.default", "mv.default", "bmm.default", "dot.default")
def matmul(a: Var, b: Var, start: Var | None = None) -> Var:
    if not a.rank or not b.rank:
        raise NoForm("a product of single numbers")
    if b.rank == 1:
        return T.squeeze(matmul(a, T.unsqueeze(b, 1), start), [-1])
    if a.rank == 1:
        return T.squeeze(matmul(T.unsqueeze(a, 0), b, start), [-2])
    if a.rank == b.rank == 2:
        return T.product(a, b, start)
    (*of_a, rows, depth), (*of_b, other, width) = T.sizes(a), T.sizes(b)
    if b.rank == 2:
        flat = T.reshape(a, [T.product_of([*of_a, rows]), depth])
        return T.reshape(T.product(flat, b, start), [*of_a, rows, width])
    ones = [constant(1)] * abs(a.rank - b.rank)
    pairs = zip((ones + of_a)[-max(a.rank, b.rank) + 2 :], (ones + of_b)[-max(a.rank, b.rank) + 2 :], strict=True)
    stack = [maps.number(("where", ("eq", m, 1), n, m)) for m, n in pairs]
    a, b = (
        T.reshape(T.expand(x, [*stack, *own]), [T.product_of(stack), *own])
        for x, own in ((a, (rows, depth)), (b, (other, width)))
    )
    return T.reshape(T.product(a, b), [*stack, rows, width])


@rule("linear.default")
def linear(x: Var, weight: Var, bias: Var | None) -> Var:
    if weight.rank > 2 or (bias and bias.rank > 1):
        raise NoForm("a weight of too many axes")
    return matmul(x, T.arrange(weight, range(weight.rank)[::-1]), bias)


@rule("addmm.default")
def _addmm(start: Var, a: Var, b: Var, beta: Any, alpha: Any) -> Var:
    if beta != 1 or alpha != 1:
        raise NoForm("it has factors")
    return T.product(a, b, start)


def contract(equation: str, *operands: Var) -> Var:
    """A pair at a time, from the left."""
    given, wanted = equation.split("->")
    (names, *later), y = given.split(","), operands[0]
    lengths = {n: T.size(x, i) for x, own in zip(operands, [names, *later], strict=True) for i, n in enumerate(own)}

    def only(x: Var, own: str, needed: str) -> tuple[Var, str]:
        gone = [i for i, name in enumerate(own) if name not in needed]
        return total(x, gone) if gone else x, "".join(name for name in own if name in needed)

    def grouped(x: Var, own: str, *groups: list[str]) -> Var:
        x = T.arrange(x, [own.index(name) for group in groups for name in group])
        return T.reshape(x, [T.product_of(lengths[name] for name in group) for group in groups])

    for i, (x, own) in enumerate(zip(operands[1:], later, strict=True)):
        needed = wanted + "".join(later[i + 1 :])
        (y, names), (x, own) = only(y, names, needed + own), only(x, own, needed + names)
        stack, depth = ([n for n in names if n in own and (n in needed) == flag] for flag in (True, False))
        rows, columns = [n for n in names if n not in own], [n for n in own if n not in names]
        result = stack + rows + columns
        if depth:
            groups = [[*[stack] * bool(stack), *rest] for rest in ((rows, depth), (depth, columns))]
            y = T.reshape(
                T.product(grouped(y, names, *groups[0]), grouped(x, own, *groups[1])), [lengths[n] for n in result]
            )
        else:
            y = formula(
                Value.__mul__, *(T.arrange(_real(z), [n.find(k) for k in result]) for z, n in ((y, names), (x, own)))
            )
        names = "".join(result)
    y, names = only(y, names, wanted)
    return T.arrange(y, [names.index(name) for name in wanted])


@rule("linalg_cross")
def cross(a: Var, b: Var, dim: int) -> Var:
    def turned(x: Var, by: int) -> Var:
        return T.cat([T.narrow(_real(x), dim, by, 3), T.narrow(x, dim, 0, by)], dim)

    return formula(lambda p, q, r, s: p * q - r * s, turned(a, 1), turned(b, 2), turned(a, 2), turned(b, 1))
