"""DGL's functions that hand memory to native code, replaced during a trace by the same in graph operators.

Layers import them by name, so each is replaced wherever a DGL module holds it. Other threads reach the originals.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.location import Unsupported
from gnnopt.capture.patches import Patch, current_recorder
from gnnopt.compat.symbols import assume
from gnnopt.frontends.dgl.stand_in import StandIn
from gnnopt.graph.interface import edge_softmax
from gnnopt.graph.messages import combine
from gnnopt.ir import ops


def _operand(graph: StandIn, x: Tensor, target: str) -> Tensor:
    if target == "e":
        return graph.edata.check_rows(x, "an edge feature")
    return graph._to_edges(graph._relation(), x, "src" if target == "u" else "dst")


def _gsddmm(g: StandIn, op: str, lhs_data: Any, rhs_data: Any, lhs_target: str = "u", rhs_target: str = "v") -> Tensor:
    if op in ("copy_lhs", "copy_rhs"):
        return _operand(g, *((lhs_data, lhs_target) if op == "copy_lhs" else (rhs_data, rhs_target)))
    return combine(op, _operand(g, lhs_data, lhs_target), _operand(g, rhs_data, rhs_target))


def _gspmm(g: StandIn, op: str, reduce_op: str, lhs_data: Any, rhs_data: Any) -> Tensor:
    return g._to_nodes(g._relation(), _gsddmm(g, op, lhs_data, rhs_data, "u", "e"), reduce_op, raw=True)


def _on_segments(op: Any, lengths: Tensor, x: Tensor, *options: Any) -> Tensor:
    recorder = current_recorder()
    members = torch.repeat_interleave(lengths, output_size=x.shape[0])
    return recorder.call_on_graph(op, recorder.add_pooling(members, lengths.shape[0]), x, "dst", *options)


def _segment_reduce(seglen: Tensor, value: Tensor, reducer: str = "sum") -> Tensor:
    if reducer not in ("sum", "mean", "max", "min"):
        raise ValueError(f"unknown reducer {reducer!r}")
    result = _on_segments(ops.to_nodes, seglen, value, reducer)
    return result.masked_fill(result.isinf(), 0) if reducer in ("max", "min") else result


def _gather_mm(a: Tensor, b: Tensor, *, idx_b: Tensor) -> Tensor:
    assume(a.shape[0] == idx_b.shape[0])
    return current_recorder().call_product(ops.typed_linear, a, idx_b, b)


def _segment_mm(a: Tensor, b: Tensor, seglen_a: Tensor) -> Tensor:
    return _gather_mm(a, b, idx_b=torch.repeat_interleave(seglen_a, output_size=a.shape[0]).to(a.device))


def _reverse(g: StandIn, copy_ndata: bool = True, copy_edata: bool = False) -> StandIn:
    return g.reverse(copy_ndata, copy_edata)


def _edge_softmax(graph: StandIn, *args: Any, **kwargs: Any) -> Tensor:
    if len(graph.etypes) > 1:
        raise Unsupported("edge_softmax covers several edge types")
    return edge_softmax(graph, *args, **kwargs)


_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("dgl.ops.spmm", "gspmm"): _gspmm,
    ("dgl.ops.sddmm", "gsddmm"): _gsddmm,
    ("dgl.ops.segment", "segment_reduce"): _segment_reduce,
    ("dgl.ops.segment", "segment_softmax"): lambda seglen, value: _on_segments(ops.edge_softmax, seglen, value),
    ("dgl.ops.gather_mm", "gather_mm"): _gather_mm,
    ("dgl.ops.segment", "segment_mm"): _segment_mm,
    ("dgl.transforms.functional", "reverse"): _reverse,
    ("dgl.convert", "block_to_graph"): lambda block: block.as_plain_graph(),
}


class _SoftmaxIndex:
    """What DGL's `edge_softmax` finds in `graph._graph`. Users hold that function, so it cannot be replaced."""

    def __init__(self, graph: StandIn) -> None:
        self.graph = graph

    def number_of_etypes(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        raise Unsupported("a DGL function needs the real graph", may_pass_no_message=True)


@functools.cache
def _holders(function: Any, loaded: int) -> list[tuple[dict[str, Any], str]]:
    tables = [vars(module) for name, module in list(sys.modules.items()) if name.split(".")[0] == "dgl" and module]
    return [(table, name) for table in tables for name, item in table.items() if item is function]


def dgl_patches() -> Iterator[Patch]:
    if sys.modules.get("dgl") is None:
        return
    yield Patch(StandIn, "_graph", property(_SoftmaxIndex))
    internal = vars(sys.modules["dgl.ops.edge_softmax"])
    softmax = _only_in_trace(internal["edge_softmax_internal"], lambda x, *a, **k: _edge_softmax(x.graph, *a, **k))
    yield Patch(internal, "edge_softmax_internal", softmax)
    for (module, name), replacement in _REPLACEMENTS.items():
        original = getattr(sys.modules[module], name)
        either = _only_in_trace(original, replacement)
        yield from (Patch(table, key, either) for table, key in _holders(original, len(sys.modules)))


def _only_in_trace(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if current_recorder() else original)(*args, **kwargs)

    return either
