"""Recognises, in ATen's indexing operators, a gather or a scatter of whole rows by a vector of ids."""

import functools
from typing import Any, NamedTuple

import torch

from gnnopt.ir import ops
from gnnopt.ir.program import Node, arguments, calls, is_tensor, shape, value

aten = torch.ops.aten

_SAME_IDS = (aten.alias, aten.clone, aten.detach, aten._to_copy, aten.slice)
_SPREAD_IDS = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand, aten.repeat)
_FILLS = {
    **dict.fromkeys((aten.zeros, aten.new_zeros, aten.zeros_like, aten.zero_), 0),
    **dict.fromkeys((aten.ones, aten.new_ones, aten.ones_like), 1),
}
_GATHERS = (aten.index_select, aten.index, aten.gather)
_SCATTERS = {"scatter_add", "scatter_reduce", "scatter", "index_add", "index_reduce", "index_put"}


class Access(NamedTuple):
    """`rows[ids]` if `messages` is None; else `messages` reduced into `rows` at `ids`."""

    node: Node
    ids: Node
    rows: Node
    messages: Node | None = None
    reduce: str = "sum"
    include_self: bool = True


def _call(node: Node) -> tuple[Any, dict[str, Any]]:
    """An ATen call's packet and named arguments, seen through an in-place operator's copy."""
    if calls(node, ops.on_copy):
        target, *args = node.args
        node = type("Call", (), {"target": target, "args": args, "kwargs": node.kwargs})
    elif node.op != "call_function" or not hasattr(node.target, "_schema"):
        return None, {}
    return node.target.overloadpacket, arguments(node)


def fill_of(node: Node) -> float | None:
    """The number that fills a new tensor."""
    packet, given = _call(node)
    if packet in (aten.full, aten.new_full, aten.full_like, aten.fill_, aten.fill):
        number = given.get("fill_value", given.get("value"))
        return number if isinstance(number, int | float) else None
    if packet is aten._to_copy and value(node).dtype == value(given["self"]).dtype:
        return fill_of(given["self"])
    if packet is aten._to_copy or packet in _SPREAD_IDS:
        return number if (number := fill_of(given["self"])) in (0, 1) else None
    return _FILLS.get(packet)


def _vector(ids: Node) -> Node | None:
    """The vector of which each of this tensor's columns is a copy."""
    while (packet := _call(ids)[0]) in _SAME_IDS + _SPREAD_IDS and is_tensor(source := ids.args[0]):
        is_column = all(size == 1 for size in shape(source)[1:])
        if packet in _SAME_IDS:
            is_whole = value(source).dtype in (torch.int32, torch.int64) and value(ids).dtype.itemsize >= 4
            keeps = is_whole and shape(source) == shape(ids)
        elif packet in (aten.expand, aten.repeat):
            keeps = len(shape(source)) == len(shape(ids)) and shape(source)[:1] == shape(ids)[:1]
        else:
            keeps = is_column and shape(source)[:1] == shape(ids)[:1]
        if not keeps:
            break
        ids = source
    return ids if len(shape(ids)) == 1 and value(ids).dtype in (torch.int32, torch.int64) else None


def reduces(node: Node) -> Node | None:
    """The operand that an indexing operator accumulates, along any axis."""
    packet, given = _call(node)
    name = getattr(packet, "__name__", "").rstrip("_")
    if name not in _SCATTERS or (name == "scatter" and "reduce" not in given) or given.get("accumulate") is False:
        return None
    messages = given.get("src", given.get("source", given.get("values")))
    return messages if is_tensor(messages) else None


def gathers(node: Node) -> bool:
    return _call(node)[0] in _GATHERS


def match(node: Node) -> Access | None:
    packet, given = _call(node)
    messages = reduces(node)
    if not (messages or packet in _GATHERS) or given.get("alpha", 1) != 1 or given.get("sparse_grad"):
        return None
    rows, index = given["self"], given.get("index")
    if "indices" in given:
        index = given["indices"][0] if not any(given["indices"][1:]) else None
    if index is None or not shape(rows) or given.get("dim", 0) % len(shape(rows)):
        return None
    by_element = packet.__name__.startswith(("scatter", "gather"))
    if shape(index)[1:] != (shape(rows)[1:] if by_element else ()) or (ids := _vector(index)) is None:
        return None
    if messages is None:
        return Access(node, ids, rows)
    reduce = {"add": "sum"}.get(given.get("reduce", "sum"), given.get("reduce", "sum"))
    if shape(messages) != (*shape(ids), *shape(rows)[1:]) or not value(rows).is_floating_point():
        return None
    include_self = given.get("include_self", True)
    if reduce not in ("sum", "mean", "amax", "amin") or (reduce[0] == "a" and include_self and fill_of(rows) is None):
        return None
    return Access(node, ids, rows, messages, reduce, include_self)


def may_count_from_the_end(node: Node) -> bool:
    return "indices" in _call(node)[1]


@functools.cache
def excluded_start_ties() -> bool:
    """Whether this torch gives a share of a maximum's gradient to a starting value that it was told to leave out."""
    with torch.enable_grad():
        x = torch.zeros(1, requires_grad=True, device="cpu")
        best = torch.zeros_like(x).scatter_reduce(0, x.long(), x, "amax", include_self=False)
        return bool(torch.autograd.grad(best, x)[0] != 1)
