"""A contraction of a one-hot operand with a table is a lookup, and with a table of matrices a typed product.

    einsum("nu,ne,uev->nv", x, kinds, W)   ->   einsum("nu,nuv->nv", x, lookup(kinds.argmax(1), W.permute(1, 0, 2)))

An input is guarded to be one-hot, and is multiplied out once it has not been.
"""

import math
from typing import NamedTuple

import torch

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.tracer import Tracer
from gnnopt.compat import operators as private
from gnnopt.compat.tensors import storage_of
from gnnopt.frontends.contractions import join
from gnnopt.ir import ops
from gnnopt.ir.coefficients import is_one_hot
from gnnopt.ir.program import Node, Program, calls, has_effect, is_static, is_tensor, shape, value
from gnnopt.ir.registry import Role, has_role

aten = torch.ops.aten

_LEAST_TABLE = 2**13
"""Numbers. A product with fewer costs no more than the guard and the lookup."""
_EXACT = (torch.float32, torch.float64)
_SAME_NUMBERS = (aten.expand.default, aten.reshape.default, aten.clone.default, aten.detach.default, aten.alias.default)


class _Kinds(NamedTuple):
    source: Node
    """One-hot along its second axis. If it is a comparison, a row may also be empty."""
    scale: float


def look_up_kinds(program: Program, tracer: Tracer) -> None:
    found: dict[Node, bool] = {}

    def kinds_of(x: Node) -> _Kinds | None:
        if not program.rows(x) or sum(size > 1 for size in shape(x)[1:]) != 1 or value(x).requires_grad:
            return None
        kinds = _origin(x)
        if kinds.source not in found:
            found[kinds.source] = _is_one_hot(kinds.source, tracer)
        return kinds if found[kinds.source] else None

    products = [x for x in program.graph.nodes if calls(x, ops.contract) and program.rows(x) and not has_effect(x)]
    for node in products:
        # The order was chosen for a dense operand, and may leave a matrix or an outer product for each row.
        for inner in [x for x in node.args[1:] if x in products and len(x.users) == node.args.count(x) == 1]:
            tables = [x for x in (*node.args[1:], *inner.args[1:]) if _is_table(x)]
            is_wide = math.prod(shape(inner)[1:]) > math.prod(shape(node)[1:])
            if len(node.args) == len(inner.args) == 3 and tables and is_wide and any(map(kinds_of, inner.args[1:])):
                join(program, node, inner)
    for node in [x for x in program.graph.nodes if x in products]:
        for table, x in ((table, x) for table in filter(_is_table, node.args[1:]) for x in node.args[1:]):
            if (axis := _axis_between(node, x, table)) and (kinds := kinds_of(x)):
                with program.replacing(node):
                    node.replace_all_uses_with(_looked_up(program, node, x, table, axis, kinds))
                program.note_rewrite("reorder", "a product with a one-hot operand taken as a lookup", node)
                break
    if any(found.values()):
        program.prune()


def _is_table(x: Node) -> bool:
    return is_static(shape(x)) and math.prod(shape(x)) >= _LEAST_TABLE


def _origin(x: Node) -> _Kinds:
    """What is beneath reshaping, casts and scaling."""
    scale = 1.0
    while x.op == "call_function" and x.args and is_tensor(before := x.args[0]) and not has_effect(x):
        if shape(before)[:1] != shape(x)[:1] or math.prod(shape(before)[1:]) != math.prod(shape(x)[1:]):
            break
        is_scaled = calls(x, aten.mul.Scalar, aten.mul.Tensor) and isinstance(x.args[1], float)
        is_cast = calls(x, private.to_copy.default) and value(x).device == value(before).device
        is_cast &= value(x).dtype in _EXACT or value(before).dtype == torch.bool
        if is_scaled and value(x).dtype == value(before).dtype in _EXACT:
            scale *= x.args[1]
        elif not (is_cast or has_role(x, Role.RESHAPE) or calls(x, *_SAME_NUMBERS)):
            break
        x = before
    return _Kinds(x, scale)


def _is_one_hot(x: Node, tracer: Tracer) -> bool:
    if calls(x, aten.eq.Tensor):
        # This is how `one_hot` is traced.
        ids, classes = x.args
        classes = classes.args[0] if calls(classes, aten.detach.default) else classes
        is_column = len(shape(x)) == 2 and shape(ids)[1:] == (1,) and value(ids).dtype == torch.int64
        return is_column and calls(classes, aten.arange.default) and value(classes).dtype == torch.int64
    if len(shape(x)) != 2 or x.op != "placeholder" or (storage := storage_of(value(x))) not in tracer.recorder.inputs:
        return False
    # On a GPU the guard would make the host wait.
    if storage in tracer.recorder.written or not value(x).is_cpu:
        return False
    ref = tracer.recorder.inputs[storage][1]
    with tracer.recorder.for_real():
        if tracer.inputs.varies(Ref(is_so := is_one_hot(ref.value), None, f"whether {ref.path} is one-hot")):
            return False
        return is_so and tracer.reader.expect("{0}({1})", is_one_hot, ref)


def _names(node: Node) -> tuple[dict[Node, str], str]:
    given, wanted = node.args[0].split("->")
    return dict(zip(node.args[1:], given.split(","), strict=True)), wanted


def _axis_between(node: Node, x: Node, table: Node) -> str | None:
    """The one that is summed over these two alone, if `x` has no other beside the rows."""
    names, wanted = _names(node)
    if x is table or len(names) < len(node.args) - 1 or names[x][:1] != wanted[0] or wanted[0] in names[table]:
        return None
    axes = [name for name, size in zip(names[x][1:], shape(x)[1:], strict=True) if size != 1]
    is_shared = len(axes) == 1 and axes[0] in names[table] and node.args[0].count(axes[0]) == 2
    return axes[0] if is_shared else None


def _looked_up(program: Program, node: Node, x: Node, table: Node, axis: str, kinds: _Kinds) -> Node:
    emit, (names, wanted) = program.emit, _names(node)
    own, row = names.pop(table), names.pop(x)[0]
    # The axes that are summed come first, as in the matrix of a product.
    order = axis + "".join(sorted(own.replace(axis, ""), key=lambda name: name in wanted))
    is_compared = kinds.source.op != "placeholder"
    rows = emit(private.to_copy.default, kinds.source, dtype=value(node).dtype) if is_compared else kinds.source
    rows = rows if value(rows).dtype != torch.bool else emit(private.to_copy.default, rows, dtype=torch.int8)
    ids = emit(aten.argmax.default, rows, 1)
    result = emit(ops.lookup, ids, emit(aten.permute.default, table, [own.index(name) for name in order]), None)
    given = [*names.values(), row + order[1:]]
    kept = "".join(name for name in wanted if name in "".join(given))
    if given != [kept]:
        result = emit(ops.contract, f"{','.join(given)}->{kept}", *names, result)
    if kept != wanted:
        result = emit(ops.reshape_rows, result, shape(node)[1:])
    if is_compared:
        found = emit(ops.reshape_rows, emit(aten.sum.dim_IntList, rows, [1]), (1,) * len(wanted[1:]))
        result = emit(aten.mul.Tensor, result, found)
    return result if kinds.scale == 1 else emit(aten.mul.Tensor, result, kinds.scale)
