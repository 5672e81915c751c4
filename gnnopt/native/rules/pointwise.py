"""Pointwise operators. On reals they are the registry's formulas."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gnnopt.compat.operators import schema_of
from gnnopt.ir import values as V
from gnnopt.ir.registry import NotFusable, entry_of
from gnnopt.ir.registry.entry import as_real, pointwise
from gnnopt.ir.values import Op, Value
from gnnopt.native import maps
from gnnopt.native.maps import Tree, computed, formula
from gnnopt.native.rules.table import rule
from gnnopt.native.steps import NoForm, Var, constant, without_derivative

aten = torch.ops.aten


def _clamp(x: Tree, low: Tree = None, high: Tree = None) -> Tree:
    x = x if low is None else ("where", ("gt", low, x), low, x)
    return x if high is None else ("where", ("gt", x, high), high, x)


def _floor_divide(a: Tree, b: Tree, rounding: str | None = "floor") -> Tree:
    if rounding != "floor":
        raise NoForm("a division of integers that does not round down")
    return "div", a, maps.provided(constant(b), computed(("ne", b, 0)), "BAD_SIZE", "an integer is divided by zero")


def _named(name: str) -> Callable[..., Tree]:
    return lambda *args: (name, *args)


ON_INTEGERS: dict[str, Callable[..., Tree]] = {
    **{name: _named(name) for name in ("mul", "gt", "ge", "eq", "ne", "where")},
    **{f"bitwise_{name}": _named(name) for name in ("and", "or", "xor")},
    "add": lambda a, b, alpha=1: ("add", a, b if alpha == 1 else ("mul", b, alpha)),
    "sub": lambda a, b, alpha=1: ("sub", a, b if alpha == 1 else ("mul", b, alpha)),
    "rsub": lambda a, b, alpha: ("sub", b, ("mul", a, alpha)),
    "lt": lambda a, b: ("gt", b, a),
    "le": lambda a, b: ("ge", b, a),
    "neg": lambda x: ("sub", 0, x),
    "abs": lambda x: ("where", ("gt", 0, x), ("sub", 0, x), x),
    "div": _floor_divide,
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: ("sub", a, ("mul", _floor_divide(a, b), b)),
    "bitwise_not": lambda x: ("xor", x, 1 if x.dtype == torch.bool else -1),
    "logical_not": lambda x: ("eq", x, 0),
    "logical_and": lambda a, b: ("and", ("ne", a, 0), ("ne", b, 0)),
    "logical_or": lambda a, b: ("or", ("ne", a, 0), ("ne", b, 0)),
    "masked_fill": lambda x, mask, fill: ("where", mask, fill, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "maximum": _clamp,
    "minimum": lambda x, high: _clamp(x, None, high),
}


@functools.cache
def _sample(dtype: torch.dtype, has_axes: bool, is_number: bool) -> Any:
    with torch.inference_mode(False):
        x = torch.ones((1,) * has_axes, dtype=dtype, device="cpu")
    return x.item() if is_number else x


def sample(x: Any) -> Any:
    """What torch promotes as it would this."""
    return _sample(x.dtype, bool(x.rank), x.is_number) if isinstance(x, Var) else x


@rule("any pointwise")
def _pointwise(name: str, target: Any, args: list[Any]) -> Var:
    entry = entry_of(target)
    if entry.rows is not pointwise or schema_of(target).is_mutable:
        raise NoForm
    samples, operands = [*map(sample, args)], [x for x in args if isinstance(x, Var)]
    named = dict(zip((x.name for x in schema_of(target).arguments), samples, strict=True))
    dtype = within = target(**named).dtype
    if dtype == torch.bool and name not in ("where", "masked_fill"):
        within = torch.result_type(samples[0], samples[len(samples) > 1])
    if not within.is_floating_point and name in ON_INTEGERS:
        return computed(ON_INTEGERS[name](*args), dtype)
    if not within.is_floating_point:
        raise NoForm(f"it is given {within}")
    if name in ("ceil", "floor") and len(args) == 1:
        without_derivative(args[0])
        return computed((name, args[0]), within=within)
    if name == "relu":
        return maps.relu(args[0])
    if (lower := entry.lower) is None:
        raise NoForm

    def build(*leaves: Value) -> Value:
        stays = dtype == torch.bool or name in ("where", "masked_fill")
        values = iter(leaves if stays else map(as_real, leaves))
        return lower(*(next(values) if isinstance(x, Var) else x for x in args))

    try:
        return formula(build, *operands, within=within, dtype=dtype)
    except NotFusable:
        raise NoForm("it has these arguments") from None


@rule("acos")
def _acos(x: Var) -> Var:
    if not x.dtype.is_floating_point:
        raise NoForm(f"it is given {x.dtype}")
    y = computed(("acos", x), within=x.dtype)
    return y.derived([x], lambda g: [formula(lambda g, x: -g / V.apply(Op.SQRT, 1 - x * x), g, x.detach())])


@rule("pow.Tensor_Tensor")
def _pow(x: Var, power: Var) -> Var:
    if not (dtype := torch.result_type(sample(x), sample(power))).is_floating_point:
        raise NoForm(f"it is given {dtype}")
    without_derivative(power)
    slope, shape = ("where", power, ("mul", power, ("pow", x, ("sub", power, 1))), 0), maps.shape_of(x)
    y = computed(("pow", x, power), within=dtype)
    return y.derived([x], lambda g: [maps.sum_to(computed(("mul", g, slope), x.dtype, within=dtype), shape, x.rank)])
