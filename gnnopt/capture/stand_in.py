"""The graph that a model sees during a trace: DGL's message-passing interface, recorded as graph operators."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.frames import Frame
from gnnopt.capture.location import Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.graph.structure import Side
from gnnopt.ir import ops
from gnnopt.ir.program import SymbolicEdges

_ALL = "__ALL__"
_BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "dot": operator.mul}
# These follow from the key that a trace is stored under. The values are those of a gnnopt.Graph.
_FIXED = {
    "is_block": False,
    "is_homogeneous": True,
    "is_unibipartite": False,
    "idtype": torch.int64,
    "device": torch.device("cpu"),
    **dict.fromkeys(("ntypes", "srctypes", "dsttypes"), ("_N",)),
    "etypes": ("_E",),
    "canonical_etypes": (("_N", "_E", "_N"),),
}


class TracedIndex:
    """Records one graph's operators. It is also what DGL's `edge_softmax` finds in `graph._graph`."""

    def __init__(self, recorder: Recorder, position: int, on_use: Callable[[], None]) -> None:
        self.recorder, self._on_use = recorder, on_use
        self.real = recorder.sizes.call.snapshot.graphs[position]
        self.fixed: dict[str, Any] = {name: getattr(self.real, name, default) for name, default in _FIXED.items()}
        bipartite = len(self.fixed["ntypes"]) > 1
        src, dst, edges = recorder.sizes.of_call[3 * position : 3 * position + 3]
        self.edges = SymbolicEdges({"src": src if bipartite else dst, "dst": dst}, edges, bipartite)
        recorder.add_input(lambda call: call.structures[position], self.edges)
        nodes = Frame(recorder, position, "dstdata", dst)
        self.frames = {
            "srcdata": Frame(recorder, position, "srcdata", src) if bipartite else nodes,
            "dstdata": nodes,
            "edata": Frame(recorder, position, "edata", edges),
        }

    def move(self, op: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
        if x.dtype not in (torch.float32, torch.float64) and (op is not ops.to_edges or x.is_floating_point()):
            raise Unsupported(f"messages are {x.dtype}, and kernels compute in float32 or float64")
        with self.recorder.paused():
            for size in x.shape[1:]:
                int(size)  # Kernels are specialised on widths.
        self._on_use()
        return self.recorder.call(op, self.edges, x, *options)

    def number_of_etypes(self) -> int:
        return 1

    def softmax(self, logits: Tensor, eids: Any = _ALL, norm_by: str = "dst") -> Tensor:
        _whole_graph(eids)
        if norm_by not in ("src", "dst"):
            raise ValueError(f"norm_by must be 'src' or 'dst', not {norm_by!r}")
        return self.move(ops.edge_softmax, self.frames["edata"].check_rows(logits, "edge_softmax's input"), norm_by)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported("a DGL function other than edge_softmax is called on the graph")


def _whole_graph(subset: Any) -> None:
    if not isinstance(subset, str) or subset != _ALL:
        raise Unsupported("the call is limited to some of the graph's nodes or edges")


class StandIn:
    def __init__(self, index: TracedIndex, frames: dict[str, Frame]) -> None:
        vars(self).update(_graph=index, _frames=frames)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it takes on the real graph."""
        return type(self._graph.real)

    def __getattr__(self, name: str) -> Any:
        if name in self._frames or (name == "ndata" and not self._graph.edges.bipartite):
            return self._frames.get(name, self._frames["dstdata"])
        if name in _FIXED:
            return self._graph.fixed[name]
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported(f"the graph's {name!r} cannot be captured")

    def __setattr__(self, name: str, item: Any) -> None:
        raise Unsupported(f"the model assigns the graph's {name!r}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise Unsupported("the model copies the graph")

    def _only(self, given: Any, *names: str) -> None:
        if given is not None and not any(given in getattr(self, name) for name in names):
            raise KeyError(f"the graph has no type {given!r}")

    def num_src_nodes(self, ntype: str | None = None) -> Any:
        self._only(ntype, "srctypes")
        return self._graph.edges.counts["src"]

    def num_dst_nodes(self, ntype: str | None = None) -> Any:
        self._only(ntype, "dsttypes")
        return self._graph.edges.counts["dst"]

    def num_nodes(self, ntype: str | None = None) -> Any:
        if not self._graph.edges.bipartite:
            return self.num_dst_nodes(ntype)
        if ntype is not None:
            raise Unsupported("the nodes of a bipartite graph are counted by type")
        return self.num_src_nodes() + self.num_dst_nodes()

    def num_edges(self, etype: Any = None) -> Any:
        self._only(etype, "etypes", "canonical_etypes")
        return self._graph.edges.num_edges

    number_of_src_nodes, number_of_dst_nodes = num_src_nodes, num_dst_nodes
    number_of_nodes, number_of_edges = num_nodes, num_edges

    def _degrees(self, side: Side, subset: Any, etype: Any) -> Tensor:
        _whole_graph(subset)
        self.num_edges(etype)
        return self._graph.recorder.call(ops.degree, self._graph.edges, side, self.idtype, self.device)

    def in_degrees(self, v: Any = _ALL, etype: Any = None) -> Tensor:
        return self._degrees("dst", v, etype)

    def out_degrees(self, u: Any = _ALL, etype: Any = None) -> Tensor:
        return self._degrees("src", u, etype)

    def to(self, device: Any, **_: Any) -> "StandIn":
        if device is not None and torch.device(device) != self.device:
            raise Unsupported("the graph is moved to another device")
        return self

    def local_var(self) -> "StandIn":
        clones = {id(frame): frame.scoped() for frame in self._frames.values()}
        return StandIn(self._graph, {name: clones[id(frame)] for name, frame in self._frames.items()})

    @contextmanager
    def local_scope(self) -> Iterator[None]:
        outer, vars(self)["_frames"] = self._frames, self.local_var()._frames
        try:
            yield
        finally:
            vars(self)["_frames"] = outer

    def apply_nodes(self, func: Any, v: Any = _ALL, ntype: str | None = None) -> None:
        _whole_graph(v)
        self.num_nodes(ntype)
        self.ndata.update(func(_Batch(self.num_dst_nodes(), data=self.ndata)))

    def apply_edges(self, func: Any, edges: Any = _ALL, etype: Any = None) -> None:
        _whole_graph(edges)
        self.edata.update(self._messages(func, etype))

    def update_all(self, message_func: Any, reduce_func: Any, apply_node_func: Any = None, etype: Any = None) -> None:
        if not hasattr(reduce_func, "msg_field"):
            raise Unsupported("the reducer is a function over the mailbox; only sum, mean, max and min are compiled")
        messages = self._messages(message_func, etype)[reduce_func.msg_field]
        self.edata.check_rows(messages, "the message")
        reduce = reduce_func.name
        reduced = self._graph.move(ops.to_nodes, messages, "dst", reduce)
        results = {reduce_func.out_field: reduced}
        if apply_node_func is not None:
            if reduce in ("max", "min") and self.num_edges() > 0:
                empty = (self.in_degrees() == 0).reshape(-1, *(1,) * (reduced.dim() - 1))
                results[reduce_func.out_field] = reduced.masked_fill(
                    empty, torch.inf if reduce == "min" else -torch.inf
                )
            data = self.dstdata.scoped()
            data.update(results)
            results = dict(apply_node_func(_Batch(self.num_dst_nodes(), data=data)))
        if reduce in ("max", "min") and results:
            # DGL clears every infinity in the first result, after the node function has seen it.
            first, tensor = next(iter(results.items()))
            results[first] = tensor.masked_fill(tensor.isinf(), 0)
        self.dstdata.update(results)

    def _messages(self, func: Any, etype: Any) -> Mapping[str, Tensor]:
        src, dst = _Gathered(self._graph, self.srcdata, "src"), _Gathered(self._graph, self.dstdata, "dst")
        count = self.num_edges(etype)
        if not hasattr(func, "out_field"):
            return func(
                _Batch(count, src=src, dst=dst, data=self.edata.scoped(), canonical_etype=self.canonical_etypes[0])
            )
        frames = {"u": src, "v": dst, "e": self.edata}
        if hasattr(func, "in_field"):
            tensor = frames[func.name[-1]][func.in_field]
            return {func.out_field: tensor}
        left, op, right = func.name.split("_")
        a, b = frames[left][func.lhs_field], frames[right][func.rhs_field]
        if a.dtype != b.dtype:
            raise TypeError(f"{func.name} needs operands of one type, not {a.dtype} and {b.dtype}")
        # DGL aligns feature axes from the right and keeps the rows first.
        rank = max(a.dim(), b.dim())
        a, b = (x if x.dim() == rank else x.reshape(x.shape[0], *(1,) * (rank - x.dim()), *x.shape[1:]) for x in (a, b))
        if op == "dot" and rank > 1 and a.shape[-1] != b.shape[-1]:
            raise ValueError(f"{func.name} needs equal last dimensions, not {a.shape[-1]} and {b.shape[-1]}")
        result = _BINARY[op](a, b)
        return {func.out_field: result.sum(-1, keepdim=True) if op == "dot" and rank > 1 else result}


class _Gathered(Mapping[str, Tensor]):
    """`edges.src` or `edges.dst`."""

    def __init__(self, index: TracedIndex, frame: Frame, side: Side) -> None:
        self._index, self._frame, self._side = index, frame, side
        self._gathered: dict[str, Tensor] = {}

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._gathered:
            self._gathered[key] = self._index.move(ops.to_edges, self._frame[key], self._side)
        return self._gathered[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._frame)

    def __len__(self) -> int:
        return len(self._frame)


class _Batch:
    """The argument of a user-written edge or node function."""

    def __init__(self, size: Any, **fields: Any) -> None:
        self._size = size
        vars(self).update(fields)

    def batch_size(self) -> Any:
        return self._size

    def __len__(self) -> int:
        return int(self._size)

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"a message or node function uses its batch's {name!r}")
