"""Which operators leave an axis alone, so that each rank can run them on its own range of it.

    follows(linear(x, W), 0) == {x: 0}        follows(index[0], 0) == {index: 1}        follows(x.cumsum(0), 0) is None

An operator that is not listed here, or in the registry as row-wise, cannot take a split operand.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.recorder import draws
from gnnopt.compat import operators as private
from gnnopt.compat.operators import schema_of
from gnnopt.compat.tensors import pytree
from gnnopt.ir import gradients, ids, ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, arguments, calls, extent, is_tensor, shape, value
from gnnopt.ir.rowwise import is_pointwise_operator, row_operands

aten = torch.ops.aten
Axes = dict[Node, int]


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


SAME_NUMBERS = {private.to_copy, ops.held, ids.wrapped, ids.within, *_packets("alias clone detach")}
_ELEMENTWISE = {
    *(*SAME_NUMBERS, ops.edge_dropout, gradients.track, private.prelu),
    *_packets(
        "dropout native_dropout copy fill zero masked_fill where bernoulli normal uniform floor_divide complex polar"
    ),
    *_packets(
        "zeros_like ones_like full_like empty_like rand_like randn_like randint_like hardswish log_sigmoid_forward"
    ),
}
NEW = _packets("zeros ones full empty rand randn randint new_zeros new_ones new_full new_empty")
RESHAPES = {private.unsafe_view, ops.reshaped_like, *_packets("view reshape flatten squeeze unsqueeze")}
_ALONG_DIMS = {
    *(private.softmax, private.log_softmax),
    *_packets("sum nansum mean prod amax amin max min aminmax argmax argmin any all count_nonzero median var std"),
    *_packets("var_mean std_mean linalg_vector_norm logsumexp cumsum cumprod glu linalg_cross sort topk flip roll"),
    *_packets("cat stack slice select unbind split split_with_sizes slice_scatter select_scatter"),
    *_packets("gather scatter scatter_add scatter_reduce"),
}
_BATCHED = {
    **dict.fromkeys(_packets("convolution avg_pool2d max_pool2d_with_indices tril triu"), 3),
    aten.native_group_norm: 2,
}
"""The first axis of the first operand is a batch, if the result has so many axes."""


def call_of(node: Node) -> tuple[Any, dict[str, Any]]:
    """The operator's family and its arguments by name. One that works in place counts as its pure form."""
    if calls(node, ops.on_copy):
        node = type("Call", (), {"target": node.args[0], "args": node.args[1:], "kwargs": node.kwargs})
        packet = node.target.overloadpacket
        return getattr(aten, packet.__name__.removesuffix("_"), packet), arguments(node)
    return (node.target.overloadpacket, arguments(node)) if schema_of(node.target) else (node.target, {})


def is_random(node: Node) -> bool:
    target = node.args[0] if calls(node, ops.on_copy) else node.target
    return target is ops.edge_dropout or target is ops.draw_seed or (draws(target) and info(node).effect is not False)


def result_shape(node: Node) -> tuple[Any, ...]:
    """Of the first, if it has several results."""
    first = next((x for x in pytree.tree_leaves(value(node)) if isinstance(x, Tensor)), None)
    return () if first is None else tuple(map(extent, first.shape))


def follows(node: Node, axis: int, are_equal: Callable[[Any, Any], bool] = operator.eq) -> Axes | None:
    """The operands that run along this axis of the result, each with its own axis. The others are read whole."""
    (packet, given), out = call_of(node), result_shape(node)
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    target = node.args[0] if calls(node, ops.on_copy) else node.target
    if packet in NEW:
        return {}
    if packet in _ELEMENTWISE or packet in (aten.expand, aten.repeat) or is_pointwise_operator(target):
        found = _broadcast(tensors, out, axis)
        return None if packet is aten.repeat and found and given["repeats"][axis] != 1 else found
    if packet in RESHAPES:
        x = node.args[packet is ops.reshaped_like]
        sizes, before = shape(x), math.prod(out[:axis])
        return next(({x: i} for i, n in enumerate(sizes) if n == out[axis] and math.prod(sizes[:i]) == before), None)
    if (order := _order(node, packet, given, len(out))) is not None:
        return {node.args[0]: order[axis]}
    if packet in _ALONG_DIMS:
        return _beside_dims(tensors, given.get("dim", given.get("dims")), out, axis, are_equal)
    if packet is aten.embedding:
        is_plain = not given["scale_grad_by_freq"] and not given["sparse"]
        return {given["indices"]: axis} if is_plain and axis < len(out) - 1 else None
    if packet is aten.layer_norm:
        return {node.args[0]: axis} if axis < len(out) - len(node.args[1]) else None
    if packet is aten.constant_pad_nd:
        return {node.args[0]: axis} if axis < len(out) - len(node.args[1]) // 2 else None
    if packet in _BATCHED and len(out) >= _BATCHED[packet]:
        return None if axis else {node.args[0]: 0}
    if packet is private.attention_on_cpu:
        return None if axis else _broadcast(tensors, out, axis)
    if (product := as_equation(node)) is not None:
        operands, names, wanted = product
        return named(operands, names, wanted[axis])
    if not axis and (by_row := row_operands(node)):
        return dict.fromkeys(by_row, 0)
    return None


def _broadcast(tensors: list[Node], out: tuple[Any, ...], axis: int) -> Axes:
    places = {x: axis - len(out) + len(shape(x)) for x in tensors}
    return {x: i for x, i in places.items() if i >= 0 and (shape(x)[i] != 1 or out[axis] == 1)}


def _order(node: Node, packet: Any, given: dict[str, Any], rank: int) -> list[int] | None:
    """For an operator that only reorders axes: the operand's, for each of the result's."""
    order = list(range(rank))
    if packet is aten.permute:
        return [dim % rank for dim in given["dims"]]
    if packet is aten.t:
        return order[::-1]
    if packet is aten.transpose:
        a, b = given["dim0"] % rank, given["dim1"] % rank
        return [{a: b, b: a}.get(i, i) for i in order]
    if packet is ops.rows_back and len(node.args[2]) == 1:
        return [0 if i == node.args[2][0] else i + (i < node.args[2][0]) for i in order]
    if packet is ops.rows_first and len(node.args[1]) == 1:
        return [node.args[1][0], *(i for i in order if i != node.args[1][0])]
    return None


def _beside_dims(
    tensors: list[Node], named: Any, out: tuple[Any, ...], axis: int, are_equal: Callable[[Any, Any], bool]
) -> Axes | None:
    if named is None or not (named := [named] if isinstance(named, int) else list(named)):
        return None
    widest = max(len(out), len(shape(tensors[0])))
    others = [i for i in range(widest) if i not in {dim % widest for dim in named}]
    if len(out) == widest and axis not in others:
        return None
    place = axis if len(out) == widest else others[axis]
    found = {}
    for x in tensors:
        own = place if len(shape(x)) == widest else others.index(place) if len(shape(x)) == len(others) else None
        if own is None or not are_equal(shape(x)[own], out[axis]):
            return None
        found[x] = own
    return found


def as_equation(node: Node) -> tuple[list[Node], list[str], str] | None:
    """A product's operands, the names of their axes, and those of the result's. What is added has the result's."""
    if calls(node, ops.contract):
        given, wanted = node.args[0].split("->")
        return list(node.args[1:]), given.split(","), wanted
    if calls(node, aten.addmm.default):
        return list(node.args), ["mn"[2 - len(shape(node.args[0])) :], "mk", "kn"], "mn"
    if not calls(
        node,
        aten.linear.default,
        aten.matmul.default,
        aten.mm.default,
        aten.bmm.default,
        aten.dot.default,
        aten.mv.default,
    ):
        return None
    operands = [x for x in node.args if x is not None]
    left, right, *_ = (len(shape(x)) for x in operands)
    batch = "ABCDEFGH"[: max(left, right, 2) - 2]
    names = [(batch + "mk")[-left:], "k" if right == 1 else (batch + "kn")[-right:]]
    if calls(node, aten.linear.default):
        names[1:] = [names[1][::-1], *("n"[: len(shape(x))] for x in operands[2:])]
    return operands, names, batch + "m" * (left > 1) + "n" * (right > 1)


def named(operands: list[Node], names: list[str], name: str) -> Axes | None:
    """The operands' axes of one name, unless they are broadcast. A tensor given twice must have it in one place."""
    having = [(x, own.index(name)) for x, own in zip(operands, names, strict=True) if name in own]
    found = dict([(x, i) for x, i in having if shape(x)[i] != 1] or having)
    is_clear = all(own.find(name) == found[x] for x, own in zip(operands, names, strict=True) if x in found)
    return found if is_clear else None
