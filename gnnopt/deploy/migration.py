"""Opens a file of format 1 as a plan. Everything that only that format knew is here."""

from collections.abc import Mapping
from typing import Any

from gnnopt.deploy import binding
from gnnopt.plan import operators
from gnnopt.plan.checks import Checks, Step, Test
from gnnopt.plan.decoding import Decoder
from gnnopt.plan.plan import Writes
from gnnopt.plan.programs import Input, Routine
from gnnopt.plan.syntax import template_of, tree_of
from gnnopt.plan.terms import CALL, Formula, Made, Term, calling

_MODULES = "binding gradients graph hops ids kinds ops padding slices sparse statistics typed"
_RENAMED = {"ids.are_same": "same_ids", "statistics.track": "track_statistics"}


def _named(name: str) -> Any:
    """It named a function by its module."""
    module, _, function = name.partition(".")
    if name == "ops.held":
        return lambda x, is_contiguous: x.contiguous() if is_contiguous else x
    if name == "binding.graph":
        return _graph
    return operators.named(_RENAMED.get(name, function) if module in _MODULES.split() else name)


def _graph(x: Any, may_be_batch: bool) -> Any:
    if (x := binding.graph(x)).batch_size > 1 and not may_be_batch:
        raise binding.Mismatch("is a batch, and the model was exported with a single graph")
    return x


def _checked(template: str) -> str:
    """It held Python text."""
    return template_of(tree_of(template))


def _input(source: Any, needs_gradient: bool, is_copied: bool, is_volatile: bool) -> Input:
    source = source if source is None or type(source) is Term else calling(source, CALL)
    return Input(source and calling(binding.input, source, needs_gradient, is_copied), is_volatile)


class Format1(Decoder):
    def __init__(self, entries: Mapping[str, bytes], kinds: Any, replacements: Mapping[Any, Any]) -> None:
        # A program that took differences about a centre lost digits, and the file has another.
        entries = {name: x for name, x in entries.items() if not name.endswith(".json") or b"ops.centre" not in x}
        super().__init__(entries, kinds, replacements)
        self._device = kinds["device"]()
        self.kinds |= {
            "formula": lambda template, count: Formula(_checked(template), count),
            "input": _input,
            "line": lambda term, slot, answer, name: (
                Step(term, Test.LIKE, answer, name) if slot is None else Step(term, Test.READ, slot, name)
            ),
            "named": _named,
            "output": Made,
            "piecewise": self.kinds["subgraph loop"],
            "read": lambda template, operands: Term(_checked(template), operands),
            "record": lambda name, items, is_tuple: calling(binding.record, name, binding.term_for(items), is_tuple),
            "tensor": lambda *fields: self.tensor(*fields, self._device),
            "updated": lambda given, changes: calling(binding.updated, given, binding.term_for(changes)),
        }

    def document(self, name: str) -> Any:
        if name != "plan.json":
            sources, run, may_stop, draws = super().document(name)
            return Routine(sources, run, may_stop, [self._device] * draws)
        steps, edge_counts, result, _, *settings = super().document("call.json")
        outputs = len(super().document("captured.json")[1].graph.output_node().args[0])
        return Checks(2, steps), Writes(range(outputs), outputs, [], binding.term_for(result)), edge_counts, *settings
