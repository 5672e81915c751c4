"""Lets the interpreter use graphs. Whatever it does to one, or to its features, runs natively on a stand-in.

At the end of a plan the real graph is brought to the stand-in's state, local scope included, so that an opaque call
finds what it would have found in eager.
"""

import contextlib
import operator
import sys
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.interpreter import primitives
from gnnopt.capture.interpreter.objects import Items
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.rebuild import Builder
from gnnopt.capture.interpreter.signals import MISSING, Raised, Unsupported
from gnnopt.capture.tracer import Tracer
from gnnopt.frontends.dgl import features
from gnnopt.frontends.dgl.features import Features
from gnnopt.frontends.dgl.redirects import replacements
from gnnopt.frontends.dgl.stand_in import TABLES, StandIn, SymbolicCount, frame_of, read_topology, stand_in_for
from gnnopt.graph.graph import Count, Graph
from gnnopt.graph.messages import Batch, Lazy
from gnnopt.graph.schema import ByType, View
from gnnopt.plan.terms import Term, calling

_OWN = (StandIn, Features, Lazy, Batch, View, ByType)
_PROTOCOLS = (operator.getitem, operator.setitem, operator.delitem, operator.contains, len, iter, bool)
_PASS_MESSAGES = ("update_all", "multi_update_all", "apply_edges", "apply_nodes")
_BUILT_IN_FIELDS = ("name", "in_field", "lhs_field", "rhs_field", "msg_field", "out_field")
# The parts of DGL that only call torch. The rest hands memory to native code, or reaches into a graph.
_FOLLOWED = (
    "dgl.nn.",
    "dgl.utils.internal",
    "dgl.ops.",
    "dgl.readout",
    "dgl.backend.pytorch.tensor",
    "dgl.function",
    "dgl.base",
)


def call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


@dataclass(eq=False)
class _Link:
    """A stand-in that has a real graph of its own."""

    graph: StandIn
    real: Ref
    topology: Ref | None
    installed: list[Features]
    """What the real graph holds."""
    breaks: int


@dataclass(eq=False)
class _Callback:
    tracer: Tracer
    function: Any

    def __call__(self, *args: Any) -> Any:
        with self.tracer.recorder.suspended():
            result = self.tracer.call(self.function, *args)
            return self.tracer.to_host(dict(self.tracer.pairs(result)) if isinstance(args[0], Batch) else result)


def _frames(graph: StandIn) -> list[Features]:
    return graph._node_frames + graph._edge_frames


def _install(real: Any, nodes: list[Any], edges: list[Any]) -> Any:
    real._node_frames, real._edge_frames = nodes, edges
    return real


def _view(real: Any, steps: tuple[Any, ...]) -> Any:
    for step in steps:
        real = step(real)
    return real.local_var()


def _graph_kinds() -> tuple[type, ...]:
    return StandIn, Graph, getattr(sys.modules.get("dgl"), "DGLGraph", Graph)


class Graphs(FrontEnd):
    modules = ("gnnopt.graph", "gnnopt.frontends.dgl")

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self._replacements = tracer, replacements(tracer.recorder)
        self._links: list[_Link] = []
        self._may_own: dict[type, bool] = {}
        self._scopes: dict[int, Any] = {}
        self._origins: dict[int, tuple[Any, Any, str]] = {}
        """A view by type, and the graph and attribute that gave it."""

    def type_of(self, x: Any) -> type | None:
        return x._kind if isinstance(x, StandIn) else int if type(x) in (Count, SymbolicCount) else None

    def _is_graph(self, x: Any) -> bool:
        real = x.value if isinstance(x, Ref) else x
        kinds = _graph_kinds()
        return issubclass(type(real), kinds) and issubclass(self.tracer.type_of(x), kinds)

    def _owns(self, x: Any) -> bool:
        if (kind := type(x.value if type(x) is Ref else x)) not in self._may_own:
            self._may_own[kind] = issubclass(kind, (*_OWN, *_graph_kinds()))
        if not self._may_own[kind]:
            return id(x) in self._scopes
        return self._is_graph(x) or (issubclass(type(x), _OWN) and self.tracer.outside(x) is None)

    # Calls

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(function) in (Count, SymbolicCount):
            return int(function) if type(function) is Count else function()
        if type(function) is View:
            return self._run(function, args, kwargs)
        if not args or not self._owns(args[0]):
            return MISSING
        x = args[0]
        if function is getattr:
            return self._attribute(x, self.tracer.pin(args[1]), *args[2:])
        if function is primitives.special_method and id(x) in self._scopes:
            return partial(call_method, *args)
        if function is call_method:
            return self._method(x, args[1], args[2:], kwargs)
        if function is len and isinstance(x, Batch):
            return x.batch_size()
        if function is bool and self._is_graph(x):
            return True
        if any(function is known for known in _PROTOCOLS):
            return self._run(function, args, kwargs)
        if function in (setattr, delattr) and not (isinstance(x, Ref) and not self.tracer.pin(args[1]).startswith("_")):
            raise Unsupported("an attribute of the graph is assigned")
        return MISSING

    def _attribute(self, x: Any, name: str, default: Any = MISSING) -> Any:
        tracer = self.tracer
        if name == "__class__":
            return tracer.type_of(x)
        if self._is_graph(x):
            found = tracer.class_attribute(tracer.type_of(x), name)
            function: Any = found.fget if type(found) is property else found
            is_theirs = type(function) is FunctionType and not function.__module__.startswith(("dgl.", "gnnopt."))
            real = x._real if isinstance(x, StandIn) else x
            if not name.startswith("_") and (
                found is MISSING or tracer.reader.expect("{1} in {0}.__dict__", real, name)
            ):
                return MISSING if real is x else tracer.call(getattr, real, name, *[default] * (default is not MISSING))
            if is_theirs:
                return tracer.call(function, x) if type(found) is property else MethodType(function, x)
            if type(found) is FunctionType:
                return partial(call_method, x, name)
            if name.startswith("_"):
                raise Unsupported(f"the graph's {name!r} cannot be captured")
        elif not hasattr(x, name):
            raise Unsupported(f"{name!r} cannot be captured")
        result = self._run(getattr, (x, name), {})
        if isinstance(result, View | ByType):
            self._origins[id(result)] = result, x, name
        return partial(call_method, x, name) if isinstance(result, FunctionType | MethodType) else result

    def _method(self, x: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id(x) in self._scopes:
            # It only swaps the stand-in's features, whatever the exception.
            return getattr(x, name)(*[None] * len(args))
        if self._is_graph(x) and not hasattr(StandIn, name):
            raise Unsupported(f"the graph's {name} needs real data")
        if name in _PASS_MESSAGES:
            args, kwargs = (
                self._functions(args),
                dict(zip(kwargs, self._functions(tuple(kwargs.values())), strict=True)),
            )
        return self._run(call_method, (x, name, *args), kwargs)

    def _functions(self, x: Any) -> Any:
        """The same, with each message or reduce function in a form that native code can use."""
        tracer = self.tracer
        if tracer.is_atom(kind := tracer.type_of(x)):
            return x
        if tracer.call(hasattr, x, "out_field"):
            given = {name: tracer.call(getattr, x, name, None) for name in _BUILT_IN_FIELDS}
            return SimpleNamespace(**{name: y for name, y in tracer.plain(given).items() if y is not None})
        if tracer.call(callable, x):
            return _Callback(tracer, x)
        if issubclass(kind, dict):
            return {key: self._functions(item) for key, item in tracer.pairs(x)}
        return tuple(map(self._functions, tracer.collect(x))) if kind in (tuple, list) else x

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_mapping = bool(args) and isinstance(args[0], Features | Lazy | ByType)

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                result = function(*args, **kwargs)
            except KeyError as error:
                if is_mapping:
                    raise Raised(error.with_traceback(None)) from None
                raise
            if isinstance(result, contextlib.AbstractContextManager):
                self._scopes[id(result)] = result
            if isinstance(result, KeysView | ValuesView | ItemsView):
                return list(result)
            return Items(iter(list(result))) if isinstance(result, Iterator) else result

        if not self.tracer.reader.is_recording:
            raise Unsupported("the rest of the call is not recorded")
        result = self.tracer.run(run, args, kwargs)
        return next((link.real for link in self._links if link.graph is result and link.topology is not None), result)

    def follow_function(self, module: str, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if replacement := self._replacements.get((module, name)):
            return self._run(replacement, args, kwargs)
        if module.startswith("dgl.") and (not module.startswith(_FOLLOWED) or "zerocopy" in name):
            raise Unsupported(f"DGL's {name.rpartition('.')[2]} needs real data")
        return MISSING

    def to_host(self, x: Any) -> Any:
        if isinstance(x, _Callback) or (type(x) is SimpleNamespace and hasattr(x, "out_field")):
            return x
        if type(x) is Count:
            return int(x)
        if not self._owns(x):
            return MISSING
        tracer = self.tracer
        if isinstance(x, Ref):
            link = next((link for link in self._links if tracer.same(x, link.real)), None)
            if link is None:
                graph = stand_in_for(tracer, x, topology := read_topology(tracer, x))
                self._links.append(link := _Link(graph, x, topology, _frames(graph), tracer.breaks))
        elif (link := next((link for link in self._links if link.graph is x), None)) is None:
            return x
        if link.breaks != tracer.breaks:
            self._refresh(link)
        return link.graph

    def _refresh(self, link: _Link) -> None:
        """An opaque call may have changed the graph's edges, or replaced its features."""
        tracer, graph, link.breaks = self.tracer, link.graph, self.tracer.breaks
        topology = read_topology(tracer, link.real)
        frames = [frame_of(tracer, link.real, x, i) for x in TABLES for i in range(len(getattr(graph, x)))]
        is_same = link.topology is None or tracer.reader.expect(
            "{0}.structures == {1}.structures", topology, link.topology
        )
        if not is_same or not all(
            tracer.same(real, own.base) for real, own in zip(frames, link.installed, strict=True)
        ):
            vars(graph).update(vars(stand_in_for(tracer, link.real, topology)))
            link.topology, link.installed = topology, _frames(graph)

    # The end of a plan

    def roots(self) -> list[Any]:
        return [link.graph for link in self._links]

    def settle(self, builder: Builder, live: list[Any]) -> None:
        frames = [x for x in live if isinstance(x, Features)]
        # Copies are made first, since they must not see what is then written to their originals.
        for x in (x for x in frames if not x.is_real):
            builder.once(x, partial(builder.call, features.copy_of, x.base, x.is_empty))
        for x in (x for x in frames if x.writes):
            builder.do(builder.call(features.write, x, dict(x.writes)))
            # What is handed out next, such as a message function's edges, may still read them.
            builder.afterwards += [x.writes.clear] * x.is_real
        for link in (
            link for link in self._links if list(map(id, link.installed)) != list(map(id, _frames(link.graph)))
        ):
            builder.do(builder.call(_install, link.real, *(list(getattr(link.graph, x)) for x in TABLES)))
            link.installed = _frames(link.graph)

    def plan(self, builder: Builder, x: Any) -> Term | None:
        if isinstance(x, Features):
            return builder.plan(x.base)
        if isinstance(x, _Callback):
            return builder.plan(x.function)
        if type(x) is Count:
            return builder.plan(int(x))
        if id(x) in self._origins:
            return builder.call(getattr, *self._origins[id(x)][1:])
        if isinstance(x, Lazy):
            with self.tracer.recorder.active():
                contents = dict(x)
            return builder.plan(contents)
        if not isinstance(x, StandIn):
            return None
        if link := next((link for link in self._links if link.graph is x), None):
            return builder.plan(link.real)

        def make() -> Term:
            frames = (list(getattr(x, table)) for table in TABLES)
            return calling(_install, calling(_view, builder.plan(x._real), x._steps), *map(builder.plan, frames))

        return builder.once(x, make)

    def adopt(self, x: Any, ref: Ref) -> bool:
        if isinstance(x, Features):
            x.become(ref)
        elif isinstance(x, StandIn):
            self._links.append(_Link(x, ref, None, _frames(x), self.tracer.breaks))
        return isinstance(x, Features | StandIn)
