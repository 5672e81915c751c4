"""A template as a tree over a fixed set of operators, so that nothing which is stored is Python text.

"{0}.shape[{1}] == 2"   <->   ["eq", ["item", ["attribute", 0, "shape"], 1], ["constant", 2]]
"""

import ast
import functools
import re
import string
from typing import Any

from gnnopt.plan.terms import MODULES

_NAMES = frozenset(
    [*MODULES, "abs", "bool", "dict", "float", "getattr", "hasattr", "int", "len", "list", "max", "min", "object"]
) | {"round", "tuple", "type"}
_BINARY: dict[str, Any] = {
    **{"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div, "floordiv": ast.FloorDiv, "mod": ast.Mod},
    **{"pow": ast.Pow, "bit and": ast.BitAnd, "bit or": ast.BitOr, "bit xor": ast.BitXor},
    **{"shift left": ast.LShift, "shift right": ast.RShift},
}
_UNARY: dict[str, Any] = {"neg": ast.USub, "not": ast.Not, "invert": ast.Invert}
_LOGIC: dict[str, Any] = {"and": ast.And, "or": ast.Or}
_COMPARISONS: dict[str, Any] = {
    **{"eq": ast.Eq, "ne": ast.NotEq, "lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE},
    **{"is": ast.Is, "is not": ast.IsNot, "in": ast.In},
}
_WORDS = {kind: word for table in (_BINARY, _UNARY, _LOGIC, _COMPARISONS) for word, kind in table.items()}
_OPERAND = re.compile(r"\b_(\d+)_\b")


@functools.lru_cache(4096)
def tree_of(template: str) -> Any:
    """A number stands for that operand. Raises `ValueError` for anything outside the set."""
    parts = (text + (f"_{field}_" if field else "") for text, field, *_ in string.Formatter().parse(template))
    return _tree(ast.parse("".join(parts), mode="eval").body)


def template_of(tree: Any) -> str:
    return _OPERAND.sub(r"{\1}", ast.unparse(_node(tree)).replace("{", "{{").replace("}", "}}"))


def _tree(node: Any) -> Any:
    match node:
        case ast.Name(name) if found := _OPERAND.fullmatch(name):
            return int(found[1])
        case ast.Name(name) if name in _NAMES:
            return ["name", name]
        case ast.Constant(value):
            return ["constant", value]
        case ast.Attribute(owner, name):
            return ["attribute", _tree(owner), name]
        case ast.Subscript(owner, key):
            return ["item", _tree(owner), _tree(key)]
        case ast.Call(function, args, keywords) if not any(x.arg for x in keywords):
            return ["call", _tree(function), [*map(_tree, args)], [_tree(x.value) for x in keywords]]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return [_WORDS[type(op)], _tree(left), _tree(right)]
        case ast.Compare(left, ops, rights):
            pairs = zip([left, *rights], ops, rights, strict=False)
            return ["and", *([_WORDS[type(op)], _tree(a), _tree(b)] for a, op, b in pairs)]
        case ast.UnaryOp(op, operand):
            return [_WORDS[type(op)], _tree(operand)]
        case ast.BoolOp(op, values):
            return [_WORDS[type(op)], *map(_tree, values)]
        case ast.IfExp(test, chosen, other):
            return ["if", *map(_tree, (test, chosen, other))]
        case ast.Tuple(items) | ast.List(items):
            return ["tuple" if isinstance(node, ast.Tuple) else "list", *map(_tree, items)]
        case ast.Dict(keys, values):
            return ["dict", [*map(_tree, keys)], [*map(_tree, values)]]
    raise ValueError(f"a plan cannot hold {ast.dump(node)}")


def _node(tree: Any) -> Any:
    match tree:
        case int():
            return ast.Name(f"_{tree}_")
        case ["name", name] if name in _NAMES:
            return ast.Name(name)
        case ["constant", value]:
            return ast.Constant(value)
        case ["attribute", owner, str(name)] if name.isidentifier():
            return ast.Attribute(_node(owner), name)
        case ["item", owner, key]:
            return ast.Subscript(_node(owner), _node(key))
        case ["call", function, args, mappings]:
            return ast.Call(_node(function), [*map(_node, args)], [ast.keyword(None, _node(x)) for x in mappings])
        case [word, left, right] if word in _BINARY:
            return ast.BinOp(_node(left), _BINARY[word](), _node(right))
        case [word, left, right] if word in _COMPARISONS:
            return ast.Compare(_node(left), [_COMPARISONS[word]()], [_node(right)])
        case [word, operand] if word in _UNARY:
            return ast.UnaryOp(_UNARY[word](), _node(operand))
        case [word, *values] if word in _LOGIC:
            return ast.BoolOp(_LOGIC[word](), [*map(_node, values)])
        case ["if", test, chosen, other]:
            return ast.IfExp(*map(_node, (test, chosen, other)))
        case ["tuple" | "list" as word, *items]:
            return (ast.Tuple if word == "tuple" else ast.List)([*map(_node, items)])
        case ["dict", keys, values]:
            return ast.Dict([*map(_node, keys)], [*map(_node, values)])
    raise ValueError(f"a plan cannot hold {tree!r}")
