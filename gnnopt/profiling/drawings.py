"""The program as captured and after each pass, laid out for drawing: one operator a row, with arcs for the data."""

import dataclasses
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, is_tensor, op_name, shape
from gnnopt.ir.region import FREE, Region, keep_everything
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.ir.values import Op
from gnnopt.plan.terms import Call
from gnnopt.profiling.explain import Reporter
from gnnopt.runtime.executable import Executable
from gnnopt.switches import PASSES


@dataclass(frozen=True)
class DrawnOperator:
    name: str
    rows: str
    """edge, node or none"""
    shape: str
    where: str
    inputs: tuple[int, ...] = ()
    """Positions in the drawing."""
    heads: int = 0
    """For a region, how many of the operators that follow are inside it."""
    is_changed: bool = False

    @property
    def key(self) -> tuple[str, ...]:
        return self.name, self.shape, self.where


class PassDrawing(NamedTuple):
    name: str
    before: list[DrawnOperator]
    after: list[DrawnOperator]


class DrawingReporter(Reporter):
    """Also draws the passes of each compiled part."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.parts: list[list[PassDrawing]] = []
        self._seen: set[Executable] = set()

    def execute(self, executable: Executable, call: Call) -> Any:
        if executable not in self._seen and executable.choose(call) == "usual":
            self._seen.add(executable)
            if executable.trace.program.graphs and not executable.trace.exact:
                self.parts.append(_pass_drawings(executable, call))
        return super().execute(executable, call)


def _pass_drawings(executable: Executable, call: Call) -> list[PassDrawing]:
    """Most stages do nothing to most programs, and are then left out."""
    drawings: list[tuple[str, list[DrawnOperator]]] = []
    executable.optimise(
        executable.passes, call, observe=lambda name, program: drawings.append((name, _Drawing(program).operators))
    )
    return [
        PassDrawing(name, _marked(before, after), _marked(after, before))
        for (_, before), (name, after) in itertools.pairwise(drawings)
        if name in PASSES or before != after
    ]


def _marked(operators: list[DrawnOperator], others: list[DrawnOperator]) -> list[DrawnOperator]:
    """Marks those that `others` lacks."""
    left, marked = Counter(x.key for x in others), []
    for x in operators:
        marked.append(dataclasses.replace(x, is_changed=left[x.key] <= 0))
        left[x.key] -= 1
    return marked


class _Drawing:
    """Parameters, sizes and graphs are left out."""

    def __init__(self, program: Program) -> None:
        self.operators: list[DrawnOperator] = []
        self._visit(program, {})

    def _add(self, name: str, domain: Domain, row: Sequence[Any], where: str, inputs: Iterable[int | None]) -> int:
        rows = {Domain.NONE: "none", Domain.EDGE: "edge"}.get(domain, "node")
        sizes = [rows[0].upper()] * (rows != "none") + [str(size) if isinstance(size, int) else "?" for size in row]
        places = tuple(sorted({place for place in inputs if isinstance(place, int)}))
        self.operators.append(DrawnOperator(name, rows, " x ".join(sizes), where, places))
        return len(self.operators) - 1

    def _visit(self, program: Program, places: dict[Node, Any]) -> None:
        def add(node: Node, name: str, inputs: Iterable[int | None]) -> int:
            domain, sizes = program.domain(node), shape(node) if is_tensor(node) else ()
            return self._add(name, domain, sizes[domain is not Domain.NONE :], info(node).where, inputs)

        for node in program.graph.nodes:
            if node.op != "call_function":
                continue
            # An input is drawn just above its first use.
            for x in node.all_input_nodes:
                if x not in places and x.op == "placeholder" and program.rows(x):
                    places[x] = add(x, "input", ())
            if isinstance(node.target, Region | SubgraphLoop):
                places[node] = self._group(node, [places.get(x) for x in node.args])
            elif calls(node, operator.getitem) and isinstance(places.get(node.args[0]), list):
                places[node] = places[node.args[0]][node.args[1]]
            elif is_tensor(node) or isinstance(info(node).value, tuple | list):
                places[node] = add(node, op_name(node), map(places.get, node.all_input_nodes))

    def _group(self, call: Node, operands: list[int | None]) -> list[int | None]:
        """Draws a box with its contents, and returns the places of its results."""
        work, head = call.target, len(self.operators)
        self.operators.append(DrawnOperator("", "none", "", ""))
        if isinstance(work, SubgraphLoop):
            title, body = "run on one subgraph at a time", work.program.graph
            places: dict[Any, Any] = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
            self._visit(work.program, places)
            results: Any = body.output_node().args[0]
        else:
            title = f"fused region; backward {'stores' if work.policy is keep_everything else 'recomputes'} its values"
            places, results = dict(zip(work.inputs, operands[1:], strict=True)), work.outputs
            for x in V.walk(results):
                if x.op in FREE - {Op.GATHER}:
                    places[x] = places[x.args[0]] if x.args else None
                elif x not in places:
                    places[x] = self._add(x.op.value, x.domain, x.shape, "", [places[y] for y in x.args])
        inside = len(self.operators) - head - 1
        self.operators[head] = DrawnOperator(title, "none", "", info(call).where, heads=inside)
        return [places.get(x) for x in results]
