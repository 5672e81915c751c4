"""Operators that only a library runs in C. A compiled model caches their results, or has torch's faster ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gnnopt.graph.structure import Side, opposite
from gnnopt.ir import hops, ops, padding, typed
from gnnopt.ir import values as V
from gnnopt.ir.coefficients import is_one_hot
from gnnopt.ir.values import Op, Value
from gnnopt.native import maps
from gnnopt.native import tensors as T
from gnnopt.native.graphs import Graph
from gnnopt.native.maps import cast, computed, formula
from gnnopt.native.rules import indexing, own, reductions
from gnnopt.native.rules.numbers import applied
from gnnopt.native.steps import NoForm, Var, constant, without_derivative

RULES: dict[Any, Any] = {}
"""As in `native/rules/table.py`."""
_TILE_ROWS = 16


def rule(*targets: Any) -> Any:
    return lambda function: (RULES.update(dict.fromkeys(targets, function)), function)[1]


def _suited(x: Var, condition: Var) -> Var:
    return maps.provided(x, condition, "UNSUITED", "a rewrite does not suit these operands")


rule(ops.rows_back)(own.rows_back)
rule("sort.default")(indexing.sort)
rule("sort.stable")(lambda x, _, dim, descending: indexing.sort(x, dim, descending))
rule("topk.default")(lambda x, k, dim, largest, _: [T.narrow(y, dim, 0, k) for y in indexing.sort(x, dim, largest)])


@rule(is_one_hot)
def _is_one_hot(x: Var) -> Var:
    are_bits = reductions.every(computed(("or", ("eq", x, 0), ("eq", x, 1)), torch.bool, within=torch.float64))
    have_one = reductions.every(computed(("eq", reductions.total(x, 1), 1), within=torch.float64))
    return maps.number(("and", are_bits, have_one), torch.bool)


rule(ops.as_list)(Var.detach)


@rule("_linalg_det")
def _determinant(x: Var) -> list[Var | None]:
    """Of a cell."""
    is_cell = computed(("and", ("eq", T.size(x, -1), 3), ("eq", T.size(x, -2), 3)), torch.bool)
    a, b, c = (
        T.select(maps.provided(x, is_cell, "BAD_SIZE", "a determinant must be of 3 x 3"), -2, i) for i in range(3)
    )
    return [reductions.total(formula(Value.__mul__, a, reductions.cross(b, c, -1)), -1), None, None]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(q: Var, k: Var, v: Var, dropout: float, is_causal: bool, mask: Var | None, scale: Any) -> list[Any]:
    if dropout or is_causal:
        raise NoForm("it drops out or is causal")
    factor = constant(scale) if scale else maps.number(("div", 1, ("sqrt", T.size(q, -1))), within=torch.float64)
    scores = formula(Value.__mul__, reductions.matmul(q, T.moved(k, -1, -2)), factor)
    scores = maps.add(scores, mask) if mask else scores
    # A row that sees nothing gives zeros.
    sees = reductions.some(computed(("ne", scores, -math.inf), within=q.dtype), -1, True)
    return [reductions.matmul(maps.where(sees, reductions.softmax(maps.where(sees, scores, 0), -1), 0), v), None]


@rule(ops.edge_softmax)
def _edge_softmax(graph: Graph, e: Var, side: Side) -> Var:
    ids, shape = graph.index(side), [graph.count(side), *T.sizes(e)[1:]]
    top = T.take(T.put(T.full(shape, -math.inf, e.dtype), ids, e.detach(), "MAX"), ids)
    weights = formula(lambda x, shift: V.apply(Op.EXP, x - shift), e, top)
    return formula(Value.__truediv__, weights, T.take(T.put(T.full(shape, 0, e.dtype), ids, weights, "ADD"), ids))


@rule(ops.to_nodes)
def _to_nodes(graph: Graph, e: Var, side: Side, reduce: str) -> Var:
    """Extremes differ only in their derivatives, and in what they make of NaN."""
    if reduce in ("sum", "mean"):
        return own.to_nodes(graph, e, side, reduce)
    without_derivative(e)
    if reduce in ("max", "min"):
        e = computed(("where", ("ne", e, e), -math.inf if reduce == "max" else math.inf, e), within=e.dtype)
    return own.to_nodes(graph, e, side, "amax" if "max" in reduce else "amin")


@rule(ops.typed_linear)
def _typed_linear(x: Var, types: Var, weights: Var) -> Var:
    places, rows, kinds = _pairs(types, None, T.size(weights), may_be_empty=True)
    tiles = T.reshape(T.take(x, rows), [T.size(kinds), _TILE_ROWS, T.size(x, 1)])
    return T.take(T.reshape(T.product(tiles, T.take(weights, kinds)), [T.size(rows), T.size(weights, 2)]), places)


@rule(typed.pairs)
def _pairs(types: Var, rows: Var | None, num_types: T.Size, may_be_empty: bool = False) -> list[Var]:
    rows = T.arange(T.size(types)) if rows is None else _suited(cast(rows, torch.int64), computed(("ge", rows, 0)))
    rows = rows if may_be_empty else _suited(rows, computed(("gt", T.size(rows), 0)))
    bound = computed(("add", reductions.extreme("MAX", T.cat([rows, T.full([1], 0, torch.int64)])), 1))
    keys, inverse, _ = indexing.unique(
        computed(("add", ("mul", T.within(types, num_types, "a type is out of range"), bound), rows))
    )
    assert keys and inverse
    counts = indexing.counted(kinds := computed(("div", keys, bound)), num_types)
    tiles = computed(("div", ("add", counts, _TILE_ROWS - 1), _TILE_ROWS))
    ends, of_tiles = T.cumsum(counts), T.repeats(tiles)
    shifts = computed(("sub", ("mul", ("sub", T.cumsum(tiles), tiles), _TILE_ROWS), ("sub", ends, counts)))
    of_places = T.repeats(computed(("mul", tiles, _TILE_ROWS)))
    source, last = ("sub", T.arange(T.size(of_places)), T.take(shifts, of_places)), ("sub", T.take(ends, of_places), 1)
    sources = computed(("where", ("gt", source, last), last, source))
    places = computed(("add", T.arange(T.size(keys)), T.take(shifts, kinds)))
    return [T.take(places, inverse), T.take(computed(("sub", keys, ("mul", kinds, bound))), sources), of_tiles]


@rule(typed.tiled_product)
def _tiled_product(x: Var, matrices: Var) -> Var:
    (places, blocks, m, k), tiles, swap = T.sizes(x), T.size(matrices), [0, 2, 1, 3, 4]
    rows = T.reshape(T.arrange(T.reshape(x, [tiles, -1, blocks, m, k]), swap), [tiles, blocks, -1, k])
    y = T.reshape(reductions.matmul(rows, matrices), [tiles, blocks, -1, m, width := T.size(matrices, -1)])
    return T.reshape(T.arrange(y, swap), [places, blocks, m, width])


@rule(typed.union)
def _union(graphs: Sequence[Graph], _: Any) -> Graph:
    src, dst = (T.cat([graph.index(side) for graph in graphs]) for side in ("src", "dst"))
    return Graph.of(_suited(src, computed(("gt", T.size(src), 0))), dst, graphs[0].count("src"), graphs[0].count("dst"))


rule(typed.origins)(lambda graphs, _: T.repeats(T.packed([graph.num_edges for graph in graphs])))


@rule(typed.edge_scales)
def _edge_scales(graphs: Sequence[Graph], scales: Any, dtype: torch.dtype, _: Any) -> Var:
    parts = []
    for graph, factors in zip(graphs, scales, strict=True):
        parts.append(T.full([graph.num_edges], 1, dtype))
        for x, is_on_nodes, divides in factors:
            x = x or computed(("where", degree := graph.degree("dst"), degree, 1))
            x = indexing.flat(formula(lambda y: 1 / y, x, within=dtype) if divides else cast(x, dtype))
            if is_on_nodes:
                x = T.take(_suited(x, computed(("eq", ("mul", x, 0), 0), within=dtype)), graph.index("dst"))
            parts[-1] = formula(Value.__mul__, parts[-1], x)
    return T.cat(parts)


class _Hops(NamedTuple):
    graph: Graph
    side: Side
    order: Var
    counts: list[Var]
    edges: list[Var]
    places: Var


@rule(hops.hops)
def _hops(graph: Graph, side: Side, wanted: Sequence[Var], depth: int) -> _Hops:
    found, reached = T.cat([cast(x, torch.int64) for x in wanted]), T.full([graph.count(side)], 0, torch.int64)
    parts, edges, zeros = [], [], reached
    for _ in range(depth + 1):
        before, reached = reached, T.put(reached, found, constant(1), "ASSIGN")
        parts.append(T.nonzero(computed(("ne", reached, before))))
        edges.append(T.nonzero(T.take(reached, graph.index(side))))
        found = T.take(graph.index(opposite(side)), edges[-1])
    order, counts = T.cat(parts), [applied("add", [0, *map(T.size, parts[: i + 1])]) for i in range(depth + 1)]
    return _Hops(graph, side, order, counts, edges, T.put(zeros, order, T.arange(T.size(order)), "ASSIGN"))


@rule(hops.block)
def _block(reach: _Hops, hop: int, is_renumbered: bool) -> Graph:
    graph, side, edges = reach.graph, reach.side, reach.edges[hop]
    near, far = (
        T.take(graph.index(end), _suited(edges, computed(("gt", T.size(edges), 0)))) for end in (side, opposite(side))
    )
    other = (T.take(reach.places, far), reach.counts[hop + 1]) if is_renumbered else (far, graph.count(side))
    ends = {side: (T.take(reach.places, near), reach.counts[hop]), opposite(side): other}
    return Graph.of(ends["src"][0], ends["dst"][0], ends["src"][1], ends["dst"][1])


rule(hops.ids_at)(
    lambda reach, hop, of_edges: reach.edges[hop] if of_edges else T.narrow(reach.order, 0, 0, reach.counts[hop])
)
rule(hops.places_of)(lambda reach, ids: T.take(reach.places, ids))
rule(hops.sliced_ids)(lambda graph, start, end, step, _: T.narrow(T.arange(graph.count("dst")), 0, start, end, step))


@rule(padding.same_places)
def _same_places(taken: Var, filled: Var) -> Var:
    taken = _suited(
        taken, computed(("and", ("eq", T.size(taken), T.size(filled)), ("gt", T.size(filled), 0)), torch.bool)
    )
    rises = reductions.every(computed(("gt", own.differences(T.cat([T.full([1], -1, filled.dtype), filled])), 0)))
    return _suited(
        constant(True), computed(("and", rises, reductions.every(computed(("eq", taken, filled)))), torch.bool)
    )


@rule(padding.pairs_within)
def _pairs_within(filled: Var, mask: Var) -> Graph:
    groups, length = T.size(mask), T.size(mask, -1)
    filled = _suited(_suited(filled, _same_places(filled, filled)), computed(("gt", ("mul", groups, length), filled)))
    hidden = T.put(T.full([T.product_of([groups, length])], -math.inf, mask.dtype), filled, constant(0.0), "ASSIGN")
    is_right = "eq", mask, T.reshape(hidden, [groups, 1, 1, length])
    is_padding = "and", ("ne", T.reshape(hidden, [groups, 1, length, 1]), 0), ("gt", T.size(mask, 2), 1)
    agrees = computed(("or", is_right, is_padding), torch.bool, within=mask.dtype)
    counts = indexing.counted(group := _suited(computed(("div", filled, length)), agrees), groups)
    dst = T.repeats(sizes := T.take(counts, group))
    shifts = computed(
        ("sub", T.take(computed(("sub", T.cumsum(counts), counts)), group), ("sub", T.cumsum(sizes), sizes))
    )
    return Graph.of(computed(("add", T.arange(T.size(dst)), T.take(shifts, dst))), dst, T.size(filled), T.size(filled))
