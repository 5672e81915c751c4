"""A graph as the machine's values, and a region as launches of its kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from gnnopt.graph.structure import KEYS, Side, opposite
from gnnopt.kernels.glue import Differentiable
from gnnopt.native import maps
from gnnopt.native import tensors as T
from gnnopt.native.maps import cast, computed
from gnnopt.native.steps import CODES, NoForm, Step, Symbol, Var, constant, of_region, with_origin


@dataclass(eq=False)
class End:
    ids: Var
    """As int32, and known to lie under `count`."""
    count: Var
    home: Var = field(default_factory=lambda: constant(0))
    """The address at which a graph from outside keeps the format for this end."""
    format: Var | None = None

    @classmethod
    def checked(cls, ids: Var, count: T.Size) -> "End":
        if ids.rank != 1 or ids.dtype not in (torch.int32, torch.int64):
            raise NoForm("ids that are no vector of integers")
        return cls(cast(ids, torch.int64).emit("end", T.integer(count), dtype=torch.int32), T.integer(count))


@dataclass(eq=False)
class Graph:
    ends: dict[Side, End]

    def __post_init__(self) -> None:
        self.num_edges = T.size(self.ends["src"].ids)

    @classmethod
    def of(cls, src: Var, dst: Var, num_src: T.Size, num_dst: T.Size) -> "Graph":
        return cls({"src": End.checked(src, num_src), "dst": End.checked(dst, num_dst)})

    def with_keys(self, *keys: tuple[Var, T.Size]) -> "Graph":
        return Graph(self.ends | {side: End.checked(*key) for side, key in zip(KEYS, keys, strict=False)})

    def count(self, side: Side | None) -> Var:
        return self.ends[side].count if side else self.num_edges

    def index(self, side: Side) -> Var:
        return cast(self.ends[side].ids, torch.int64)

    def format(self, side: Side) -> Var:
        end, routines = self.ends[side], [Symbol("edges", name) for name in ("group", "divide")]
        other = self.ends[opposite(side)].ids
        end.format = end.format or end.ids.emit("format", other, end.count, end.home, attributes=routines, rank=0)
        return end.format

    def degree(self, side: Side, dtype: torch.dtype = torch.int64) -> Var:
        return cast(self.format(side).emit("degree", dtype=torch.int64, rank=1), dtype)


def touched(graph: Graph, x: Var, sides: Sequence[Side]) -> Var:
    degrees = [graph.degree(side) for side in sides]
    total = maps.add(*degrees) if degrees[1:] else degrees[0]
    return x.emit("touched", total, attributes=[0]).derived([x], lambda g: [g.emit("touched", total, attributes=[1])])


def region(function: Differentiable, graph: Graph, *tensors: Var) -> list[Var]:
    if not any(flags := tuple(x.origin is not None for x in tensors)):
        outputs = _launched(function, graph, tensors)
    else:
        plan = function.plan(flags)
        results = _launched(plan.forward, graph, tensors)

        @of_region
        def backward(*incoming: Var | None, wanted: Sequence[bool]) -> list[Var | None]:
            present = [x is not None for x in incoming] + [False] * (len(results) - plan.num_outputs)
            derivative, positions = plan.backward(tuple(present), tuple(i for i in plan.wanted if not wanted[i]))
            given = [*(tensors[i] for i in plan.kept), *results[plan.num_outputs :], *filter(None, incoming)]
            found = dict(zip(positions, _launched(derivative, graph, given) if positions else (), strict=True))
            return [cast(found[i], x.dtype) if i in found else None for i, x in enumerate(tensors)]

        outputs = with_origin(results[: plan.num_outputs], tensors, backward)
        outputs = [y if flag else y.detach() for y, flag in zip(outputs, plan.differentiable, strict=False)]
    return [*map(cast, outputs, function.output_types or [y.dtype for y in outputs])]


def _launched(function: Differentiable, graph: Graph, tensors: Sequence[Var]) -> list[Var]:
    """See `Launcher.run`."""
    if (built := function.built()) is None:
        raise NoForm("a region that runs in plain torch")
    (dtype, bipartite, buffers, _, launches, outputs), (driver, *libraries) = built
    counts = [constant(1), graph.num_edges, *(end.count for end in graph.ends.values())]
    if not bipartite:
        is_square = computed(("eq", *counts[2:4]))
        counts[2] = counts[3] = maps.provided(counts[2], is_square, "BAD_SIZE", "the graph must have one set of nodes")
    memory: dict[int, Var] = {}
    for i, (x, buffer) in enumerate(zip(tensors, buffers, strict=False)):
        is_mask = buffer.kind == "mask" and x.dtype == torch.bool
        memory[i] = computed(("sub", 0, x), buffer.dtype) if is_mask else cast(x.detach(), buffer.dtype)
    for launch, kernel in zip(launches, libraries[len(libraries) - len(launches) :], strict=True):
        for i, name, ends in launch.derived:
            if name == "degree":
                memory[i] = graph.degree(ends, dtype)
            else:
                memory[i] = graph.format(ends[0]).emit("listed", graph.ends[ends[1]].ids, rank=1)
        reads = launch.buffers[: len(launch.buffers) - len(launch.writes)]
        routines = Symbol(libraries[0], "routines") if launch.has_products else -1
        words = [Symbol(driver, "run"), Symbol(kernel, "kernel"), routines, int(bool(launch.side)), len(counts)]
        for i in launch.buffers:
            kind, rows, shape = buffers[i][1:]
            if i in reads and memory[i].rank != bool(rows) + len(shape):
                raise NoForm("a kernel's operand of another rank")
            words += CODES.get(kind, 0), 2 + rows if rows else -1, len(shape), *shape
        layout = graph.format(launch.side) if launch.side else counts[0]
        operands = counts[launch.rows], layout, *counts, *(memory[i] for i in reads)
        step = Step("launch", operands, words, len(launch.writes))
        for position, i in enumerate(launch.writes):
            memory[i] = Var(step, position, buffers[i].dtype, bool(buffers[i].rows) + len(buffers[i].shape))
    results = []
    for i, rows, view, other_type in outputs:
        y = memory[i] if view is None else T.reshape(memory[i], [*[counts[rows]] * bool(rows), *view])
        results.append(cast(y, other_type or y.dtype))
    return results
