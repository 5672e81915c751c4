"""gnnopt's own operators. Each has its reference implementation in `gnnopt.ir`."""

from collections.abc import Sequence
from typing import Any

import torch

from gnnopt.graph.structure import Side
from gnnopt.ir import hops, ids, ops, padding, slices, statistics
from gnnopt.ir import values as V
from gnnopt.ir.coefficients import Literal
from gnnopt.ir.values import Op, Value
from gnnopt.native import graphs, maps
from gnnopt.native import tensors as T
from gnnopt.native.graphs import Graph
from gnnopt.native.maps import cast, computed, formula
from gnnopt.native.rules import indexing, reductions
from gnnopt.native.rules.numbers import applied, as_number
from gnnopt.native.rules.table import rule
from gnnopt.native.steps import NoForm, Var, constant

_MOST_NUMBERS = 16

rule(ops.make_graph)(Graph.of)
rule(ops.table_graph)(lambda ids, count: Graph.of(ids, ids, count, count))
rule(ops.with_keys)(Graph.with_keys)
rule(ops.num_rows)(lambda graph, side: as_number(graph.count(side)))
rule(ops.filled)(lambda graph, side, shape, number, dtype, _: T.full([graph.count(side), *shape], number, dtype))
rule(ops.degree)(lambda graph, side, dtype, _: graph.degree(side, dtype))
rule(ops.ends)(lambda graph, side, dtype, _: cast(graph.index(side), dtype))
rule(ops.touched)(graphs.touched)
rule(ops.to_edges)(lambda graph, x, side: T.take(x, graph.index(side)))
rule(ops.lookup)(lambda ids, table, _: T.take(table, ids))
rule(ops.scatter_rows)(indexing.merged)
rule(ops.contract)(reductions.contract)
rule(ops.reshape_rows)(lambda x, shape: T.reshape(x, [T.size(x), *shape]))
rule(ops.expand_rows)(lambda x, shape: T.expand(x, [-1, *shape]))
rule(ops.reshaped_like)(lambda before, x: T.reshape(x, before))
rule(ops.length_of)(lambda x, position, axis: T.size(x if isinstance(x, Var) else x[position], axis))
rule(ops.if_zero)(lambda x, n: maps.provided(x, computed(("eq", n, 0), within=torch.float64), "UNSUITED", "unsuited"))
rule(ids.within)(lambda x, count, name="an index": T.within(x, count, f"{name} is out of range"))
rule(ids.wrapped)(T.wrapped)
rule(ids.flat_ids)(lambda *args: indexing.flat(indexing.places(*args)))
rule(ids.has_no_negative)(lambda x: as_number(reductions.every(computed(("ge", x, 0)))))
rule(ids.are_same)(lambda a, b: as_number(reductions.every(computed(("eq", a, b)))))
rule(hops.first_rows)(lambda x, like: T.narrow(x, 0, 0, T.size(like)))
rule(padding.provided)(lambda x, holds: maps.provided(x, cast(holds, torch.bool), "UNSUITED", "unsuited"))
rule(slices.read_slices)(lambda x, dim, bounds: [T.narrow(x, dim, *ends) for ends in bounds])
rule(statistics.normalise)(lambda *args: reductions.batch_norm(*args)[0])
rule(statistics.moments)(lambda x, _: T.cat([T.unsqueeze(y, 0) for y in reductions.batch_norm(x, None, None, 0)[1:]]))


@rule(ops.to_nodes)
def to_nodes(graph: Graph, e: Var, side: Side, reduce: str) -> Var:
    zeros = T.full([graph.count(side), *T.sizes(e)[1:]], 0, e.dtype)
    if reduce != "mean":
        return indexing.merged(zeros, graph.index(side), e, reduce.removesuffix("0"), reduce == "sum")
    if not e.dtype.is_floating_point:
        raise NoForm("a mean of integers")
    counts = computed(("where", degree := graph.degree(side), degree, 1))
    return formula(Value.__truediv__, to_nodes(graph, e, side, "sum"), T.as_column(counts, e.rank))


@rule(Literal)
def _literal(literal: Literal) -> Var:
    if not 0 < (x := literal()).numel() <= _MOST_NUMBERS:
        raise NoForm("it has too many numbers")
    return T.reshape(T.cat([T.full([1], number, x.dtype) for number in x.flatten().tolist()]), x.shape)


@rule(ops.rows_first)
def _rows_first(x: Var, axes: Sequence[int]) -> Var:
    axes = [x.axis(axis) for axis in axes]
    shape = T.sizes(x := T.arrange(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)]))
    return T.reshape(x, [T.product_of(shape[: len(axes)]), *shape[len(axes) :]])


def rows_back(x: Var, sizes: Sequence[T.Size], axes: Sequence[int], *_: Any) -> Var:
    whole = T.reshape(x, [*sizes, *T.sizes(x)[1:]])
    order = [*map(whole.axis, axes), *(axis for axis in range(whole.rank) if axis not in map(whole.axis, axes))]
    return T.arrange(whole, [order.index(axis) for axis in range(whole.rank)])


@rule(ops.rows_back)
def _rows_back(x: Var, sizes: Sequence[T.Size], axes: Sequence[int], order: Sequence[int], _: bool) -> Var:
    if list(order) != sorted(order):
        raise NoForm("its layout in memory")
    return rows_back(x, sizes, axes)


@rule(slices.write_slices)
def _write_slices(x: Var, dim: int, bounds: slices.Bounds, values: Sequence[Var]) -> Var:
    for ends, part in zip(bounds, values, strict=True):
        x = T.paste(x, part, dim, *ends)
    return x


@rule(ids.kept_ids)
def _kept_ids(sizes: Sequence[T.Size], kept: Sequence[int], _: torch.device) -> Var:
    shape = [size if axis in kept else 1 for axis, size in enumerate(sizes)]
    return indexing.flat(T.expand(T.reshape(T.arange(T.product_of(shape)), shape), sizes))


def differences(x: Var) -> Var:
    return computed(("sub", T.narrow(x, 0, 1, None), T.narrow(x, 0, 0, -1)))


@rule(ids.covers)
def _covers(offsets: Var, count: T.Size) -> Var:
    ends = "and", ("eq", T.select(offsets, 0, 0), 0), ("eq", T.select(offsets, 0, -1), count)
    return maps.number(("and", ends, reductions.every(computed(("ge", differences(offsets), 0)))), torch.bool)


@rule(ids.members)
def _members(offsets: Var, count: T.Size, name: str) -> Var:
    offsets = maps.provided(
        offsets, _covers(offsets, count), "BAD_ID", f"{name} must rise from 0 to the number of rows"
    )
    return T.repeats(differences(offsets))


@rule(slices.read_apart)
def _read_apart(x: Var, dim: int, bounds: slices.Bounds) -> list[Var]:
    """They are apart if they cover as many places as they have."""
    covered, lengths = T.full([T.size(x, dim)], 0, torch.int64), []
    for ends in bounds:
        lengths.append(T.size(T.narrow(x, dim, *ends), dim))
        covered = T.paste(covered, constant(1), 0, *ends)
    are_apart = computed(("eq", reductions.total(covered), applied("add", [0, *lengths])))
    x = maps.provided(x, are_apart, "UNSUITED", "two slices overlap")
    return [T.narrow(x, dim, *ends) for ends in bounds]


@rule(statistics.standardise)
def _standardise(x: Var, correction: float, inside: float, outside: float, least: float) -> Var:
    def build(x: Value, mean: Value, variance: Value) -> Value:
        spread = V.where(
            flat := V.apply(Op.EQ, variance + inside, 0), 0, V.apply(Op.SQRT, V.where(flat, 1, variance + inside))
        )
        return (x - mean) / V.where(V.apply(Op.GT, least, spread + outside), least, spread + outside)

    return formula(build, x, reductions.mean(x, [0]), reductions.variance(x, [0], correction, False))
