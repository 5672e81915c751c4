"""What a model is given in place of the whole graph. Only a compiled model can use one."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from gnnopt.capture.location import user_line
from gnnopt.compat.tensors import make_wrapper
from gnnopt.errors import CaptureError
from gnnopt.graph.graph import Count, Graph, _Features
from gnnopt.graph.parts import Holder
from gnnopt.graph.schema import Relation, Schema
from gnnopt.sharding.part import Part


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise CaptureError(
        f"{user_line()}: a shard's graph is used outside compiled code, where it would give one rank's result for the "
        "whole graph's. Pass it as an argument to what gnnopt.compile returned"
    )


class ShardedIndex(Holder, Tensor):
    """An `edge_index` with the whole graph's shape, and no contents."""

    def __new__(cls, part: Part, dtype: torch.dtype, device: torch.device) -> "ShardedIndex":
        made = make_wrapper(cls, (2, part.num_edges), dtype=dtype, device=device)
        made._part = part
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            _refuse()
        return cls(args[0]._part, args[0].dtype, args[0].device)

    def to(self, *args: Any, **kwargs: Any) -> "ShardedIndex":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return ShardedIndex(self._part, like.dtype, like.device)

    def cuda(self, device: Any = None, *_: Any, **__: Any) -> "ShardedIndex":
        return self.to(torch.empty(0).cuda(device).device)

    def cpu(self, *_: Any, **__: Any) -> "ShardedIndex":
        return self.to("cpu")

    def __deepcopy__(self, memo: Any) -> "ShardedIndex":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._part.__reduce__()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<one rank's share of an edge_index of {self._part.num_edges:,} edges>"


class ShardedGraph(Holder, Graph):
    """Its counts are the whole graph's, and its features are this rank's rows."""

    def __init__(
        self,
        part: Part,
        features: tuple[Mapping[str, Tensor], Mapping[str, Tensor]],
        device: torch.device,
        name: tuple[str, str, str] = ("_N", "_E", "_N"),
        idtype: torch.dtype = torch.int64,
    ) -> None:
        types, relation = {name[0]: 0}, Relation(name, 0, 0, part)
        self._part = part
        self._schema = Schema([name[0]], [part.totals["nodes"]], types, types, [relation], device, idtype)
        frames = [_Features(len(part.ids[unit]), f"this rank's {unit}") for unit in ("nodes", "edges")]
        for frame, given in zip(frames, features, strict=True):
            frame.update(given)
        self._node_frames, self._edge_frames = frames[:1], frames[1:]

    _call: Callable[..., Any] = _refuse
    _reduce: Callable[..., Any] = _refuse
    reverse: Callable[..., Any] = _refuse
    src = dst = _structure = property(_refuse)
    num_nodes = property(lambda self: Count(self.number_of_nodes()))
    num_edges = property(lambda self: Count(self.number_of_edges()))

    def __repr__(self) -> str:
        return f"<one rank's share of a graph of {self.num_nodes:,} nodes and {self.num_edges:,} edges>"


class ShardedDGLGraph(ShardedGraph):
    """To a compiled model it is a `DGLGraph`."""

    _batch: tuple[Tensor, Tensor]

    def batch_num_nodes(self, ntype: Any = None) -> Tensor:
        return self._batch[0]

    def batch_num_edges(self, etype: Any = None) -> Tensor:
        return self._batch[1]
