"""One quantised kernel in a program: a product, the node-wise work after it, and the quantising of its result."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.kernels.launch import checked
from gnnopt.partition.fields import LocalOperator
from gnnopt.quant.codes import MAX_SUM, SMALLEST_RANGE, Codes, Epilogue, Output


@dataclass(frozen=True, eq=False)
class IntegerOp(LocalOperator):
    """relu(product * before + bias + addend) * after, where `before` and `after` have a number for each row."""

    runner: Any
    """Has `run(op, source, **operands)`."""
    kind: Literal["quantise", "linear", "aggregate"]
    width: int
    weight: int | None = None
    side: Side | None = None
    relu: bool = False
    output: Output = "float"
    ranges: int | None = None
    """Which calibrated ranges an output by columns takes."""

    only_reads = True
    shared = ("bias",)

    @property
    def __name__(self) -> str:
        return self.kind

    def __call__(self, source: Any, **operands: Any) -> Any:
        return self.runner.run(self, source, **operands)


def inverse(scale: Tensor) -> Tensor:
    return torch.where(scale > SMALLEST_RANGE, 1 / scale, 0)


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
) -> Tensor | Codes:
    """`weights` holds a matrix's statistics and its prepared codes."""
    device = source.data.device
    rows = graph.counts[op.side] if graph and op.side else source.shape[0]
    by_row, by_column = (
        torch.ones(4, rows, dtype=torch.float32, device=device),
        torch.zeros(7, op.width, dtype=torch.float32, device=device),
    )
    if weights is not None:
        scale, low, sums = weights[0]
        by_row[:3] = source.statistics
        by_column[0], by_column[1], by_column[2], by_column[6] = scale, low, scale * sums + source.shape[1] * low, sums
    elif graph and op.side:
        _check_aggregate(graph, op.side, source)
        by_row[2], by_column[:2] = graph.degree(op.side, torch.float32, device), source.statistics
    if before is not None:
        by_row[:2] *= before
    if after is not None:
        by_row[3] = after
    if bias is not None:
        by_column[3] = bias.reshape(-1)
    if ranges is not None:
        by_column[4], by_column[5] = ranges[1], inverse(ranges[0])
    addend = None if addend is None else checked(addend, (rows, op.width), torch.float32, device)
    epilogue = Epilogue(by_row, by_column, addend, op.relu, op.output, bits, ranges)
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
