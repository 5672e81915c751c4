"""DGL's message-passing interface in terms of graph operators. A `Graph` runs them; a trace records them."""

import dataclasses
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from gnnopt.graph import operators as ops
from gnnopt.graph.messages import Batch, Lazy, combine, merge_types, per_node
from gnnopt.graph.schema import ByType, Relation, Schema, View
from gnnopt.graph.structure import Side

ALL = "__ALL__"


def _of_schema(read: Callable[[Schema], Any]) -> Any:
    return property(lambda self: read(self._schema))


class Interface(ABC):
    """A frame is a mutable mapping that also has `scoped()` and `check_rows(tensor, what)`."""

    _schema: Schema
    _node_frames: list[Any]
    _edge_frames: list[Any]

    @abstractmethod
    def _call(self, op: Callable[..., Tensor], edges: Any, *args: Any) -> Tensor: ...

    @abstractmethod
    def _reduce(self, relation: Relation, function: Any, messages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Apply a reducer that is written over the mailbox."""

    @abstractmethod
    def _refuse(self, reason: str, cure: str = "") -> NoReturn: ...

    def _built_in(self, x: Tensor) -> Tensor:
        """An operand as a built-in function takes it."""
        return x

    def _view(self, schema: Schema, nodes: list[Any], edges: list[Any]) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _schema=schema, _node_frames=nodes, _edge_frames=edges)
        return view

    device = _of_schema(lambda schema: schema.device)
    idtype = _of_schema(lambda schema: schema.idtype)
    is_block = _of_schema(lambda schema: schema.is_block)
    is_unibipartite = _of_schema(lambda schema: schema.is_unibipartite)
    is_homogeneous = _of_schema(lambda schema: len(schema.ntypes) == len(schema.relations) == 1)
    ntypes = _of_schema(lambda schema: list(schema.ntypes))
    srctypes = _of_schema(lambda schema: (sorted if schema.is_unibipartite else list)(schema.src_types))
    dsttypes = _of_schema(lambda schema: (sorted if schema.is_unibipartite else list)(schema.dst_types))
    etypes = _of_schema(lambda schema: [relation.name[1] for relation in schema.relations])
    canonical_etypes = _of_schema(lambda schema: [relation.name for relation in schema.relations])

    def _relation(self, etype: Any = None) -> Relation:
        return self._schema.relations[self._schema.edge_type(etype)]

    def to_canonical_etype(self, etype: Any) -> tuple[str, str, str]:
        return self._relation(etype).name

    def __getitem__(self, etype: Any) -> Self:
        schema, kept = self._schema.only(self._relation(self._type_name(etype)))
        return self._view(schema, [self._node_frames[i] for i in kept], [self._edge_frame(etype)])

    def _type_name(self, key: Any) -> Any:
        if not all(isinstance(part, str | None) for part in (key if isinstance(key, tuple) else [key])):
            self._refuse("the graph is indexed by something other than one type's name")
        return key

    def _whole(self, subset: Any) -> None:
        if not isinstance(subset, str) or subset != ALL:
            self._refuse(
                "the call is limited to some of the graph's nodes or edges", "Pass a subgraph to the model instead."
            )

    # Counts and ids

    def _count(self, ntype: str | None, side: Side | None) -> Any:
        schema = self._schema
        if ntype is not None:
            return schema.counts[schema.node_type(ntype, side)]
        kept = {"src": schema.src_types.values(), "dst": schema.dst_types.values(), None: range(len(schema.counts))}
        return sum(schema.counts[i] for i in kept[side])

    def number_of_nodes(self, ntype: str | None = None) -> Any:
        return self._count(ntype, None)

    def number_of_src_nodes(self, ntype: str | None = None) -> Any:
        return self._count(ntype, "src")

    def number_of_dst_nodes(self, ntype: str | None = None) -> Any:
        return self._count(ntype, "dst")

    def number_of_edges(self, etype: Any = None) -> Any:
        return sum(x.edges.num_edges for x in (self._schema.relations if etype is None else [self._relation(etype)]))

    num_src_nodes, num_dst_nodes = number_of_src_nodes, number_of_dst_nodes

    def _ids(self, op: Callable[..., Tensor], relation: Relation, side: Side) -> Tensor:
        return self._call(op, relation.edges, relation.side(side), self.idtype, self.device)

    def in_degrees(self, v: Any = ALL, etype: Any = None) -> Tensor:
        self._whole(v)
        return self._ids(ops.degree, self._relation(etype), "dst")

    def out_degrees(self, u: Any = ALL, etype: Any = None) -> Tensor:
        self._whole(u)
        return self._ids(ops.degree, self._relation(etype), "src")

    def all_edges(self, form: str = "uv", order: str = "eid", etype: Any = None) -> Any:
        if order != "eid":
            self._refuse("edges are asked for in an order other than their ids'")
        relation = self._relation(etype)
        ends = self._ids(ops.ends, relation, "src"), self._ids(ops.ends, relation, "dst")
        ids = torch.arange(relation.edges.num_edges, dtype=self.idtype, device=self.device)
        return {"uv": ends, "eid": ids, "all": (*ends, ids)}[form]

    # Features

    def _edge_frame(self, etype: Any) -> Any:
        return self._edge_frames[self._schema.edge_type(self._type_name(etype))]

    def _nodes(self, side: Side | None) -> View:
        def ids(ntype: str | None = None) -> Tensor:
            count = self._schema.counts[self._schema.node_type(ntype, side)]
            return torch.arange(count, dtype=self.idtype, device=self.device)

        return View(lambda name: self._node_frames[self._schema.node_type(self._type_name(name), side)], ids)

    def _node_data(self, side: Side | None, names: list[str]) -> Any:
        nodes = self._nodes(side)
        return (
            nodes[None].data if len(names) == 1 else ByType({x: nodes[x].data for x in names}, lambda x: nodes[x].data)
        )

    nodes = property(lambda self: self._nodes(None))
    srcnodes = property(lambda self: self._nodes("src"))
    dstnodes = property(lambda self: self._nodes("dst"))
    edges = property(lambda self: View(self._edge_frame, self.all_edges))
    ndata = property(lambda self: self._node_data(None, self.ntypes))
    srcdata = property(lambda self: self._node_data("src", self.srctypes))
    dstdata = property(lambda self: self._node_data("dst", self.dsttypes))

    @property
    def edata(self) -> Any:
        frames = dict(zip(self.canonical_etypes, self._edge_frames, strict=True))
        return self._edge_frames[0] if len(frames) == 1 else ByType(frames, self._edge_frame)

    def local_var(self) -> Self:
        return self._view(self._schema, *([x.scoped() for x in xs] for xs in (self._node_frames, self._edge_frames)))

    @contextmanager
    def local_scope(self) -> Iterator[None]:
        outer = dict(vars(self))
        vars(self).update(vars(self.local_var()))
        try:
            yield
        finally:
            vars(self).update(outer)

    def reverse(self, copy_ndata: bool = True, copy_edata: bool = False) -> Self:
        schema = self._schema
        if schema.is_block:
            raise ValueError("a block cannot be reversed")
        relations = [relation.reversed() for relation in schema.relations]
        schema = dataclasses.replace(
            schema, relations=relations, src_types=schema.dst_types, dst_types=schema.src_types
        )
        nodes = [frame.scoped(empty=not copy_ndata) for frame in self._node_frames]
        return self._view(schema, nodes, [frame.scoped(empty=not copy_edata) for frame in self._edge_frames])

    # Message passing

    def apply_nodes(self, func: Any, v: Any = ALL, ntype: str | None = None) -> None:
        self._whole(v)
        position = self._schema.node_type(ntype)
        self._node_frames[position].update(func(self._node_batch(position, self._node_frames[position].scoped())))

    def _node_batch(self, position: int, data: Any, **fields: Any) -> Batch:
        return Batch(_size=self._schema.counts[position], data=data, ntype=self._schema.ntypes[position], **fields)

    def apply_edges(self, func: Any, edges: Any = ALL, etype: Any = None) -> None:
        self._whole(edges)
        for name in self.canonical_etypes if etype is None and hasattr(func, "out_field") else [etype]:
            self._edge_frame(name).update(self._messages(self._relation(name), func))

    def update_all(self, message_func: Any, reduce_func: Any, apply_node_func: Any = None, etype: Any = None) -> None:
        if etype is None and len(self.etypes) > 1:
            if getattr(reduce_func, "name", None) != "sum" or not hasattr(message_func, "name") or apply_node_func:
                self._refuse("update_all covers several edge types with something other than a built-in sum")
            return self.multi_update_all(dict.fromkeys(self.canonical_etypes, (message_func, reduce_func)), "sum")
        relation = self._relation(etype)
        results = self._pass_messages(relation, message_func, reduce_func, apply_node_func, raw=False)
        if _is_extreme(reduce_func) and results:
            # DGL clears every infinity in the first result, after the node function has seen it.
            first, tensor = next(iter(results.items()))
            results[first] = tensor.masked_fill(tensor.isinf(), 0)
        self._node_frames[relation.dst].update(results)

    def multi_update_all(self, etype_dict: Mapping[Any, Any], cross_reducer: Any, apply_node_func: Any = None) -> None:
        gathered, clears = defaultdict(list), False
        for etype, functions in etype_dict.items():
            relation, clears = self._relation(etype), _is_extreme(functions[1])
            results = self._pass_messages(relation, *functions, raw=True)
            gathered[relation.dst].append((self._schema.edge_type(etype), results))
        for position, parts in gathered.items():
            frame = self._node_frames[position]
            # As in DGL, the last relation's reducer decides whether infinities are cleared.
            merged = merge_types(parts, cross_reducer)
            frame.update({key: x.masked_fill(x.isinf(), 0) if clears else x for key, x in merged.items()})
            if apply_node_func is not None:
                self.apply_nodes(apply_node_func, ALL, self._schema.ntypes[position])

    def _pass_messages(
        self, relation: Relation, message: Any, reduce: Any, apply: Any = None, *, raw: bool
    ) -> dict[str, Tensor]:
        messages = self._messages(relation, message)
        if hasattr(reduce, "msg_field"):
            reduced = self._to_nodes(relation, messages[reduce.msg_field], reduce.name, raw=raw or apply is not None)
            results = {reduce.out_field: reduced}
        else:
            frame = self._edge_frame(relation.name)
            results = self._reduce(relation, reduce, Lazy(messages, lambda x: frame.check_rows(x, "a message")))
        if apply is None:
            return results
        data = self._node_frames[relation.dst].scoped()
        data.update(results)
        return dict(apply(self._node_batch(relation.dst, data)))

    def _to_edges(self, relation: Relation, x: Tensor, side: Side) -> Tensor:
        self._node_frames[getattr(relation, side)].check_rows(x, "a node feature")
        return self._call(ops.to_edges, relation.edges, x, relation.side(side))

    def _to_nodes(self, relation: Relation, messages: Tensor, reduce: str, *, raw: bool) -> Tensor:
        """Raw, a maximum over no edges is -inf, as DGL's kernels leave it unless the graph has no edges at all."""
        self._edge_frame(relation.name).check_rows(messages, "the message")
        reduced = self._call(ops.to_nodes, relation.edges, self._built_in(messages), relation.side("dst"), reduce)
        if not (raw and reduce in ("max", "min") and relation.edges.num_edges > 0):
            return reduced
        empty = per_node(self._ids(ops.degree, relation, "dst") == 0, reduced)
        return reduced.masked_fill(empty, torch.inf if reduce == "min" else -torch.inf)

    def _messages(self, relation: Relation, func: Any) -> Mapping[str, Tensor]:
        src = Lazy(self._node_frames[relation.src], lambda x: self._to_edges(relation, x, "src"))
        dst = Lazy(self._node_frames[relation.dst], lambda x: self._to_edges(relation, x, "dst"))
        data = self._edge_frame(relation.name).scoped()
        if not hasattr(func, "out_field"):
            fields = {"canonical_etype": relation.name, "edges": lambda: self.all_edges("all", etype=relation.name)}
            return func(Batch(_size=relation.edges.num_edges, src=src, dst=dst, data=data, **fields))
        frames = {"u": src, "v": dst, "e": data}
        if hasattr(func, "in_field"):
            copied = frames[func.name[-1]][func.in_field]
            return {func.out_field: copied if func.name[-1] == "e" else self._built_in(copied)}
        left, op, right = func.name.split("_")
        operands = frames[left][func.lhs_field], frames[right][func.rhs_field]
        return {func.out_field: combine(op, *map(self._built_in, operands))}


def _is_extreme(reducer: Any) -> bool:
    return getattr(reducer, "name", None) in ("max", "min")


def edge_softmax(graph: Any, logits: Tensor, eids: Any = ALL, norm_by: Side = "dst") -> Tensor:
    """Softmax over the edges that share an endpoint, as DGL's function of that name. It needs no DGL."""
    if not issubclass(type(graph), Interface):
        from dgl.ops import edge_softmax as dgl_softmax

        return dgl_softmax(graph, logits, eids, norm_by)
    graph._whole(eids)
    if norm_by not in ("src", "dst"):
        raise ValueError(f"norm_by must be 'src' or 'dst', not {norm_by!r}")
    relation = graph._relation()
    graph.edata.check_rows(logits, "edge_softmax's input")
    return graph._call(ops.edge_softmax, relation.edges, graph._built_in(logits), relation.side(norm_by))
