"""ATen's operators that take ids, or make them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gnnopt.native import maps
from gnnopt.native import tensors as T
from gnnopt.native.maps import cast, computed
from gnnopt.native.rules import reductions
from gnnopt.native.rules.table import rule
from gnnopt.native.steps import NoForm, Var, constant

_MERGES = {"sum": "ADD", "add": "ADD", "amax": "MAX", "amin": "MIN"}


def flat(x: Var) -> Var:
    return x if x.rank == 1 else T.reshape(x, [-1])


def places(indices: Sequence[Var], sizes: Sequence[T.Size], may_be_negative: bool) -> Var:
    """See `ids.flat_ids`, but in the shape to which the indices broadcast."""
    total: Any = None
    for index, size in zip(indices, sizes, strict=True):
        index = T.wrapped(cast(index, torch.int64), size) if may_be_negative else cast(index, torch.int64)
        total = (
            T.within(index, size) if total is None else computed(("add", ("mul", total, size), T.within(index, size)))
        )
    return total


@rule("nonzero.default")
def _nonzero(x: Var) -> Var:
    return T.cat([T.unsqueeze(ids, 1) for ids in _unravelled(x)], 1)


def _unravelled(mask: Var) -> list[Var]:
    rest, found = T.nonzero(mask), []
    for size in T.sizes(mask)[:0:-1]:
        whole, rest = rest, computed(("div", rest, size))
        found.append(computed(("sub", whole, ("mul", rest, size))))
    return [rest, *found[::-1]]


def _as_rows(x: Var, given: Sequence[Var | None]) -> tuple[Var, Var, list[int], int]:
    """The indexed axes as one first axis; the rows that are named; the axes in that order; and where the ids' go."""
    indices: dict[int, Var] = {}
    axis = 0
    for index in given:
        parts = [] if index is None else [index]
        if index is not None and index.dtype == torch.bool:
            lengths = T.packed(T.sizes(x)[axis : axis + index.rank])
            fits = computed(("eq", maps.shape_of(index), lengths))
            parts = _unravelled(maps.provided(index, fits, "BAD_SIZE", "a mask's shape does not match the tensor's"))
        indices |= enumerate(parts, axis)
        axis += len(parts) or 1
    if (
        not indices
        or axis > x.rank
        or any(index is not None and index.dtype == torch.bool and not index.rank for index in given)
    ):
        raise NoForm("these indices")
    order = [*indices, *(i for i in range(x.rank) if i not in indices)]
    shape, count, first = T.sizes(x := T.arrange(x, order)), len(indices), min(indices)
    rows = x if count == 1 else T.reshape(x, [T.product_of(shape[:count]), *shape[count:]])
    ids = T.wrapped(indices[first], shape[0]) if count == 1 else places([*indices.values()], shape[:count], True)
    return rows, ids, order, first if max(indices) - first < count else 0


def _take(rows: Var, ids: Var) -> Var:
    y = T.take(rows, flat(ids))
    return y if ids.rank == 1 else T.reshape(y, T.sizes(ids) + T.sizes(rows)[1:])


@rule("index.Tensor")
def _index(x: Var, indices: Sequence[Var | None]) -> Var:
    rows, ids, _, place = _as_rows(x, indices)
    y = _take(rows, ids)
    return T.arrange(y, [*range(ids.rank, ids.rank + place), *range(ids.rank), *range(ids.rank + place, y.rank)])


@rule("index_put")
def _index_put(x: Var, indices: Sequence[Var | None], values: Var, accumulate: bool) -> Var:
    rows, ids, order, place = _as_rows(x, indices)
    rest, own = T.sizes(rows)[1:], T.sizes(ids)
    values = T.expand(values, rest[:place] + own + rest[place:])
    values = T.arrange(values, [*range(place, place + ids.rank), *range(place), *range(place + ids.rank, values.rank)])
    y = T.put(rows, flat(ids), T.reshape(values, [T.product_of(own), *rest]), "ADD" if accumulate else "ASSIGN")
    return T.arrange(T.reshape(y, T.arrange(x, order)), [order.index(axis) for axis in range(x.rank)])


@rule("embedding.default")
def _embedding(table: Var, ids: Var, padding: int, *flags: bool) -> Var:
    if table.origin and (padding != -1 or any(flags)):
        raise NoForm("it has these options")
    return _take(table, ids)


def _along(how: str, x: Var, dim: int, ids: Var, source: Any, alpha: Any = 1) -> Var:
    if alpha != 1:
        raise NoForm("it has a factor")
    source = cast(source, x.dtype)
    return T.moved(
        T.put(T.moved(x, dim, 0), flat(ids), T.moved(source, dim, 0) if source.rank else source, how), 0, dim
    )


rule("index_select.default")(lambda x, dim, ids: T.take(x, flat(ids), dim))
rule("index_add.default")(functools.partial(_along, "ADD"))
rule("index_copy.default")(functools.partial(_along, "ASSIGN"))
rule("index_fill.int_Scalar")(
    lambda x, dim, ids, number: _along("ASSIGN", x, dim, T.wrapped(ids, T.size(x, dim)), number)
)


def _elements(x: Var, dim: int, index: Var) -> Var:
    """The places in `flat(x)` that `gather` and `scatter` name."""
    if index.rank != x.rank:
        raise NoForm("an index of another rank")
    if x.rank == 1:
        return index
    counters = [T.arrange(T.arange(n), [0, *[-1] * (x.rank - 1 - i)]) for i, n in enumerate(T.sizes(index))]
    counters[x.axis(dim)] = index
    return flat(places(counters, T.sizes(x), False))


@rule("gather.default")
def gather(x: Var, dim: int, index: Var, is_sparse: bool = False) -> Var:
    if is_sparse:
        raise NoForm("its gradient is sparse")
    return T.reshape(T.take(flat(x), _elements(x, dim, index)), index)


def _winners(how: str, x: Var, dim: int | None, keepdim: bool) -> list[Var]:
    """The first of equal extremes, or of NaNs, and its place."""
    x, dim = (flat(x), 0) if dim is None else (x, x.axis(dim))
    within = x.dtype if x.dtype.is_floating_point else torch.int64
    wins = computed(("or", ("eq", x, T.reduce(x.detach(), how, [dim])), ("ne", x, x)), torch.bool, within=within)
    counter = T.arrange(T.arange(count := T.size(x, dim)), [0, *[-1] * (x.rank - 1 - dim)])
    place = T.reduce(computed(("where", wins, counter, count)), "MIN", [dim])
    return [y if keepdim else T.squeeze(y, [dim]) for y in (gather(x, dim, place), place)]


for _name, _how in {"max": "MAX", "min": "MIN"}.items():
    rule(f"{_name}.dim")(functools.partial(_winners, _how))
    rule(f"arg{_name}")(lambda *args, how=_how: _winners(how, *args)[1])


def merged(x: Var, ids: Var, rows: Var, reduce: str, include_self: bool) -> Var:
    """`scatter_reduce` of whole rows."""
    if reduce not in _MERGES:
        raise NoForm(f"it reduces by {reduce}")
    if not include_self:
        x = T.put(x, ids, constant(0, x.dtype) if _MERGES[reduce] == "ADD" else rows, "ASSIGN")
    return T.put(x, ids, rows, _MERGES[reduce])


@rule("scatter.src", "scatter.value", "scatter_reduce.two")
def _scatter(x: Var, dim: int, index: Var, source: Any, reduce: str | None = None, include_self: bool = True) -> Var:
    ids, source = _elements(x, dim, index), cast(source, x.dtype)
    for axis in range(source.rank):
        source = T.narrow(source, axis, 0, T.size(index, axis))
    source = flat(T.expand(source, index))
    return T.reshape(
        merged(flat(x), ids, source, reduce, include_self) if reduce else T.put(flat(x), ids, source, "ASSIGN"), x
    )


rule("scatter_add.default")(functools.partial(_scatter, reduce="sum"))


def sort(x: Var, dim: int, descending: bool, stable: bool = True) -> list[Var]:
    return [gather(x, dim, order := T.argsort(x, dim, descending, stable=stable)), order]


rule("sort.default")(functools.partial(sort, stable=False))
rule("sort.stable")(lambda x, stable, dim, descending: sort(x, dim, descending, bool(stable)))


@rule("_unique2")
def unique(x: Var, is_sorted: bool = True, with_inverse: bool = True, with_counts: bool = True) -> list[Var]:
    if x.dtype.is_floating_point or not is_sorted:
        raise NoForm("it has these arguments")
    ordered, order = sort(flat(x), 0, False)
    counter = T.arange(T.size(order))
    before = T.take(ordered, computed(("sub", counter, ("gt", counter, 0))))
    is_new = computed(("or", ("ne", ordered, before), ("eq", counter, 0)), torch.bool)
    distinct = T.take(ordered, T.nonzero(is_new))
    inverse = T.put(order, order, computed(("sub", T.cumsum(is_new), 1)), "ASSIGN")
    return [
        distinct,
        T.reshape(inverse, x) if with_inverse else T.narrow(order, 0, 0, 0),
        counted(inverse, T.size(distinct)) if with_counts else T.narrow(order, 0, 0, 0),
    ]


def counted(ids: Var, count: T.Size) -> Var:
    return T.put(T.full([count], 0, torch.int64), ids, constant(1, torch.int64), "ADD")


@rule("bincount")
def _bincount(ids: Var, weights: Var | None, least: T.Size) -> Var:
    if weights:
        raise NoForm("it has weights")
    needed = computed(("add", cast(ids, torch.int64), 1))
    return counted(ids, reductions.extreme("MAX", T.cat([needed, T.full([1], least, torch.int64)])))


rule("repeat_interleave.Tensor")(lambda counts, _: cast(T.repeats(counts), counts.dtype))
