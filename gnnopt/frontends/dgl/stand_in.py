"""The graph that a model sees during a trace."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from gnnopt.capture.location import Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.symbols import recast
from gnnopt.frontends.dgl.frames import Frame
from gnnopt.frontends.dgl.mailbox import trace_reducer
from gnnopt.graph.graph import Count, Graph
from gnnopt.graph.interface import Interface
from gnnopt.graph.schema import Relation, Schema
from gnnopt.ir.program import SymbolicEdges


class StandIn(Interface):
    _recorder: Recorder
    _real: Any
    _batch_sizes: Callable[[str, Any], Tensor] | None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it takes on the real graph."""
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported(f"the graph's {name!r} cannot be captured", may_pass_no_message=True)

    def __setattr__(self, name: str, item: Any) -> None:
        raise Unsupported(f"the model assigns the graph's {name!r}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise Unsupported("the model copies the graph", may_pass_no_message=True)

    def _refuse(self, reason: str) -> NoReturn:
        raise Unsupported(reason)

    def _call(self, op: Callable[..., Tensor], edges: Any, *args: Any) -> Tensor:
        return self._recorder.call_on_graph(op, edges, *args)

    def _reduce(self, relation: Relation, function: Any, messages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return trace_reducer(self._recorder, self, relation, function, messages)

    def to(self, device: Any, **_: Any) -> "StandIn":
        if device is not None and torch.empty(0, device=device).device != self.device:
            raise Unsupported("the graph is moved to another device", may_pass_no_message=True)
        return self

    def __getitem__(self, etype: Any) -> "StandIn":
        return self._unbatched(Interface.__getitem__(self, etype))

    def reverse(self, copy_ndata: bool = True, copy_edata: bool = False) -> "StandIn":
        return self._unbatched(Interface.reverse(self, copy_ndata, copy_edata))

    def as_plain_graph(self) -> "StandIn":
        """`dgl.block_to_graph`"""
        schema = self._schema
        sides = {
            side: {f"{name}_{side}": i for name, i in getattr(schema, f"{side}_types").items()}
            for side in ("src", "dst")
        }
        names = {i: name for types in sides.values() for name, i in types.items()}
        relations = [x._replace(name=(names[x.src], x.name[1], names[x.dst])) for x in schema.relations]
        ntypes, view = [names[i] for i in sorted(names)], self._unbatched(self.local_var())
        vars(view)["_schema"] = dataclasses.replace(
            schema, ntypes=ntypes, src_types=sides["src"], dst_types=sides["dst"], relations=relations, is_block=False
        )
        return view

    @staticmethod
    def _unbatched(view: "StandIn") -> "StandIn":
        vars(view)["_batch_sizes"] = None
        return view

    def batch_num_nodes(self, ntype: str | None = None) -> Tensor:
        position = self._schema.node_type(ntype)
        return self._sizes("batch_num_nodes", self.ntypes[position], self._schema.counts[position])

    def batch_num_edges(self, etype: Any = None) -> Tensor:
        relation = self._relation(etype)
        return self._sizes("batch_num_edges", relation.name, relation.edges.num_edges)

    def _sizes(self, method: str, name: Any, total: Any) -> Tensor:
        if self._batch_sizes is None:
            return torch.full((1,), total, dtype=self.idtype, device=self.device)
        return self._batch_sizes(method, name).to(self.device)

    @property
    def batch_size(self) -> Any:
        return self.batch_num_nodes(self.ntypes[0]).shape[0]

    num_nodes: Any = Interface.number_of_nodes
    num_edges: Any = Interface.number_of_edges


class _Count(torch.SymInt):
    def __call__(self, name: Any = None) -> torch.SymInt:
        return recast(self, torch.SymInt)


def _count(size: Any) -> Any:
    return recast(size, _Count) if isinstance(size, torch.SymInt) else Count(size)


class _GraphStandIn(StandIn):
    """For a `gnnopt.Graph`."""

    num_nodes = property(lambda self: _count(self.number_of_nodes()))
    num_edges = property(lambda self: _count(self.number_of_edges()))
    src = property(lambda self: self.all_edges()[0])
    dst = property(lambda self: self.all_edges()[1])


def stand_in_for(recorder: Recorder, position: int, sizes: Iterator[Any], device: torch.device) -> StandIn:
    """The graph appears on `device`, the features' own, wherever the real one is."""
    real = recorder.sizes.call.snapshot.graphs[position]
    schema = real._schema if isinstance(real, Graph) else _dgl_schema(real)
    counts, relations = [next(sizes) for _ in schema.ntypes], []
    for i, relation in enumerate(schema.relations):
        ends = {"src": counts[relation.src], "dst": counts[relation.dst]}
        relations.append(relation._replace(edges=SymbolicEdges(ends, next(sizes), relation.src != relation.dst)))
        recorder.add_input(lambda call, i=i: call.topologies[position].structures[i], relations[-1].edges)  # type: ignore[misc]

    @functools.cache
    def batch_sizes(method: str, name: Any) -> Tensor:
        return recorder.add_ids(lambda call: getattr(call.snapshot.graphs[position], method)(name))

    graph = object.__new__(_GraphStandIn if isinstance(real, Graph) else StandIn)
    vars(graph).update(
        _recorder=recorder,
        _real=real,
        _batch_sizes=None if isinstance(real, Graph) else batch_sizes,
        _schema=dataclasses.replace(schema, counts=counts, relations=relations, device=device),
        _node_frames=[Frame(recorder, (position, "_node_frames", i), n, device) for i, n in enumerate(counts)],
        _edge_frames=[
            Frame(recorder, (position, "_edge_frames", i), x.edges.num_edges, device) for i, x in enumerate(relations)
        ],
    )
    return graph


def _dgl_schema(graph: Any) -> Schema:
    sources = {name: graph.get_ntype_id_from_src(name) for name in graph.srctypes}
    targets = {name: graph.get_ntype_id_from_dst(name) for name in graph.dsttypes}
    relations = [Relation(name, sources[name[0]], targets[name[2]], None) for name in graph.canonical_etypes]
    return Schema(graph.ntypes, [], sources, targets, relations, graph.device, graph.idtype, graph.is_block)
