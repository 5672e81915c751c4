"""Python's arithmetic on sizes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gnnopt.native import maps
from gnnopt.native import tensors as T
from gnnopt.native.rules.pointwise import ON_INTEGERS
from gnnopt.native.rules.table import rule
from gnnopt.native.steps import NoForm, Var, constant
from gnnopt.plan.syntax import tree_of
from gnnopt.plan.terms import Formula

_ALIASES = {"floordiv": "floor_divide", "mod": "remainder", "not": "logical_not", "max": "maximum", "min": "minimum"}
_ALIASES |= {"and": "logical_and", "or": "logical_or", "if": "where", "sym_max": "maximum", "sym_min": "minimum"}
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "not", "and", "or")
_ROUNDING = {"ceil": "ceil", "floor": "floor", "trunc": None, "int": None}


def as_number(x: Var) -> Var:
    kind = torch.float64 if x.dtype.is_floating_point else torch.bool if x.dtype == torch.bool else torch.int64
    return replace(T.reshape(maps.cast(x.detach(), kind), []), is_number=True)


def applied(name: str, operands: Sequence[Any]) -> Var:
    given = [constant(x) for x in operands]
    within = torch.float64 if name == "div" or any(x.dtype.is_floating_point for x in given) else torch.int64
    if name in _ROUNDING:
        step = _ROUNDING[name] if within == torch.float64 else None
        return maps.number((step, given[0]) if step else given[0], torch.int64, within=within)
    if name in ("float", "sym_float"):
        return as_number(maps.cast(given[0], torch.float64))
    if name in ("div", "sqrt", "log", "exp") or (name == "pow" and within == torch.float64):
        return maps.number((name, *given), within=torch.float64)
    if name == "pow" and type(operands[1]) is int and 0 <= operands[1] <= 8:
        return constant(T.product_of(given[:1] * operands[1]))
    if len(given) > 2 and name != "if":
        return applied(name, [given[0], applied(name, given[1:])])
    if (build := ON_INTEGERS.get(_ALIASES.get(name, name))) is None or (
        name in ("floordiv", "mod") and within != torch.int64
    ):
        raise NoForm(f"`{name}` on sizes")
    return maps.number(build(*given), torch.bool if name in _TESTS else within, within=within)


def evaluated(tree: Any, operands: Sequence[Any]) -> Any:
    """A tree of `plan/syntax.py`."""
    match tree:
        case int():
            return operands[tree]
        case ["constant", number]:
            return number
        case ["call", ["name", name] | ["attribute", ["name", _], name], parts, []]:
            pass
        case [name, *parts] if name not in ("call", "name", "attribute"):
            pass
        case _:
            raise NoForm("this arithmetic on sizes")
    return applied(name, [evaluated(x, operands) for x in parts])


rule(Formula)(lambda formula, *operands: constant(evaluated(tree_of(formula.template), operands)))
rule("_local_scalar_dense")(as_number)
rule("is_nonzero")(lambda x: as_number(maps.cast(x.detach(), torch.bool)))
rule("sym_size.int")(T.size)
rule(len)(lambda x: T.size(x) if isinstance(x, Var) else len(x))
