"""The machine's views, reductions, products and indexing, each with its derivative."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gnnopt.native import maps
from gnnopt.native.assembly import MERGES
from gnnopt.native.maps import cast, computed, shape_of
from gnnopt.native.steps import CODES, TORCH, NoForm, Step, Symbol, Var, constant, without_derivative

Size = Var | int
_END = 2**63 - 1


def size(x: Var, dim: int = 0) -> Var:
    return replace(x.emit("size", attributes=[x.axis(dim)], dtype=torch.int64, rank=0), is_number=True)


def sizes(x: Var) -> list[Var]:
    return [size(x, axis) for axis in range(x.rank)]


def product_of(factors: Iterable[Size]) -> Size:
    first, *others = [*factors] or [1]
    return maps.number(("mul", first, product_of(others))) if others else first


def integer(x: Size) -> Var:
    if (made := constant(x)).rank or made.dtype.is_floating_point:
        raise NoForm("a size that is no integer")
    return cast(made, torch.int64)


def packed(shape: Sequence[Size]) -> Var:
    if all(type(x) is int for x in shape):
        return Var(Step("constant", (), [CODES[torch.int64], 1, *shape]), 0, torch.int64, 1)  # type: ignore[list-item]
    return Var(Step("pack", [*map(integer, shape)]), 0, torch.int64, 1)


# Views


def _reshaped(x: Var, shape: Var, rank: int) -> Var:
    before = shape_of(x)
    return x.emit("reshape", shape, rank=rank).derived([x], lambda g: [_reshaped(g, before, x.rank)])


def _expanded(x: Var, shape: Var, rank: int) -> Var:
    if rank < x.rank:
        raise NoForm("broadcasting to fewer axes")
    before = shape_of(x)
    return x.emit("expand", shape, rank=rank).derived([x], lambda g: [maps.sum_to(g, before, x.rank)])


def reshape(x: Var, shape: Sequence[Size] | Var) -> Var:
    """To these sizes, or to those of another tensor."""
    return _reshaped(x, *((shape_of(shape), shape.rank) if isinstance(shape, Var) else (packed(shape), len(shape))))


def expand(x: Var, shape: Sequence[Size] | Var) -> Var:
    return _expanded(x, *((shape_of(shape), shape.rank) if isinstance(shape, Var) else (packed(shape), len(shape))))


def full(shape: Sequence[Size] | Var, number: Any, dtype: torch.dtype) -> Var:
    return expand(cast(number, dtype), shape)


def arrange(x: Var, axes: Sequence[int]) -> Var:
    """-1 is a new axis of one number, and an axis that is left out must be one."""
    if list(axes) == list(range(x.rank)):
        return x
    inverse = [axes.index(axis) if axis in axes else -1 for axis in range(x.rank)]
    return x.emit("arrange", attributes=axes, rank=len(axes)).derived([x], lambda g: [arrange(g, inverse)])


def moved(x: Var, dim: int, to: int) -> Var:
    axes = list(range(x.rank))
    axes.insert(x.axis(to), axes.pop(x.axis(dim)))
    return arrange(x, axes)


def unsqueeze(x: Var, dim: int) -> Var:
    dim %= x.rank + 1
    return arrange(x, [*range(dim), -1, *range(dim, x.rank)])


def squeeze(x: Var, dims: Iterable[int]) -> Var:
    gone = {x.axis(dim) for dim in dims}
    return arrange(x, [axis for axis in range(x.rank) if axis not in gone])


def as_column(x: Var, rank: int) -> Var:
    return arrange(x, [0, *[-1] * (rank - 1)])


def _bounds(start: Size | None, end: Size | None) -> tuple[Var, Var]:
    return integer(0 if start is None else start), integer(_END if end is None else end)


def narrow(x: Var, dim: int, start: Size | None, end: Size | None, step: int = 1) -> Var:
    """With a step of zero, the one item at `start`, which must exist."""
    zeros = full(x, 0, x.dtype)
    y = x.emit("slice", *_bounds(start, end), attributes=(x.axis(dim), step))
    return y.derived([x], lambda g: [paste(zeros, g, dim, start, end, step)])


def select(x: Var, dim: int, index: Size) -> Var:
    return squeeze(narrow(x, dim, index, None, 0), [dim])


def paste(x: Var, part: Var, dim: int, start: Size | None, end: Size | None, step: int = 1) -> Var:
    """`part` has the shape of the slice."""
    part, zero = cast(part, x.dtype), constant(0, x.dtype)
    y = x.emit("paste", *_bounds(start, end), part, attributes=(x.axis(dim), step))
    return y.derived([x, part], lambda g: [paste(g, zero, dim, start, end, step), narrow(g, dim, start, end, step)])


def accumulated(a: Var, b: Var) -> Var:
    """A sum of gradients. That of a slice is added where it lies, not padded with zeros first."""
    for whole, padded in ((a, b), (b, a)):
        if padded.step.name == "paste":
            zeros, start, end, part = padded.step.operands
            source: Any = zeros.step.operands[0].step if zeros.step.name == "expand" else zeros.step
            if source.name == "constant" and not source.attributes[2]:
                axis, step = (int(x) for x in padded.step.attributes if isinstance(x, int))
                return paste(whole, maps.add(narrow(whole, axis, start, end, step), part), axis, start, end, step)
    return maps.add(a, b)


def cat(parts: Sequence[Var], dim: int = 0) -> Var:
    if len({(x.rank, x.dtype) for x in parts}) != 1:
        raise NoForm("joining tensors of different kinds")
    ends: list[Size] = [0]
    for x in parts:
        ends.append(maps.number(("add", ends[-1], size(x, dim))))
    y = parts[0].emit("cat", *parts[1:], attributes=[parts[0].axis(dim)])
    return y.derived(parts, lambda g: [narrow(g, dim, ends[i], ends[i + 1]) for i in range(len(parts))])


def kept(x: Var) -> Var:
    """In memory of the machine's own."""
    return replace(x, step=Step("keep", [x]), position=0)


# Reductions and products


def _widened(x: Var) -> Var:
    """Integers are reduced, merged and sorted as int64."""
    return x if x.dtype.is_floating_point else cast(x, torch.int64)


def reduce(x: Var, how: str, dims: Iterable[int]) -> Var:
    """The axes stay, with one number each. Equal extremes share the gradient."""
    axes, shape = {x.axis(dim) for dim in dims}, shape_of(x)
    y = _widened(x).emit("reduce", attributes=(MERGES.index(how), sum(1 << axis for axis in axes)))
    if how == "ADD":
        return y.derived([x], lambda g: [_expanded(g, shape, x.rank)])

    def backward(g: Var) -> list[Var]:
        wins = computed(("eq", x, y), x.dtype, within=x.dtype)
        return [computed(("mul", ("div", g, reduce(wins, "ADD", axes)), wins), within=x.dtype)]

    return cast(y, x.dtype).derived([x], backward)


def cumsum(x: Var, dim: int = 0) -> Var:
    def backward(g: Var) -> list[Var]:
        back = computed(("sub", ("sub", size(g, dim), 1), arange(size(g, dim))))
        return [take(cumsum(take(g, back, dim), dim), back, dim)]

    return moved(moved(_widened(x), dim, -1).emit("cumsum"), -1, dim).derived([x], backward)


def product(a: Var, b: Var, start: Var | None = None) -> Var:
    """Of two matrices, plus `start`; or of two stacks of them."""
    operands = [a, b, *filter(None, [start])]
    if {x.dtype for x in operands} != {a.dtype} or not a.dtype.is_floating_point or (start and start.rank > 2):
        raise NoForm("a product of these types")
    routines = [Symbol(f"dense{8 * a.dtype.itemsize}", name) for name in ("product", "transposed")]
    shape = start and shape_of(start)

    def backward(g: Var) -> list[Var]:
        x, w = a.detach(), b.detach()
        # The weight of a linear layer is a transposed view, and its gradient then needs no copy to be contiguous.
        is_view = b.step.name == "arrange" and b.rank == 2
        of_b = moved(product(moved(g, -1, -2), x), -1, -2) if is_view else product(moved(x, -1, -2), g)
        return [product(g, moved(w, -1, -2)), of_b, *([maps.sum_to(g, shape, start.rank)] if start and shape else [])]

    return a.emit("product", *operands[1:], attributes=routines).derived(operands, backward)


# Indexing


def arange(count: Size) -> Var:
    return integer(count).emit("arange", rank=1)


def nonzero(mask: Var) -> Var:
    """The places in its flattened form."""
    return reshape(cast(mask.detach(), torch.bool), [-1]).emit("nonzero", dtype=torch.int64)


def repeats(counts: Var) -> Var:
    return _ids(counts).emit("repeat")


def _ids(ids: Var) -> Var:
    if ids.rank != 1 or ids.dtype not in (torch.int32, torch.int64):
        raise NoForm("ids that are no vector of integers")
    return cast(ids, torch.int64)


def take(x: Var, ids: Var, dim: int = 0) -> Var:
    ids, rows = _ids(ids), moved(x, dim, 0)
    zeros = full(rows, 0, x.dtype)
    return moved(rows.emit("take", ids).derived([rows], lambda g: [put(zeros, ids, g, "ADD")]), 0, dim)


def put(x: Var, ids: Var, rows: Var, how: str) -> Var:
    """Along the first axis. The rows may broadcast."""
    if rows.rank > x.rank or not x.rank:
        raise NoForm("rows of too many axes")
    if how not in ("ADD", "ASSIGN"):
        without_derivative(x, rows)
    ids, wide, shape = _ids(ids), _widened(x), shape_of(rows)
    y = wide.emit("put", ids, rows := cast(rows, wide.dtype), attributes=[MERGES.index(how)])

    def backward(g: Var) -> list[Var]:
        of_x = g if how == "ADD" else put(g, ids, constant(0, g.dtype), "ASSIGN")
        return [of_x, maps.sum_to(take(g, ids), shape, rows.rank)]

    return cast(y, x.dtype).derived([x, rows], backward)


def argsort(x: Var, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Var:
    if not stable and (x.axis(dim) != x.rank - 1 or _widened(x).dtype != x.dtype):
        raise NoForm("the order of equal numbers")
    rows, attributes = moved(_widened(x.detach()), dim, -1), [int(descending), -1 if stable else TORCH]
    return moved(rows.emit("sort", attributes=attributes, dtype=torch.int64), -1, dim)


def within(ids: Var, count: Size, message: str = "an index is out of range") -> Var:
    return maps.provided(ids, computed(("and", ("ge", ids, 0), ("gt", count, ids)), torch.bool), "BAD_ID", message)


def wrapped(ids: Var, count: Size) -> Var:
    return computed(("where", ("gt", 0, ids), ("add", ids, count), ids), ids.dtype)
