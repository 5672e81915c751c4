"""A potential as a function of a cluster whose outer atoms are ghosts: they shape the others' energy, and add none.

    energy = out(h).sum()    ->    energy = (out(h) * weights).sum()

Its own forces are then the gradient of that part. A sum by `batch` gets a second group, which takes the ghosts.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from gnnopt.deploy.loading import Loaded
from gnnopt.deploy.potential import RESULTS, Potential, path_of
from gnnopt.graph.structure import SIDES, Side
from gnnopt.ir import ops
from gnnopt.ir.program import Node
from gnnopt.kernels.glue import Differentiable
from gnnopt.library.arguments import Array
from gnnopt.library.program import NoCForm, Program, Whole
from gnnopt.library.widths import known_shapes
from gnnopt.native import graphs, maps, steps
from gnnopt.native import tensors as T
from gnnopt.native.graphs import End, Graph
from gnnopt.native.maps import cast, computed
from gnnopt.native.rules import reductions
from gnnopt.native.steps import Var

aten = torch.ops.aten

_ATOMS, _EDGES = "atoms", "edges"
_BOX = 1000.0
"""The side of the cell that a model is shown. No edge crosses it."""


class Partial(Program):
    def __init__(self, loaded: Loaded, potential: Potential) -> None:
        self.potential = potential = potential.with_arguments(loaded.tensors())
        self._quantities = {tuple(filter(None, path_of(name))): x for name, x in potential.arguments.items()}
        kinds: dict[str, Any] = {"species": (torch.int64, [_ATOMS]), "positions": (torch.float64, [_ATOMS, 3])}
        kinds |= {"weights": (torch.float64, [_ATOMS]), "pairs": (torch.int64, [2, _EDGES])}
        self.shapes = {steps.given(dtype, len(shape)): shape for dtype, shape in kinds.values()}
        self.species, self.positions, self.weights, self.pairs = self.shapes
        self.batch = T.full([T.size(self.species)], 0, torch.int64)
        super().__init__(loaded)
        self.inputs = [
            Array((name,), x, [None if isinstance(size, str) else size for size in shape])
            for name, (x, shape) in zip(kinds, self.shapes.items(), strict=True)
        ]
        places = potential.results or potential.with_results({x.words[-1]: x for x in self.outputs}).results
        if "forces" not in places:
            raise NoCForm(f"the potential must return its forces, among {', '.join(RESULTS)}")
        energy, forces = ([x.words[-1] for x in self.outputs].index(places[name]) for name in ("energy", "forces"))
        for variant in self.variants:
            y = [cast(variant.outputs[i], torch.float64) for i in (energy, forces)]
            variant.outputs = [T.reshape(y[0], []), T.reshape(y[1], self.positions)]
        self.outputs = [*map(Array, [("energy",), ("forces",)], self.variants[0].outputs, [[], [None, 3]])]

    def supply(self, words: tuple[Any, ...], dtype: torch.dtype, shape: Any, note: str = "") -> Var:
        count, elements, held = T.size(self.species), self.potential.elements or [], self.constants.held
        first, second = (T.select(self.pairs, 0, i) for i in range(2))
        match quantity := self._quantities.get(words):
            case "numbers":
                x = T.take(held(torch.tensor(elements)), self.species)
            case "one_hot":
                x = computed(("eq", T.as_column(self.species, 2), held(torch.arange(len(elements)))))
            case "species" | "positions" | "batch" | "edge_index":
                x = getattr(self, quantity.replace("edge_index", "pairs"))
            case "vectors":
                x = computed(
                    ("sub", T.take(self.positions, second), T.take(self.positions, first)), within=torch.float64
                )
            case "shifts" | "unit_shifts":
                x = T.full([T.size(first), 3], 0, dtype)
            case "cell" | "volume" | "pbc":
                x = held({"cell": torch.eye(3) * _BOX, "volume": torch.tensor(_BOX**3), "pbc": torch.ones(3)}[quantity])
            case "count" | "ptr":
                x = T.packed([0, count] if quantity == "ptr" else [count])
            case _:
                raise NoCForm(f"a KIM model cannot be given {quantity or '.'.join(map(str, words))}")
        return cast(x if x.rank == len(shape or ()) else T.reshape(x, [size or -1 for size in shape or ()]), dtype)

    def lowering(self, kind: type[Whole] = Whole) -> Whole:
        return super().lowering(_Weighted)


class _Weighted(Whole):
    program: Partial

    def _sizes(self, x: Var) -> list[Any]:
        constants = {var: list(tensor.shape) for var, tensor in self.program.constants.tensors.items()}
        return known_shapes(self.program.shapes | constants, [x])[0]

    def _weighted(self, x: Var, axes: Sequence[int]) -> Var:
        weights = self.program.weights
        for axis, size in enumerate(self._sizes(x)):
            if axis in axes and size in (_ATOMS, _EDGES):
                own = weights if size == _ATOMS else T.take(weights, T.select(self.program.pairs, 0, 0))
                x = maps.where(cast(T.arrange(own, [-(i != axis) for i in range(x.rank)]), torch.bool), x, 0)
        return x

    def _pools(self, graph: Graph, side: Side = "dst") -> bool:
        """Whether that end is the batch."""
        step = graph.ends[side].ids.step
        while step.operands and step is not self.program.batch.step:
            step = step.operands[step.name == "require"].step
        return step is self.program.batch.step

    def special(self, node: Node) -> Any:
        args = functools.partial(fx.map_arg, node.args, self.value)
        if node.target in (aten.sum.default, aten.sum.dim_IntList):
            x, *rest = args()
            axes = [x.axis(dim) for dim in rest[0]] if rest and rest[0] else range(x.rank)
            return reductions.total(self._weighted(x, axes), *rest, **node.kwargs)
        if node.target is ops.to_nodes and self._pools((given := args())[0]):
            return self.rules[ops.to_nodes](given[0], self._weighted(given[1], [0]), *given[2:])
        if isinstance(node.target, Differentiable) and self._pools((given := args())[0]):
            return self._pooled(node.target, *given)
        return super().special(node)

    def _pooled(self, function: Any, graph: Graph, *tensors: Var) -> list[Var]:
        groups = End.checked(computed(("eq", self.program.weights, 0), torch.int64, within=torch.float64), 2)
        flags = tuple(x.origin is not None for x in tensors)
        sequence = (function.plan(flags).forward if any(flags) else function).built()[0]
        sides = [side for side in SIDES if self._pools(graph, side)]
        rows = [2 + SIDES.index(side) for side in sides]
        given = [
            T.cat([x, x]) if buffer.rows in rows else x for x, buffer in zip(tensors, sequence.buffers, strict=False)
        ]
        results = graphs.region(function, Graph(graph.ends | dict.fromkeys(sides, groups)), *given)
        return [T.narrow(y, 0, 0, 1) if x.rows in rows else y for y, x in zip(results, sequence.outputs, strict=False)]
