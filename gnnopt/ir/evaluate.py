"""Computes a region with torch's operators, for tensors that no kernel can read, such as a batch of gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.graph.structure import Structure
from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value

_POINTWISE: dict[Op, Callable[..., Tensor]] = {
    Op.SAME_ID: torch.eq,
    **{op: getattr(torch, f"logical_{op}") for op in (Op.AND, Op.OR, Op.NOT)},
}


def evaluate(region: Region, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Every value has an axis of rows here, of length one where all rows share it."""
    device, counts = (
        tensors[0].device,
        {"none": 1, "edge": graph.num_edges, "node": graph.counts["dst"], **graph.counts},
    )
    known: dict[Value, Tensor] = {}
    for x, tensor in zip(region.inputs, tensors, strict=True):
        tensor = tensor.to(region.dtype) if x.kind == "real" else tensor != 0 if x.kind == "mask" else tensor
        known[x] = tensor.unsqueeze(0) if x.domain is Domain.NONE else tensor
    for x in V.walk(region.outputs, known):
        if x not in known:
            result = _apply(x, [known[arg] for arg in x.args], graph, {"dtype": region.dtype, "device": device})
            known[x] = result.expand(counts[x.domain.value], *x.shape)
    return [known[x][0] if x.domain is Domain.NONE else known[x].contiguous() for x in region.outputs]


def _apply(x: Value, args: list[Tensor], graph: Structure, options: dict[str, Any]) -> Tensor:
    first: Any = args[0] if args else None
    if x.op in V.POINTWISE:
        return _POINTWISE.get(x.op, getattr(torch, x.op, None))(*args)  # type: ignore[misc]
    if x.op in V.REDUCTIONS:
        return _reduce(x, first, graph)
    match x.op:
        case Op.CONST:
            return torch.full((), x.attr, **options)
        case Op.DEGREE:
            return graph.degree(x.attr, options["dtype"], options["device"])
        case Op.EDGE_ID:
            return torch.arange(graph.num_edges, device=options["device"])
        case Op.SURVIVES:
            return ops.survivors((graph.num_edges, *x.shape), x.attr, first[0])
        case Op.GATHER:
            return ops.to_edges(graph, first, x.attr)
        case Op.PRODUCT:
            return first @ (args[1][0].T if x.attr else args[1][0])
        case Op.OUTER:
            # It stands for its own total.
            return first.reshape(-1, x.shape[0]).T @ args[1].reshape(-1, x.shape[1])
        case Op.TOTAL if x.args[0].op is Op.OUTER:
            return first[:1] if len(first) else first.sum(0, keepdim=True)
        case Op.TOTAL:
            return first.sum(0, keepdim=True)
        case Op.SUM:
            return first.sum([i + 1 for i, size in enumerate(x.shape) if size == 1], keepdim=True)
        case Op.SLICE:
            return first.narrow(x.attr[0] + 1, x.attr[1], x.shape[x.attr[0]])
        case Op.PAD:
            axis, start = x.attr
            return F.pad(
                first, (0, 0) * (len(x.shape) - axis - 1) + (start, x.shape[axis] - start - first.shape[axis + 1])
            )
        case Op.PERMUTE:
            return first.permute(0, *(axis + 1 for axis in x.attr))
        case Op.RESHAPE:
            return ops.reshape_rows(first, x.shape)
    return first.detach() if x.op is Op.DETACH and first.requires_grad else first


def _reduce(x: Value, terms: Tensor, graph: Structure) -> Tensor:
    if x.op is Op.EDGE_SUM:
        return ops.to_nodes(graph, terms, x.attr, "sum")
    ends = ops.reshape_rows(graph.index(x.attr, terms.device), (1,) * len(x.shape)).expand_as(terms)
    if x.op is not Op.EDGE_ARGMAX:
        best = ops.to_nodes(graph, terms, x.attr, x.op.removeprefix("edge_"))  # type: ignore[arg-type]
        has_edges = ops.reshape_rows(graph.degree(x.attr, torch.int64, terms.device) > 0, (1,) * len(x.shape))
        return torch.where(has_edges, best, -torch.inf)
    wins = (terms == ops.to_edges(graph, ops.to_nodes(graph, terms, x.attr, "max"), x.attr)) & (terms > -torch.inf)
    ids = ops.reshape_rows(torch.arange(len(terms), device=terms.device), (1,) * len(x.shape))
    nobody = ends.new_full((graph.counts[x.attr], *x.shape), len(terms))
    return nobody.scatter_reduce(0, ends, torch.where(wins, ids, len(terms)), "amin")
