"""ATen's pointwise operators as region values.

Each formula is written so that its derivative agrees with torch's at kinks too, and so that NaN passes through.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gnnopt.ir import values as V
from gnnopt.ir.values import Operand, Value, apply, where

aten = torch.ops.aten


class NotFusable(Exception):
    """No rule covers this operator with these arguments."""


def _real(x: Operand) -> Value:
    if isinstance(x, Value) and x.kind != "real":
        raise NotFusable
    return x if isinstance(x, Value) else V.const(x)


def _compare(op: str, a: Operand, b: Operand) -> Value:
    return apply(op, _real(a), _real(b))


def _logic(op: str, *masks: Operand) -> Value:
    if not all(isinstance(mask, Value) for mask in masks):
        raise NotFusable
    return apply(op, *(x if isinstance(x, Value) and x.kind == "mask" else apply("ne", x, 0) for x in masks))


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
    return apply("sqrt", x) if power == 0.5 else apply("pow", x, power)


def _clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        raise NotFusable
    x = x if low is None else where(apply("gt", low, x), low, x)
    return x if high is None else where(apply("gt", x, high), high, x)


def _extreme(larger: bool, a: Value, b: Value) -> Value:
    first, second = (a, b) if larger else (b, a)
    # A tie splits the gradient evenly.
    tie = a * 0.5 + b * 0.5
    return where(_compare("gt", first, second), a, where(_compare("gt", second, first), b, tie))


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    positive = apply("gt", x, 0)
    return where(positive, x * scale, apply("expm1", where(positive, 0, x) * input_scale) * (alpha * scale))


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    linear = apply("gt", x * beta, threshold)
    return where(linear, x, apply("log1p", apply("exp", where(linear, 0, x * beta))) / beta)


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _leaky(x: Value, slope: Operand) -> Value:
    return x * where(apply("gt", x, 0), 1, slope)


_UNARY = ("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos")

# Each rule takes the operator's arguments in schema order.
ELEMENTWISE: dict[Any, Callable[..., Value]] = {
    **{getattr(aten, op): partial(apply, op) for op in _UNARY},
    **{getattr(aten, op): partial(_compare, op) for op in ("gt", "ge", "eq", "ne")},
    **{
        getattr(aten, f"{family}_{op}"): partial(_logic, op)
        for op in ("and", "or", "not")
        for family in ("logical", "bitwise")
    },
    aten.lt: lambda a, b: _compare("gt", b, a),
    aten.le: lambda a, b: _compare("ge", b, a),
    aten.isinf: lambda x: apply("eq", apply("abs", _real(x)), math.inf),
    aten.isnan: lambda x: _compare("ne", x, x),
    aten.add: lambda a, b, alpha: _real(a) + _real(b) * alpha,
    aten.sub: lambda a, b, alpha: _real(a) - _real(b) * alpha,
    aten.rsub: lambda a, b, alpha: _real(b) - _real(a) * alpha,
    aten.mul: lambda a, b: _real(a) * _real(b),
    aten.div: _div,
    aten.reciprocal: lambda x: 1 / x,
    aten.rsqrt: lambda x: _pow(x, -0.5),
    aten.pow: _pow,
    aten.where: lambda mask, a, b: where(mask, _real(a), _real(b)),
    aten.masked_fill: lambda x, mask, fill: where(mask, _real(fill), _real(x)),
    aten.clamp: _clamp,
    aten.clamp_min: lambda x, low: _clamp(x, low, None),
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.maximum: partial(_extreme, True),
    aten.minimum: partial(_extreme, False),
    aten.relu: lambda x: where(apply("ge", 0, x), 0, x),
    aten.hardtanh: lambda x, low, high: where(apply("ge", low, x), low, where(apply("ge", x, high), high, x)),
    aten.leaky_relu: _leaky,
    aten._prelu_kernel: _leaky,
    aten.elu: _elu,
    aten.softplus: _softplus,
    aten.gelu: _gelu,
    aten.sign: lambda x: where(apply("gt", x, 0), 1, where(apply("gt", 0, x), -1, 0)),
    aten.silu: lambda x: x * apply("sigmoid", x),
}
