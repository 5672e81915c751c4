"""The graph that a model sees during a trace."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from gnnopt.capture.interpreter.reads import Ref, source_of
from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.problems import Problem
from gnnopt.capture.tracer import Tracer
from gnnopt.compat.symbols import recast
from gnnopt.frontends.dgl.features import Features
from gnnopt.frontends.dgl.mailbox import reduce_over_mailbox
from gnnopt.graph.graph import Count, Graph
from gnnopt.graph.interface import Interface
from gnnopt.graph.schema import Relation, Schema
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.ir.program import SymbolicEdges
from gnnopt.plan.guards import signature

TABLES = ("_node_frames", "_edge_frames")
AUTOCAST_DEVICE = "cuda"


def as_dgl_casts(x: Tensor) -> Tensor:
    """DGL's built-in operators follow autocast on a GPU. What a user's function reads keeps its type."""
    is_cast = x.device.type == AUTOCAST_DEVICE and x.is_floating_point() and x.dtype != torch.float64
    return (
        x.to(torch.get_autocast_dtype(AUTOCAST_DEVICE)) if is_cast and torch.is_autocast_enabled(AUTOCAST_DEVICE) else x
    )


class StandIn(Interface):
    _tracer: Tracer
    _real: Ref
    _kind: type
    _steps: tuple[Callable[[Any], Any], ...]
    """What makes the same view of the real graph."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported(f"the graph's {name!r} cannot be captured")

    def _refuse(self, reason: str, cure: str = Problem.cure) -> NoReturn:
        raise Unsupported(Problem(reason, cure=cure))

    def _call(self, op: Callable[..., Tensor], edges: Any, *args: Any) -> Tensor:
        return self._tracer.recorder.call_on_graph(op, edges, *args)

    def _built_in(self, x: Tensor) -> Tensor:
        return x if issubclass(self._kind, Graph) else as_dgl_casts(x)

    def _reduce(self, relation: Relation, function: Any, messages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return reduce_over_mailbox(self._tracer, self, relation, function, messages)

    def to(self, device: Any, **_: Any) -> "StandIn":
        if device is not None and torch.empty(0, device=device).device != self.device:
            raise Unsupported("the graph is moved to another device")
        return self

    def __getitem__(self, etype: Any) -> "StandIn":
        return self._after(operator.itemgetter(etype), Interface.__getitem__(self, etype))

    def reverse(self, copy_ndata: bool = True, copy_edata: bool = False) -> "StandIn":
        return self._after(operator.methodcaller("reverse"), Interface.reverse(self, copy_ndata, copy_edata))

    def as_plain_graph(self) -> "StandIn":
        """`dgl.block_to_graph`"""
        schema = self._schema
        sides = {
            side: {f"{name}_{side}": i for name, i in getattr(schema, f"{side}_types").items()}
            for side in ("src", "dst")
        }
        names = {i: name for types in sides.values() for name, i in types.items()}
        relations = [x._replace(name=(names[x.src], x.name[1], names[x.dst])) for x in schema.relations]
        ntypes, view = [names[i] for i in sorted(names)], self._after(_block_to_graph, self.local_var())
        vars(view)["_schema"] = dataclasses.replace(
            schema, ntypes=ntypes, src_types=sides["src"], dst_types=sides["dst"], relations=relations, is_block=False
        )
        return view

    def _after(self, step: Callable[[Any], Any], view: "StandIn") -> "StandIn":
        view._steps = (*self._steps, step)
        return view

    def batch_num_nodes(self, ntype: str | None = None) -> Tensor:
        position = self._schema.node_type(ntype)
        return self._sizes("batch_num_nodes", self.ntypes[position], self._schema.counts[position])

    def batch_num_edges(self, etype: Any = None) -> Tensor:
        relation = self._relation(etype)
        return self._sizes("batch_num_edges", relation.name, relation.edges.num_edges)

    def _sizes(self, method: str, name: Any, total: Any) -> Tensor:
        if self._steps:
            return torch.full((1,), total, dtype=self.idtype, device=self.device)
        tracer = self._tracer
        with tracer.recorder.for_real():
            ref = tracer.reader.read(f"{{0}}.{method}({{1}})", self._real, name, path="the batch")
            if ref.slot not in tracer.inputs.rows:
                tracer.inputs.rows[ref.slot] = tracer.sizes.length(tracer.reader.read("len({0})", ref))
            sizes = tracer.tensor(ref)
        return sizes.to(self.device)

    @property
    def batch_size(self) -> Any:
        return self.batch_num_nodes(self.ntypes[0]).shape[0]

    num_nodes: Any = Interface.number_of_nodes
    num_edges: Any = Interface.number_of_edges


def _block_to_graph(block: Any) -> Any:
    return sys.modules["dgl"].block_to_graph(block)


class SymbolicCount(torch.SymInt):
    def __call__(self, name: Any = None) -> torch.SymInt:
        return recast(self, torch.SymInt)


def _count(size: Any) -> Any:
    return recast(size, SymbolicCount) if isinstance(size, torch.SymInt) else Count(size)


class _GraphStandIn(StandIn):
    """For a `gnnopt.Graph`."""

    num_nodes = property(lambda self: _count(self.number_of_nodes()))
    num_edges = property(lambda self: _count(self.number_of_edges()))
    src = property(lambda self: self.all_edges()[0])
    dst = property(lambda self: self.all_edges()[1])


def stand_in_for(tracer: Tracer, real: Ref, topology: Ref) -> StandIn:
    """The graph appears on the features' device, wherever the real one is."""
    reader, kind = tracer.reader, tracer.type_of(real)
    is_dgl = not issubclass(kind, Graph)
    reader.expect("{0}({1})", signature, real, about=f"the types of {real.path}")
    schema, relations = real.value._schema if isinstance(real.value, Graph) else _dgl_schema(real.value), []

    def count(template: str, *args: Any) -> Any:
        return tracer.sizes.count(reader.read(template, *args, path=f"the size of {real.path}"))

    def features(table: str, sizes: list[Any], unit: str) -> list[Features]:
        return [Features(tracer, frame_of(tracer, real, table, i), n, unit, is_dgl=is_dgl) for i, n in enumerate(sizes)]

    counts = [count("{0}.counts[{1}]", topology, i) for i in range(len(schema.ntypes))]
    for i, relation in enumerate(schema.relations):
        structure = reader.read("{0}.structures[{1}]", topology, i)
        ends = {"src": counts[relation.src], "dst": counts[relation.dst]}
        edges = SymbolicEdges(ends, count("{0}.num_edges", structure), relation.src != relation.dst)
        relations.append(relation._replace(edges=edges))
        tracer.recorder.add_graph(edges, source_of(structure))
    graph = object.__new__(StandIn if is_dgl else _GraphStandIn)
    graph._tracer, graph._real, graph._kind, graph._steps = tracer, real, kind, ()
    graph._schema = dataclasses.replace(schema, counts=counts, relations=relations, device=tracer.lessons.device)
    graph._node_frames = features(TABLES[0], counts, "nodes")
    graph._edge_frames = features(TABLES[1], [x.edges.num_edges for x in relations], "edges")
    return graph


def read_topology(tracer: Tracer, real: Ref) -> Ref:
    try:
        return tracer.reader.read("{0}({1})", tracer.front_end.topology_of, real, path=real.path)
    except IdOutOfRange as error:
        tracer.reject(error)


def frame_of(tracer: Tracer, real: Ref, table: str, position: int) -> Ref:
    return tracer.reader.read(f"{{0}}.{table}[{{1}}]", real, position, path=f"the features of {real.path}")


def _dgl_schema(graph: Any) -> Schema:
    sources = {name: graph.get_ntype_id_from_src(name) for name in graph.srctypes}
    targets = {name: graph.get_ntype_id_from_dst(name) for name in graph.dsttypes}
    relations = [Relation(name, sources[name[0]], targets[name[2]], None) for name in graph.canonical_etypes]
    return Schema(graph.ntypes, [], sources, targets, relations, graph.device, graph.idtype, graph.is_block)
