"""Arithmetic on sizes, which stays symbolic where it can, and NumPy, whose pure functions the guards compute."""

import math
import operator
from collections.abc import Callable
from types import MethodDescriptorType, WrapperDescriptorType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gnnopt.capture.interpreter.operators import BINARY, IN_PLACE
from gnnopt.capture.interpreter.reads import Ref, looked_at
from gnnopt.capture.interpreter.signals import MISSING
from gnnopt.compat.symbols import log2

if TYPE_CHECKING:
    from gnnopt.capture.tracer import Tracer

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_OF_SIZES: dict[Any, Callable[..., Any]] = {
    **{x: x for x in (*BINARY, *IN_PLACE, operator.neg, operator.pos, abs, bool, min, max, math.floor, math.ceil)},
    **{int: torch.sym_int, operator.index: torch.sym_int, float: torch.sym_float},
}
_OF_DEGREES: dict[Any, Callable[..., Any]] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.power: operator.pow},
    np.true_divide: operator.truediv,
    **dict.fromkeys((np.sqrt, math.sqrt), torch.sym_sqrt),
    **dict.fromkeys((np.log2, math.log2), log2),
    **dict.fromkeys((np.log, math.log), lambda x: log2(x) * math.log(2)),
    **dict.fromkeys((np.log1p, math.log1p), lambda x: log2(x + 1) * math.log(2)),
}
"""A mailbox's length has no one value that the guards could compute with."""

_NUMPY = (
    "array asarray arange linspace zeros ones full eye prod sum mean std cumsum max min round clip concatenate stack"
)
_ARRAY_METHODS = frozenset(
    [
        "__getitem__",
        "__len__",
        "__bool__",
        "__int__",
        "__float__",
        "__index__",
        "__neg__",
        "__abs__",
        "item",
        "tolist",
        "astype",
        "copy",
        "reshape",
        "ravel",
        "flatten",
        "transpose",
        "sum",
        "mean",
        "std",
        "max",
        "min",
        "prod",
        "cumsum",
        "any",
        "all",
        "argmax",
        "argmin",
    ]
) | {f"__{side}{name}__" for name in BINARY.values() for side in ("", "r")}
_PURE = {id(getattr(np, name)) for name in _NUMPY.split()}
_MAX_POSITIONAL = 3
"""A further argument of NumPy's may be `out`."""


def follow(tracer: "Tracer", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target = looked_at(function)
    if any(isinstance(x, SYMBOLIC) for x in args) and not kwargs:
        has_degree = any(isinstance(x, SYMBOLIC) and tracer.sizes.mentions_degree(x) for x in args)
        table = _OF_SIZES | _OF_DEGREES if has_degree else _OF_SIZES
        rule = next((rule for known, rule in table.items() if known is target), None)
        if rule and all(issubclass(tracer.type_of(x), int | float | np.number) for x in args):
            varying = [x for x in args if isinstance(x, Ref) and tracer.inputs.varies(x)]
            if all(tracer.type_of(x) is int for x in varying):
                tracer.pin(function)
                return tracer.run(
                    lambda *xs: rule(*(x.item() if isinstance(x, np.generic) else x for x in xs)),
                    args,
                    {},
                    is_query=True,
                )
    if "out" in kwargs:
        return MISSING
    if type(target) is np.ufunc and len(args) == target.nin:
        return tracer.compute(
            tracer.pin(function), args, kwargs, each_call=not all(tracer.is_atom(tracer.type_of(x)) for x in args)
        )
    is_method = type(target) in (MethodDescriptorType, WrapperDescriptorType) and target.__objclass__ is np.ndarray
    if is_method and target.__name__ == "__iter__":
        return tracer.call(
            iter, [tracer.call(operator.getitem, args[0], i) for i in range(tracer.index(tracer.call(len, args[0])))]
        )
    if (id(target) in _PURE or (is_method and target.__name__ in _ARRAY_METHODS)) and len(args) <= _MAX_POSITIONAL:
        return tracer.compute(tracer.pin(function), args, kwargs, each_call=True)
    return MISSING
