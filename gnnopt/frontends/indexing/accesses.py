"""Recognises, in ATen's indexing operators, a gather or a scatter of whole rows by a vector of ids."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from gnnopt.compat import operators as private
from gnnopt.compat.operators import schema_of
from gnnopt.ir import ops
from gnnopt.ir.program import Node, arguments, calls, is_tensor, shape, value
from gnnopt.ir.recursion import shallow
from gnnopt.ir.registry import Role, entry_of, has_role

aten = torch.ops.aten

_ID_TYPES = (torch.int32, torch.int64)
_SAME_IDS = (aten.alias, aten.clone, aten.detach, private.to_copy, aten.slice)
_SPREAD_IDS = (aten.view, private.unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand, aten.repeat)


class Access(NamedTuple):
    """`rows[ids]` if `messages` is None; else `messages` reduced into `rows` at `ids`; both along `axis`."""

    node: Node
    ids: Node
    rows: Node
    axis: int
    messages: Node | None = None
    reduce: str = "sum"
    include_self: bool = True

    @property
    def num_rows(self) -> Any:
        return value(self.rows).shape[self.axis]


def _call(node: Node) -> tuple[Any, dict[str, Any]]:
    """An ATen call's packet and named arguments, seen through an in-place operator's copy."""
    if calls(node, ops.on_copy):
        target, *args = node.args
        node = SimpleNamespace(target=target, args=args, kwargs=node.kwargs)
    elif node.op != "call_function" or not schema_of(node.target):
        return None, {}
    return node.target.overloadpacket, arguments(node)


@shallow
def fill_of(node: Node) -> float | None:
    """The number that fills a new tensor."""
    if calls(node, ops.filled):
        return node.args[3]
    packet, given = _call(node)
    if packet in (aten.full, aten.new_full, aten.full_like, aten.fill_, aten.fill):
        number = given.get("fill_value", given.get("value"))
        return number if isinstance(number, int | float) else None
    if (
        packet in (aten.detach, aten.alias, aten.clone, private.to_copy)
        and value(node).dtype == value(given["self"]).dtype
    ):
        return fill_of(given["self"])
    if packet is private.to_copy or packet in _SPREAD_IDS:
        return number if (number := fill_of(given["self"])) in (0, 1) else None
    return entry_of(node.args[0] if calls(node, ops.on_copy) else node.target).fill


def _vector(ids: Node, axis: int) -> Node | None:
    """The vector that runs along `axis` of a tensor which only repeats it along the others."""
    length = shape(ids)[axis]
    while (packet := _call(ids)[0]) in _SAME_IDS + _SPREAD_IDS and is_tensor(source := ids.args[0]):
        before, after, moved = shape(source), shape(ids), axis
        if packet in _SAME_IDS:
            keeps = before == after and all(value(x).dtype in _ID_TYPES for x in (source, ids))
        elif packet in (aten.expand, aten.repeat):
            moved = axis - len(after) + len(before)
            keeps = moved >= 0 and before[moved] == length
        else:
            keeps = all([size for size in sizes if size != 1] == [length] for sizes in (before, after))
            moved = before.index(length) if keeps else axis
        if not keeps:
            break
        ids, axis = source, moved
    return ids if len(shape(ids)) == 1 and value(ids).dtype in _ID_TYPES else None


def reduces(node: Node) -> Node | None:
    """The operand that an indexing operator accumulates, along any axis."""
    if calls(node, ops.scatter_rows):
        return node.args[2]
    packet, given = _call(node)
    name = getattr(packet, "__name__", "").rstrip("_")
    if (
        entry_of(packet).role is not Role.SCATTER
        or (name == "scatter" and "reduce" not in given)
        or given.get("accumulate") is False
    ):
        return None
    messages = given.get("src", given.get("source", given.get("values")))
    return messages if is_tensor(messages) else None


def gathers(node: Node) -> bool:
    return has_role(node, Role.GATHER)


def match(node: Node, *, any_type: bool = False) -> Access | None:
    if calls(node, ops.scatter_rows):
        start, ids, *rest = node.args
        return Access(node, _vector(ids, 0) or ids, start, 0, *rest) if value(node).is_floating_point() else None
    packet, given = _call(node)
    messages = reduces(node)
    if not (messages or gathers(node)) or given.get("alpha", 1) != 1 or given.get("sparse_grad"):
        return None
    rows, index, axis = given["self"], given.get("index"), given.get("dim", 0)
    if "indices" in given:
        (axis, index), *others = [(i, x) for i, x in enumerate(given["indices"]) if x is not None]
        index = None if others else index
    if index is None or not shape(rows) or not shape(index):
        return None
    axis %= len(shape(rows))
    by_element = packet.__name__.startswith(("scatter", "gather"))
    if (ids := _vector(index, axis if by_element else 0)) is None:
        return None
    on_edges = (*shape(rows)[:axis], *shape(ids), *shape(rows)[axis + 1 :])
    if shape(index) != (on_edges if by_element else shape(ids)):
        return None
    if messages is None:
        return Access(node, ids, rows, axis)
    reduce = {"add": "sum"}.get(given.get("reduce", "sum"), given.get("reduce", "sum"))
    if shape(messages) != on_edges or not (any_type or value(rows).is_floating_point()):
        return None
    include_self = given.get("include_self", True)
    if reduce not in ("sum", "mean", "amax", "amin") or (reduce[0] == "a" and include_self and fill_of(rows) is None):
        return None
    return Access(node, ids, rows, axis, messages, reduce, include_self)


def may_count_from_the_end(node: Node) -> bool:
    return "indices" in _call(node)[1]


@functools.cache
def excluded_start_ties() -> bool:
    """Whether this torch gives a share of a maximum's gradient to a starting value that it was told to leave out."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        x = torch.zeros(1, requires_grad=True, device="cpu")
        best = torch.zeros_like(x).scatter_reduce(0, x.long(), x, "amax", include_self=False)
        return bool(torch.autograd.grad(best, x)[0] != 1)
