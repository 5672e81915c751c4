"""ATen's pointwise operators as region values.

Each formula is written so that its derivative agrees with torch's at kinks too, and so that NaN passes through.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gnnopt.compat import operators as private
from gnnopt.ir import values as V
from gnnopt.ir.registry.entry import NotFusable, pointwise, register
from gnnopt.ir.values import Op, Operand, Value, apply, where

aten = torch.ops.aten


def _real(x: Operand) -> Value:
    if isinstance(x, Value) and x.kind != "real":
        raise NotFusable
    return x if isinstance(x, Value) else V.const(x)


def _compare(op: Op, a: Operand, b: Operand) -> Value:
    return apply(op, _real(a), _real(b))


def _logic(op: Op, *masks: Operand) -> Value:
    if not all(isinstance(mask, Value) for mask in masks):
        raise NotFusable
    return apply(op, *(x if isinstance(x, Value) and x.kind == "mask" else apply(Op.NE, x, 0) for x in masks))


def _div(a: Operand, b: Operand, rounding: str | None = None) -> Value:
    if rounding is not None:
        raise NotFusable
    return _real(a) / _real(b)


def _pow(x: Operand, power: Operand) -> Value:
    if not isinstance(x, Value) or isinstance(power, Value) or power == 0:
        raise NotFusable
    if power in (1, 2, 3):
        return math.prod([x] * (int(power) - 1), start=x)
    if power == -2:
        return _pow(1 / x, 2)
    if power in (-1, -0.5):
        return 1 / _pow(x, -power)
    return apply(Op.SQRT, x) if power == 0.5 else apply(Op.POW, x, power)


def _clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        raise NotFusable
    x = x if low is None else where(apply(Op.GT, low, x), low, x)
    return x if high is None else where(apply(Op.GT, x, high), high, x)


def _extreme(larger: bool, a: Value, b: Value) -> Value:
    first, second = (a, b) if larger else (b, a)
    # A tie splits the gradient evenly.
    tie = a * 0.5 + b * 0.5
    return where(_compare(Op.GT, first, second), a, where(_compare(Op.GT, second, first), b, tie))


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    positive = apply(Op.GT, x, 0)
    return where(positive, x * scale, apply(Op.EXPM1, where(positive, 0, x) * input_scale) * (alpha * scale))


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    linear = apply(Op.GT, x * beta, threshold)
    return where(linear, x, apply(Op.LOG1P, apply(Op.EXP, where(linear, 0, x * beta))) / beta)


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x * 0.5 * (apply(Op.TANH, (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply(Op.ERF, x * math.sqrt(0.5)) + 1)


def _leaky(x: Value, slope: Operand) -> Value:
    return x * where(apply(Op.GT, x, 0), 1, slope)


def _register(*targets: Any, lower: Callable[..., Value], **facts: Any) -> None:
    """An overload that torch does not tag as pointwise, such as `where` of one operand, is another operator."""
    for packet in targets:
        overloads = [getattr(packet, name) for name in packet.overloads()]
        tagged = [x for x in overloads if torch.Tag.pointwise in x.tags]
        register(*(tagged or [packet.default]), rows=pointwise, lower=lower, **facts)


for _op in V.FUNCTIONS | {Op.ABS}:
    _register(getattr(aten, _op), lower=partial(apply, _op))
for _op in (Op.GT, Op.GE, Op.EQ, Op.NE):
    _register(getattr(aten, _op), lower=partial(_compare, _op))
for _op in (Op.AND, Op.OR, Op.NOT):
    _register(getattr(aten, f"logical_{_op}"), getattr(aten, f"bitwise_{_op}"), lower=partial(_logic, _op))
_register(aten.neg, lower=lambda x: -x, linear_in=(0,))
_register(aten.lt, lower=lambda a, b: _compare(Op.GT, b, a))
_register(aten.le, lower=lambda a, b: _compare(Op.GE, b, a))
_register(aten.isinf, lower=lambda x: apply(Op.EQ, apply(Op.ABS, _real(x)), math.inf))
_register(aten.isnan, lower=lambda x: _compare(Op.NE, x, x))
_register(aten.add, lower=lambda a, b, alpha: _real(a) + _real(b) * alpha, linear_in=(0, 1))
_register(aten.sub, lower=lambda a, b, alpha: _real(a) - _real(b) * alpha, linear_in=(0, 1))
_register(aten.rsub, lower=lambda a, b, alpha: _real(b) - _real(a) * alpha)
_register(aten.mul, lower=lambda a, b: _real(a) * _real(b))
_register(aten.div, lower=_div)
_register(aten.reciprocal, lower=lambda x: 1 / x)
_register(aten.rsqrt, lower=lambda x: _pow(x, -0.5))
_register(aten.pow, lower=_pow)
_register(aten.where, lower=lambda mask, a, b: where(mask, _real(a), _real(b)))
_register(aten.masked_fill, lower=lambda x, mask, fill: where(mask, _real(fill), _real(x)))
_register(aten.clamp, lower=_clamp)
_register(aten.clamp_min, lower=lambda x, low: _clamp(x, low, None))
_register(aten.clamp_max, lower=lambda x, high: _clamp(x, None, high))
_register(aten.maximum, lower=partial(_extreme, True))
_register(aten.minimum, lower=partial(_extreme, False))
_register(aten.relu, lower=lambda x: where(apply(Op.GE, 0, x), 0, x))
_register(
    aten.hardtanh, lower=lambda x, low, high: where(apply(Op.GE, low, x), low, where(apply(Op.GE, x, high), high, x))
)
_register(aten.leaky_relu, lower=_leaky)
_register(private.prelu, lower=_leaky)
_register(aten.elu, lower=_elu)
_register(aten.softplus, lower=_softplus)
_register(aten.gelu, lower=_gelu)
_register(aten.sign, lower=lambda x: where(apply(Op.GT, x, 0), 1, where(apply(Op.GT, 0, x), -1, 0)))
_register(aten.silu, lower=lambda x: x * apply(Op.SIGMOID, x))
# Pointwise, but not tagged so in every supported torch.
register(aten.hardswish.default, aten.floor_divide.default, rows=pointwise)
