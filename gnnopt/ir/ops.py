"""The operators that programs hold beside ATen's. Each function is its reference implementation and shape rule."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.compat.fakes import is_fake
from gnnopt.compat.tensors import assert_on_device, pytree
from gnnopt.graph.keyed import Keyed
from gnnopt.graph.operators import Edges, result_like
from gnnopt.graph.operators import degree as degree
from gnnopt.graph.operators import edge_softmax as edge_softmax
from gnnopt.graph.operators import ends as ends
from gnnopt.graph.operators import reshape_rows as reshape_rows
from gnnopt.graph.operators import to_edges as to_edges
from gnnopt.graph.operators import to_nodes as to_nodes
from gnnopt.graph.structure import IdOutOfRange, Side, Structure, checked_later
from gnnopt.ir.ids import within
from gnnopt.ir.strides import Order, in_order


def make_graph(src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> Structure:
    return checked_later(src, dst, num_src, num_dst)


def with_keys(graph: Structure, *keys: tuple[Tensor, int]) -> Structure:
    """The same edges with further ends, each given as its ids and its number of rows."""
    return Keyed(graph, keys, within)


def table_graph(ids: Tensor, count: int) -> Structure:
    """An edge for each id, at that row of a table."""
    return checked_later(ids, ids, count, count, lambda: within(ids, count))


def num_rows(graph: Edges, side: Side | None) -> int:
    """The nodes on `side`, or the edges."""
    return graph.counts[side] if side else graph.num_edges


def filled(
    graph: Edges, side: Side | None, shape: Sequence[int], number: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One number in a row for each node on `side`, or for each edge."""
    return torch.full((num_rows(graph, side), *shape), number, dtype=dtype, device=device)


def mailbox(graph: Edges, e: Tensor, side: Side, degree: Any) -> Tensor:
    """What a user's reducer sees, as if all nodes had one degree. It has a shape only: capture rewrites it away."""
    return e.new_empty((graph.counts[side], degree, *e.shape[1:]))


def per_degree(
    graph: Edges, side: Side, formula: Callable[[int], float], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A function of each node's degree, taken as one where there is no edge."""
    if not isinstance(graph, Structure):
        return graph.degree(side, dtype, device)
    degrees, places = np.unique(graph.degree(side, torch.int64, torch.device("cpu")).numpy(), return_inverse=True)
    return torch.tensor([formula(max(degree, 1)) for degree in degrees.tolist()], dtype=dtype)[places].to(device)


def lookup(ids: Tensor, table: Tensor, count: int | None) -> Tensor:
    """`table[ids]`, as a row-wise function of the ids. With the number of its rows, the table can join a graph."""
    return table.index_select(0, ids)


def scatter_rows(start: Tensor, ids: Tensor, messages: Tensor, reduce: Any, include_self: bool) -> Tensor:
    """`scatter_reduce` of whole rows. "first_max" and "first_min" are as in `to_nodes`, and need a `start` of zeros."""
    if is_fake(messages):
        return result_like(messages if messages.requires_grad else start, start.shape[0])
    if reduce.startswith("first_"):
        return to_nodes(Structure(ids, ids, len(start), len(start)), messages, "dst", reduce)
    index = reshape_rows(ids.long(), (1,) * (messages.dim() - 1)).expand_as(messages)
    return start.scatter_reduce(0, index, messages, reduce, include_self=include_self)


def contract(equation: str, *operands: Tensor) -> Tensor:
    """`einsum`, with every axis named once in each operand and none broadcast."""
    if not is_fake(operands[0]):
        return torch.einsum(equation, *operands)
    given, wanted = equation.split("->")
    sizes = dict(zip(given.replace(",", ""), (size for x in operands for size in x.shape), strict=True))
    # Through the operands, so that it needs a gradient if they do.
    return torch.stack([x.sum() for x in operands]).prod().expand([sizes[name] for name in wanted]).contiguous()


def typed_linear(x: Tensor, types: Tensor, weights: Tensor) -> Tensor:
    """Each row of `x` times the matrix of its type, with one product for each type."""
    if is_fake(x) or not len(x):
        return x @ weights[0]
    ordered, order = types.sort(stable=True)
    present, counts = (ids.tolist() for ids in ordered.unique_consecutive(return_counts=True))
    check_types(present[0], present[-1], len(weights))
    matrices = weights.unbind()
    products = [
        part @ matrices[kind] for kind, part in zip(present, x.index_select(0, order).split(counts), strict=True)
    ]
    return torch.cat(products).index_select(0, order.argsort())


def check_types(least: int, greatest: int, count: int) -> None:
    if least < 0 or greatest >= count:
        raise IdOutOfRange(f"types run from {least} to {greatest}, but there are weights for {count}")


class CheckFailed(Exception):
    """The model is about to raise an error of its own."""


def check(condition: Tensor, expected: bool) -> None:
    if bool(condition) != expected:
        raise CheckFailed


class SizeMissed(ValueError):
    """A size that the program found would take the model another way."""


def expect(condition: bool) -> None:
    if not condition:
        raise SizeMissed("a size that depends on these features takes the model another way than the example did")


def touched(graph: Edges, x: Tensor, sides: tuple[Side, ...]) -> Tensor:
    """Overwrite each row that no edge reads with one that some edge does.

    Work moved from edges to nodes then sees only values that it saw before, so it makes no new NaN in a gradient.
    """
    rows = graph.touched_rows(sides, x.device)
    return x if rows is None else x.index_select(0, rows)


class Unsuited(Exception):
    """These operands break what some rewrite took for granted. The program without rewrites runs instead."""


def if_zero(x: Tensor, number: Tensor) -> Tensor:
    """`x`, unless the number shows that a rewrite does not suit these operands."""
    if number.is_cuda and not is_fake(number) and torch.cuda.is_current_stream_capturing():
        assert_on_device(number == 0, "these rows lie too close together for this CUDA graph")
    elif not is_fake(number) and number.item() != 0:
        raise Unsuited
    return x


def rows_first(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """These axes as one axis of rows."""
    return x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)


def rows_back(x: Tensor, sizes: Sequence[int], axes: tuple[int, ...], order: tuple[int, ...], on_edges: bool) -> Tensor:
    """The reverse of `rows_first`. `order` is that of the axes in eager's memory, on which a dropout mask depends."""
    whole = x.reshape(*sizes, *x.shape[1:]).movedim(tuple(range(len(axes))), axes)
    return whole.permute(order).contiguous().movedim(tuple(range(len(order))), order)


def reshaped_like(before: Tensor, x: Tensor) -> Tensor:
    return x.reshape(before.shape)


def as_list(x: Tensor) -> Any:
    return x.tolist()


def length_of(x: Any, position: int, axis: int) -> int:
    """Along an axis of one of an operator's results."""
    return pytree.tree_leaves(x)[position].shape[axis]


def expand_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(x.shape[0], *shape)


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def edge_dropout(e: Tensor, p: float, seed: Tensor) -> Tensor:
    """Dropout whose mask is a hash of the seed, the edge's id and the column, so that it need not be stored."""
    if is_fake(e):
        return result_like(e, e.shape[0])
    return e * survivors(e.shape, dropout_threshold(p), seed).to(e.dtype) * dropout_scale(p)


def survivors(shape: Sequence[int], threshold: int, seed: Tensor) -> Tensor:
    edges = _mix(torch.arange(shape[0], device=seed.device) ^ (seed & _WORD))
    columns = torch.arange(math.prod(shape[1:]), device=seed.device) * 0x9E3779B9
    bits = _mix(((edges[:, None] + columns) & _WORD) ^ (seed >> 32))
    return (bits >> 8 >= threshold).view(tuple(shape))


def dropout_threshold(p: float) -> int:
    return round(p * 2**24)


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def held(x: Tensor, order: Order | None) -> Tensor:
    """The very tensor that the caller will hold, laid out as eager's is."""
    return x if order is None or is_fake(x) else in_order(x, order)


def on_copy(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An in-place operator, applied to a copy."""
    return op(x.clone(), *args, **kwargs)


GRAPH_OPS = (to_edges, to_nodes, edge_softmax)
_WORD = 2**32 - 1


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)
