"""DGL's functions that hand memory to native code, written in graph operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.symbols import assume
from gnnopt.frontends.dgl.stand_in import StandIn, as_dgl_casts
from gnnopt.graph.interface import edge_softmax
from gnnopt.graph.messages import combine
from gnnopt.ir import ops


def _operand(graph: StandIn, x: Tensor, target: str) -> Tensor:
    x = graph._built_in(x)
    if target == "e":
        return graph.edata.check_rows(x, "an edge feature")
    return graph._to_edges(graph._relation(), x, "src" if target == "u" else "dst")


def _gsddmm(g: StandIn, op: str, lhs_data: Any, rhs_data: Any, lhs_target: str = "u", rhs_target: str = "v") -> Tensor:
    if op in ("copy_lhs", "copy_rhs"):
        return _operand(g, *((lhs_data, lhs_target) if op == "copy_lhs" else (rhs_data, rhs_target)))
    return combine(op, _operand(g, lhs_data, lhs_target), _operand(g, rhs_data, rhs_target))


def _gspmm(g: StandIn, op: str, reduce_op: str, lhs_data: Any, rhs_data: Any) -> Tensor:
    return g._to_nodes(g._relation(), _gsddmm(g, op, lhs_data, rhs_data, "u", "e"), reduce_op, raw=True)


def _on_segments(recorder: Recorder, op: Any, lengths: Tensor, x: Tensor, *options: Any) -> Tensor:
    members = torch.repeat_interleave(lengths, output_size=x.shape[0])
    return recorder.call_on_graph(op, recorder.add_pooling(members, lengths.shape[0]), as_dgl_casts(x), "dst", *options)


def _segment_reduce(recorder: Recorder, seglen: Tensor, value: Tensor, reducer: str = "sum") -> Tensor:
    if reducer not in ("sum", "mean", "max", "min"):
        raise ValueError(f"unknown reducer {reducer!r}")
    result = _on_segments(recorder, ops.to_nodes, seglen, value, reducer)
    return result.masked_fill(result.isinf(), 0) if reducer in ("max", "min") else result


def _gather_mm(recorder: Recorder, a: Tensor, b: Tensor, *, idx_b: Tensor) -> Tensor:
    assume(a.shape[0] == idx_b.shape[0])
    return recorder.call_product(ops.typed_linear, a, idx_b, b)


def _segment_mm(recorder: Recorder, a: Tensor, b: Tensor, seglen_a: Tensor) -> Tensor:
    return _gather_mm(recorder, a, b, idx_b=torch.repeat_interleave(seglen_a, output_size=a.shape[0]).to(a.device))


def _reverse(g: StandIn, copy_ndata: bool = True, copy_edata: bool = False) -> StandIn:
    return g.reverse(copy_ndata, copy_edata)


def _edge_softmax(graph: StandIn, *args: Any, **kwargs: Any) -> Tensor:
    if len(graph.etypes) > 1:
        raise Unsupported("edge_softmax covers several edge types")
    return edge_softmax(graph, *args, **kwargs)


def _segment_softmax(recorder: Recorder, seglen: Tensor, value: Tensor) -> Tensor:
    return _on_segments(recorder, ops.edge_softmax, seglen, value)


def replacements(recorder: Recorder) -> dict[tuple[str, str], Callable[..., Any]]:
    """By module and name."""
    return {
        ("dgl.ops.spmm", "gspmm"): _gspmm,
        ("dgl.ops.sddmm", "gsddmm"): _gsddmm,
        ("dgl.ops.edge_softmax", "edge_softmax"): _edge_softmax,
        ("gnnopt.graph.interface", "edge_softmax"): _edge_softmax,
        ("dgl.ops.segment", "segment_reduce"): partial(_segment_reduce, recorder),
        ("dgl.ops.segment", "segment_softmax"): partial(_segment_softmax, recorder),
        ("dgl.ops.gather_mm", "gather_mm"): partial(_gather_mm, recorder),
        ("dgl.ops.segment", "segment_mm"): partial(_segment_mm, recorder),
        ("dgl.transforms.functional", "reverse"): _reverse,
        ("dgl.convert", "block_to_graph"): lambda block: block.as_plain_graph(),
    }
