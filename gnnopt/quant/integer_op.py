"""One quantised kernel in a program: a product, the node-wise work after it, and the quantising of its result."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.ir.local import LocalOperator
from gnnopt.kernels.sequence import checked
from gnnopt.quant.codes import MAX_SUM, Codes, Epilogue, Output
from gnnopt.quant.ranges import still_suit


@dataclass(frozen=True, eq=False)
class IntegerOp(LocalOperator):
    """relu(product * before + bias + addend) * after, where `before` and `after` have a number for each row.

    An output by columns depends on all rows, unless the operands `ranges` and `levels` are given.
    """

    runner: Any
    """Has `run(op, source, **operands)`."""
    kind: Literal["quantise", "linear", "aggregate"]
    width: int
    weight: int | None = None
    side: Side | None = None
    relu: bool = False
    output: Output = "float"
    ranges: int | None = None
    """The number of an output by columns, under which a state of format 1 has ranges for it."""

    only_reads = True
    shared = ("bias", "ranges")

    @property
    def reads_all_rows(self) -> bool:
        return self.output == "columns"

    @property
    def __name__(self) -> str:
        return self.kind

    def __call__(self, source: Any, **operands: Any) -> Any:
        return self.runner.run(self, source, **operands)


class Stages:
    """Runs the integer operators of one model. A matrix is its planes, the length of its rows, and its ranges."""

    def __init__(
        self,
        integers: Any,
        bits: int,
        matrices: list[tuple[Tensor, int, Tensor]],
        stored: list[Tensor],
        tolerance: float | None = None,
    ) -> None:
        """`stored` are ranges that format 1 calibrated. They serve while they `still_suit`, within `tolerance`.

        Files exported with them name no tolerance. Theirs is wide, so that a deployed model's results seldom move. It
        narrows at few bits, where three times the error of rounding is more than that of clipping a row away.
        """
        self._integers, self._bits, self._weights = integers, bits, []
        self._tolerance = tolerance or min(max(0.75 * bits, 1.25), 3)
        self._stored: dict[tuple[int | None, int], Tensor] = {(i, x.shape[1]): x for i, x in enumerate(stored)}
        for planes, length, of_columns in matrices:
            codes = Codes(planes, "rows", bits, (planes.shape[1], length), of_columns)
            (scale, low), sums = of_columns, codes.unsigned().sum(1).float()
            statistics = torch.stack([scale, low, scale * sums + length * low, sums])
            self._weights.append((statistics, integers.prepare(codes)))

    def run(self, op: IntegerOp, source: Any, ranges: Tensor | None = None, **operands: Any) -> Any:
        weights = None if op.weight is None else self._weights[op.weight]
        if ranges is not None or (stored := self._stored.get((op.ranges, op.width))) is None:
            return run_integers(op, self._integers, weights, ranges, self._bits, source, **operands)
        y = self.run(replace(op, output="float", ranges=None), source, **operands)
        quantise = partial(self.run, IntegerOp(self, "quantise", op.width, output="columns"), y)
        suit = still_suit(stored, y, found := quantise(), self._tolerance)
        if y.is_cpu:
            return quantise(stored) if suit else found
        return quantise(stored.where(suit, found.statistics), levels=found.levels * ~suit)


def run_integers(
    op: IntegerOp,
    integers: Any,
    weights: tuple[Tensor, Any] | None,
    ranges: Tensor | None,
    bits: int,
    source: Any,
    graph: Structure | None = None,
    before: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    after: Tensor | None = None,
    levels: Tensor | None = None,
) -> Tensor | Codes:
    """`weights` holds a matrix's `of_columns` and its prepared codes."""
    device = source.data.device
    rows = graph.counts[op.side] if graph and op.side else source.shape[0]
    of_rows = degree = of_columns = None
    if op.output == "columns" and ranges is None and not rows:
        ranges = torch.zeros(2, op.width, dtype=torch.float32, device=device)
    if weights is not None:
        of_rows, of_columns = source.statistics, weights[0]
    elif graph and op.side:
        _check_aggregate(graph, op.side, source)
        degree, of_columns = graph.degree(op.side, torch.float32, device), source.statistics

    def dense(x: Tensor | None, *shape: int) -> Tensor | None:
        if x is not None and (x.shape != shape or x.dtype != torch.float32):
            x = x.float().expand(1, *shape)[0]
        return None if x is None else checked(x, shape, torch.float32, device)

    epilogue = Epilogue(
        (rows, op.width),
        device,
        op.relu,
        op.output,
        bits,
        dense(of_rows, 3, rows),
        dense(degree, rows),
        dense(of_columns, 2 if weights is None else 4, op.width),
        dense(before, rows),
        dense(bias, op.width),
        dense(addend, rows, op.width),
        dense(after, rows),
        dense(ranges, 2, op.width),
    )
    if epilogue.ranges is not None and levels is not None:
        epilogue = epilogue.within(epilogue.ranges, checked(levels, (rows,), torch.int8, device))
    if weights is not None:
        return integers.linear(source, weights[1], epilogue)
    if graph is not None:
        return integers.aggregate(source, graph, op.side, epilogue)
    return integers.quantise(checked(source, (rows, op.width), torch.float32, device), epilogue)


def _check_aggregate(graph: Structure, side: Side, x: Codes) -> None:
    if x.shape[0] != graph.counts["src" if side == "dst" else "dst"]:
        raise ValueError(f"{x.shape[0]} rows of features do not fit the graph")
    allowed = MAX_SUM // (2**x.bits - 1)
    if graph.num_edges <= allowed:
        return
    most = graph.cache.get(("most edges", side), lambda: int(graph.degree(side, torch.int64, x.data.device).max()))
    if most > allowed:
        raise OverflowError(f"a node has {most:,} edges, so its sum of {x.bits}-bit codes could overflow 32 bits")
