"""Shows capture the whole graph: its sizes, and its answers to what the model asks."""

import sys
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor, fx

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.problems import Problem
from gnnopt.capture.recorder import LOCK
from gnnopt.capture.tracer import Tracer
from gnnopt.compat.modules import passed_by_checkpoint
from gnnopt.compat.state import without_dispatch_modes
from gnnopt.frontends import FrontEnds
from gnnopt.graph.dgl_graphs import Topology
from gnnopt.graph.kinds import topology_of
from gnnopt.ir.derived import Recipes
from gnnopt.ir.info import NodeInfo, info, set_info
from gnnopt.ir.program import Node, Program
from gnnopt.ir.recipe import Recipe, Source
from gnnopt.plan.terms import CALL
from gnnopt.sharding.derived import SharedRecipes, operands_of, steps_of
from gnnopt.sharding.holders import ShardedDGLGraph, ShardedGraph, ShardedIndex
from gnnopt.sharding.inputs import ShardedCall
from gnnopt.sharding.localise import localise


@dataclass(frozen=True)
class Checkpointed(Problem):
    reason: str = "a checkpoint cannot span ranks"


class Questions(SharedRecipes):
    """The recipes of the whole graph's program. A small program over this rank's rows answers each."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._fake_mode, self._where = tracer.recorder.fake_mode, tracer.where
        self._infos: dict[Recipe, NodeInfo] = {}

    def _recipe(self, node: Node, known: dict[Node, Recipe | None]) -> Recipe | None:
        if found := super()._recipe(node, known):
            self._infos[found] = info(node)
        return found

    def source(self, wanted: Recipe) -> Source:
        """A question that the model asks is no node of its program."""
        for step in steps_of(wanted):
            self._infos.setdefault(step, NodeInfo(None, self._where()))
        return super().source(wanted)

    def compute(self, wanted: Recipe, leaves: dict[int, Any], call: ShardedCall) -> Any:
        graph, nodes = fx.Graph(), dict[Recipe, Node]()
        for step in steps_of(wanted):
            is_leaf = step.target is None
            node = graph.placeholder("leaf") if is_leaf else graph.call_function(step.target, *operands_of(step, nodes))
            set_info(node, self._infos[step])
            nodes[step] = node
        with LOCK, without_dispatch_modes():
            placement = localise(list(nodes.values()), self._fake_mode, call)
            source = placement.source_of(placement.placed[nodes[wanted]].node)
        assert source is not None
        return source(call)


def _whole_shape(call: ShardedCall, x: Tensor, name: str) -> Any:
    return x.shape if isinstance(x, ShardedIndex) else call.whole_shape(x, name)


def checkpoint(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands in for torch's. The front end takes its calls."""
    raise AssertionError


class ShardedFrontEnds(FrontEnds):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._checkpoints: list[Problem] = []
        self.disguises = {ShardedIndex: Tensor}
        if dgl := sys.modules.get("dgl"):
            self.disguises[ShardedDGLGraph] = dgl.DGLGraph

    @staticmethod
    def topology_of(graph: Any) -> Topology:
        if isinstance(graph, ShardedGraph):
            return Topology(graph._schema.counts, [graph._part])
        return topology_of(graph)

    def follow_function(self, module: str, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if (module, name) != (__name__, checkpoint.__name__):
            return super().follow_function(module, name, args, kwargs)
        self._checkpoints.append(Checkpointed(where=self.tracer.where()))
        return self.tracer.call(*args, **passed_by_checkpoint(kwargs))

    def finish(self, program: Program) -> list[Problem]:
        return super().finish(program) + self._checkpoints

    def recipes(self) -> Recipes:
        return Questions(self.tracer)

    def shape_of(self, ref: Ref, *, is_fixed: bool) -> Ref:
        reader = self.tracer.reader
        call: Any = reader.call
        call.names[id(ref.value)] = name = ref.path or "an argument"
        if is_fixed:
            return super().shape_of(ref, is_fixed=True)
        return reader.read("{1}({2}, {0}, {3})", ref, _whole_shape, CALL, name, path=f"the shape of {ref.path}")
