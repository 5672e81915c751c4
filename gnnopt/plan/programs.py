"""A plan's tensor work, and the one loop that chooses a variant of it, runs that, and undoes a run that stops."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from gnnopt.compat.state import has_saved_tensor_hooks, without_autocast
from gnnopt.compat.tensors import is_shared
from gnnopt.graph.allocation import copy_of
from gnnopt.ir.ops import Unsuited
from gnnopt.ir.recipe import Source
from gnnopt.ir.runner import Runner
from gnnopt.ir.splines import NoTable
from gnnopt.plan.terms import CALL, Call, Printer, Term, calling

Variant = Literal["usual", "large", "untabled", "in_order", "captured"]
"""A large graph's products run on subgraphs. "untabled" computes what the first two look up in tables. "in_order" has
no work moved, and "captured" has no kernels."""


class Input(NamedTuple):
    source: Source | None
    """None if it is not used."""
    is_volatile: bool = False
    """Whether an operator updates it on the way."""
    may_be_edited: bool = False
    """Whether eager does not keep it for backward, so that the caller may edit it after the call."""


@dataclass(eq=False)
class Routine:
    """One variant, ready to run."""

    sources: Sequence[Input]
    run: Runner
    may_stop: bool
    generators: Sequence[torch.device]
    """The devices on which it draws random numbers."""
    carried: Sequence[int] = ()
    """The slots of the tensors that earlier plans of the call made."""
    native: Any = field(default=None, init=False)
    """If set, it takes the place of `run` on the inputs that it `suits`."""

    @functools.cached_property
    def _fetch(self) -> Callable[..., list[Any]]:
        terms = (x if x is None or type(x) is Term else calling(x, CALL) for x, *_ in self.sources)
        return (printer := Printer()).function([f"return [{', '.join(map(printer.spell, terms))}]"])

    @functools.cached_property
    def _are_kept(self) -> list[dict[int, bool | None]]:
        """For each input that may be edited: whether `run` keeps it for backward, once that is known. Then `native`."""
        return [{i: None for i, x in enumerate(self.sources) if x.may_be_edited and x.source} for _ in range(2)]

    def inputs(self, call: Call) -> list[Any]:
        inputs = self._fetch(call, call.values)
        # Ids that an earlier plan made are a new tensor at each call, and would take their cache with them.
        if self.carried:
            ids = (id(call.values[slot]) for slot in self.carried)
            self._recent = [call.memo[x][1] for x in ids if x in call.memo]
        call.memo.clear()
        return inputs

    def run_protected(self, inputs: list[Any]) -> Sequence[Any]:
        """After the call, the caller may edit an input that eager's backward would not need. Ours gets a copy.

        A leaf that needs a gradient cannot be edited, which spares parameters.
        """
        is_native = self.native is not None and self.native.suits(inputs)
        unknown, are_kept = [], self._are_kept[is_native]
        for i, is_kept in are_kept.items():
            if is_kept is not False and not (inputs[i].requires_grad and inputs[i].is_leaf):
                inputs[i] = copy_of(inputs[i])
                unknown += [i] * (is_kept is None)
        outputs = (self.native if is_native else self.run)(inputs)
        for i in unknown if unknown and not has_saved_tensor_hooks() else ():
            are_kept[i] = is_shared(inputs[i])
        return outputs

    def snapshot(self, inputs: list[Any]) -> Callable[[], None]:
        """Returns what takes back the effects of a run."""
        copies = [(x, x.clone()) for x, source in zip(inputs, self.sources, strict=True) if source.is_volatile]
        generators = [
            torch.cuda.default_generators[x.index] if x.type == "cuda" else torch.default_generator
            for x in self.generators
        ]
        states = [generator.get_state() for generator in generators]

        def undo() -> None:
            for buffer, before in copies:
                buffer.data.copy_(before)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

        return undo


Run = Callable[[Any, list[Any]], Sequence[Any]]
"""Runs a routine on its inputs."""


class Programs(ABC):
    edge_counts: Sequence[Source] = ()
    """Of each graph that is used."""
    need_edges: Sequence[int] = ()
    """The positions among them of those on which work has moved to nodes, which assumes that some edge exists."""
    most_edges: float = math.inf
    """Beyond this, a graph is large."""

    @abstractmethod
    def variant(self, name: Variant, call: Call) -> Routine: ...

    def choose(self, call: Call) -> Variant:
        if not (counts := [count(call) for count in self.edge_counts]):
            return "usual"
        if not (most := max(counts)):
            return "captured"
        if not all(counts[i] for i in self.need_edges):
            return "in_order"
        return "large" if most > self.most_edges else "usual"

    def __call__(self, call: Call, run: Run | None = None) -> Sequence[Any]:
        # A program holds the casts that autocast made during the trace.
        with without_autocast():
            try:
                try:
                    return self.run_variant(self.choose(call), call, run)
                except NoTable:
                    return self.run_variant("untabled", call, run)
            except Unsuited:
                return self.run_variant("in_order", call, run)

    def run_variant(self, name: Variant, call: Call, run: Run | None = None) -> Sequence[Any]:
        inputs = (routine := self.variant(name, call)).inputs(call)
        undo = routine.snapshot(inputs) if routine.may_stop else None
        try:
            return run(routine, inputs) if run else routine.run_protected(inputs)
        except Exception:
            if undo:
                undo()
            raise
