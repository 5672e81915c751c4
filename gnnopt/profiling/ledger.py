"""Credits the compiler's work, and its cost, to the model's layers.

A layer is a module that passes messages, itself or through a child. What its other children do is its work too, and so
is what a library does inside it, as PyG's aggregations do. The model itself has the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from gnnopt.capture.location import Caller
from gnnopt.compat.tensors import pytree
from gnnopt.ir import ops
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, value
from gnnopt.ir.region import Region
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.profiling import work
from gnnopt.profiling.report import Report
from gnnopt.profiling.results import Cost
from gnnopt.profiling.screen import MODEL, LayerSummary
from gnnopt.profiling.sections import short
from gnnopt.profiling.work import Work
from gnnopt.runtime.executable import Runnable

_SUMMARIES = {
    RewriteKind.HOISTED: "moved work from edges to nodes",
    RewriteKind.NARROWED: "narrowed the messages",
    RewriteKind.RELATIONS_ROLLED: "rolled the loop over relations into one sum",
    RewriteKind.TYPED_PAIRS: "multiplied each pair of type and node once",
    RewriteKind.USED_ROWS: "skipped rows that are not used",
    RewriteKind.PADDING_SKIPPED: "skipped padding",
    RewriteKind.UNROLLED: "wrote out small contractions",
    RewriteKind.BATCH_NORM_SPLIT: "split batch norm so that it fuses",
    RewriteKind.SLICES_JOINED: "joined slices",
    RewriteKind.SUBGRAPHS: "ran the work on edges one subgraph at a time",
    RewriteKind.QUANTISED: "computed in integers",
}
"""For the rewrites that a user would care about."""
_FUSED, _FUSED_OTHER = "fused message passing into kernels", "fused dense work"
_RECOMPUTED = "left edge values for backward to recompute"


class Ledger:
    def __init__(self, model: Any) -> None:
        root = getattr(model, "__self__", model)
        modules = root.named_modules() if isinstance(root, nn.Module) else ()
        self._names = {id(vars(module)): name for name, module in modules if name}
        self._root = Caller(
            id(vars(root)) if isinstance(root, nn.Module) else 0, getattr(root, "__name__", type(root).__name__), False
        )
        self._passing: dict[tuple[Caller, ...], str] = {}
        """The line at which each stack of modules passes messages."""
        self._lines: dict[int, str] = {}
        """The same for each layer; empty for one that leaves it to its children."""
        self._problems: dict[tuple[Any, ...], tuple[str, str, bool]] = {}
        self._steps: list[tuple[Work, float]] = []
        self._done: list[tuple[str, str]] = []
        self._edge_bytes: list[tuple[str, int]] = []
        self._why_no_kernels = ""
        self.fused_multiply_adds = 0.0

    def note_program(self, captured: Program) -> None:
        for node in captured.graph.nodes:
            if calls(node, *ops.GRAPH_OPS) and not value(node.args[0]).is_table:
                self._note_layer(info(node).where)

    def _note_layer(self, where: str) -> None:
        self._passing[_modules(where)] = where

    def _find_layers(self) -> None:
        own = {stack[-1].key for stack in self._passing if stack}
        for stack, where in self._passing.items():
            while stack and stack[-1].is_internal and any(x.key in own for x in stack[:-1]):
                stack = stack[:-1]
            *outer, layer = stack or (self._root,)
            self._lines[layer.key] = where
            for module in outer:
                self._lines.setdefault(module.key, "")

    def note_problem(self, where: str, reason: str, *, is_loss: bool) -> None:
        """`is_loss` says that message passing runs eagerly."""
        if ":" not in where:
            self._why_no_kernels = reason
            return
        if is_loss:
            self._note_layer(where)
        key = where, _modules(where), reason
        self._problems[key] = where, reason, is_loss or (key in self._problems and self._problems[key][2])

    def note_step(self, runnable: Runnable, node: Node, args: Any, result: Any, subgraphs: float) -> None:
        step = work.describe(runnable, node)
        cost = work.counted_cost(node, step, args, result)
        self._steps.append((step, cost * (subgraphs or 1)))
        if step.kind == "kernel":
            self.fused_multiply_adds += work.multiply_adds(node, args[0]) * (subgraphs or 1)
            self._done += [(step.where, _FUSED if work.passes_messages(node) else _FUSED_OTHER)]
        elif isinstance(node.target, Region) and not runnable.refusals:
            self.note_problem(
                step.where, self._why_no_kernels or "the reference back end has no kernels", is_loss=False
            )
        is_group = isinstance(node.target, Region | SubgraphLoop)
        if not subgraphs and (cost or is_group):
            ends = {x.args[1]: x for x in node.users} if is_group else {0: node}
            for i, x in enumerate(pytree.tree_leaves(result)):
                if isinstance(x, Tensor) and i in ends and work.is_on_edges(runnable.program, ends[i]):
                    self._edge_bytes.append((step.where, x.nbytes))

    def _layer(self, where: str) -> Caller:
        found = next((x for x in reversed(_modules(where)) if x.key in self._lines), self._root)
        return self._root if found.key == self._root.key else found._replace(is_internal=False)

    def _name(self, layer: Caller) -> str:
        return MODEL if layer is self._root else self._names.get(layer.key, layer.kind)

    def _by_layer(self, items: Iterable[tuple[str, Any]]) -> dict[Caller, list[Any]]:
        found = defaultdict(list)
        for where, item in items:
            found[self._layer(where)].append(item)
        return found

    def summaries(self, report: Report) -> list[LayerSummary]:
        self._find_layers()
        notes = [(x.where, _SUMMARIES[x.kind]) for x in report.rewrites if x.kind in _SUMMARIES]
        notes += [(x.where, _RECOMPUTED) for x in report.recomputed if x.domain is Domain.EDGE]
        order = [*_SUMMARIES.values(), _FUSED, _FUSED_OTHER, _RECOMPUTED]
        done, edge_bytes = self._by_layer(notes + self._done), self._by_layer(self._edge_bytes)
        steps = self._by_layer((step.where, (step, cost)) for step, cost in self._steps)
        problems = self._by_layer((problem[0], problem) for problem in self._problems.values())
        total, summaries = sum(cost for _, cost in self._steps) or 1, []
        for layer in dict.fromkeys([*map(self._layer, self._passing.values()), *steps, *problems]):
            costs, lines = Counter[str](), defaultdict[str, Any](Counter)
            for step, cost in steps[layer]:
                costs[step.what] += cost
                lines[step.what][step.where] += cost
            costliest = max(+costs, key=costs.__getitem__, default="")
            status = "partly compiled" if problems[layer] else "compiled"
            if any(is_loss for *_, is_loss in problems[layer]) and _FUSED not in done[layer]:
                status = "not compiled"
            summaries.append(
                LayerSummary(
                    self._name(layer),
                    layer.kind,
                    str(self._lines.get(layer.key, "")),
                    status,
                    tuple(sorted(set(done[layer]), key=order.index)),
                    tuple(dict.fromkeys(f"{short(where)}: {reason}" for where, reason, _ in problems[layer])),
                    sum(edge_bytes[layer]),
                    costliest,
                    str(lines[costliest].most_common(1)[0][0]) if costliest else "",
                    costs.total() / total,
                )
            )
        return sorted(summaries, key=lambda x: x.name == MODEL)

    def costs(self, times: Mapping[Any, float], seconds: float) -> list[Cost]:
        """From a stopwatch's times, scaled to a step of `seconds`."""
        found, scale = defaultdict[tuple[str, ...], float](float), seconds / sum(times.values())
        for key, time in times.items():
            step = key if isinstance(key, Work) else work.describe(*key)
            layer = self._name(self._layer(step.where)) if step.where else ""
            found[step.kind, layer, step.what, str(step.where)] += time * scale
        costs = [Cost(kind, layer, what, where, time) for (kind, layer, what, where), time in found.items()]
        return sorted(costs, key=lambda x: -x.seconds)


def _modules(where: str) -> tuple[Caller, ...]:
    return getattr(where, "modules", ())
