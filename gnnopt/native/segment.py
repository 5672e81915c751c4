"""A run of operators as one differentiable function, whose forward and backward pass are each one call of the machine.

What backward needs stays in the machine's memory. Results are copied out, so the caller may do anything with them.
Whatever the machine cannot do, such as a second derivative or explaining a bad id, the same operators do in torch.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.compat.state import keeps_graph, without_autocast, without_transforms
from gnnopt.compat.tensors import is_plain, version_of
from gnnopt.graph.structure import Structure
from gnnopt.ir.runner import Runner
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.log import logger
from gnnopt.native import steps
from gnnopt.native import tensors as T
from gnnopt.native.assembly import needed
from gnnopt.native.calls import Built, Held, words_of
from gnnopt.native.graphs import Graph
from gnnopt.native.steps import Step, Var

_VIEWS = ("arrange", "reshape", "slice", "expand")
_KIND = operator.attrgetter("dtype", "requires_grad", "is_cpu", "ndim")


class Lowered(NamedTuple):
    """Its operands are tensors, then numbers, then graphs."""

    tensors: list[Var]
    numbers: list[Var]
    graphs: list[Graph]
    results: list[Var]
    checks: list[Var]
    updates: dict[int, Var]
    """By the place of the tensor that is written."""
    overwritten: list[int]
    """The tensors that this program writes, here or later."""
    counted: list[int]
    """Those of the updates that autograd takes for edits."""
    generator: tuple[Var, Var] | None


class _Backward(NamedTuple):
    built: Built
    gradients: list[Var]
    places: list[int]
    """Of each among the tensors that need one."""


@dataclass
class _Call:
    operands: Sequence[Any]
    versions: list[int]
    generator: Tensor | None
    held: Held


class Segment:
    def __init__(self, toolchain: Toolchain, lowered: Lowered, operators: Runner, operands: Sequence[Any]) -> None:
        self._toolchain, self.lowered, self.operators = toolchain, lowered, operators
        self.runs = 0
        self.is_off = False
        """Whether torch's operators serve its calls better."""
        self._counts = len(lowered.tensors), len(lowered.tensors) + len(lowered.numbers)
        self._kinds = self._kinds_of(operands)
        self.varying = [i for i, x in enumerate(lowered.tensors) if x.origin]
        self._constant = [i for i, y in enumerate(lowered.results) if not y.origin]
        self._ends = [
            x for graph in lowered.graphs for end in graph.ends.values() for x in (end.ids, end.count, end.home)
        ]
        self._last = Step("").serial
        self._seeds = [y.origin and steps.given(y.dtype, y.rank) for y in lowered.results]
        whole = tuple(seed is not None for seed in self._seeds)
        gradients = self._gradients(whole)
        self._saved, self._reread = self._crossing([*filter(None, gradients)])
        self._old = [T.kept(lowered.tensors[i]) for i in lowered.overwritten] if any(whole) else []
        written = [*lowered.updates.values(), *(lowered.generator or ())[1:]]
        outputs = [*map(T.kept, self._saved), *self._old, *lowered.results, *map(T.kept, written)]
        given = [*lowered.tensors, *(lowered.generator or ())[:1], *lowered.numbers, *self._ends]
        self._forward = Built(toolchain, [], given, outputs, lowered.checks)
        self._backwards = {whole: self._backward(whole, gradients)} if any(whole) else {}

    # Making the backward pass

    def _gradients(self, present: Sequence[bool]) -> list[Var | None]:
        seeds = [(y, g) for y, g, flag in zip(self.lowered.results, self._seeds, present, strict=True) if flag and g]
        return steps.gradients(seeds, [self.lowered.tensors[i] for i in self.varying], T.accumulated)

    def _crossing(self, gradients: Sequence[Var]) -> tuple[list[Var], list[int]]:
        """The values of the forward pass that they need, and the tensors. A view of a tensor is taken again."""
        places = {x.step: i for i, x in enumerate(self.lowered.tensors)}
        again = {x.step for x in (*self.lowered.tensors, *self._ends)}
        for step in needed(gradients):
            if (
                step.serial > self._last
                or step.name == "constant"
                or (step.name in _VIEWS and step.operands[0].step in again)
            ):
                again.add(step)
        known = {x.key: x for step in again for x in step.operands if x.step not in again}
        known |= {x.key: x for x in gradients if x.step not in again}
        run = needed(gradients, known)
        read = {x.key for x in gradients} | {x.key for step in run for x in step.operands}
        saved = sorted((x for key, x in known.items() if key in read), key=lambda x: (x.step.serial, x.position))
        return saved, [places[step] for step in run if step in places]

    def _backward(self, present: Sequence[bool], gradients: Sequence[Var | None]) -> _Backward | None:
        found = [x for x in gradients if x]
        saved, reread = self._crossing(found)
        if not ({x.key for x in saved} <= {x.key for x in self._saved} and set(reread) <= set(self._reread)):
            return None
        seeds = [g for g, flag in zip(self._seeds, present, strict=True) if flag and g]
        given = [*(self.lowered.tensors[i] for i in self._reread), *seeds, *self._ends]
        return _Backward(
            Built(self._toolchain, self._saved, given, found), found, [i for i, x in enumerate(gradients) if x]
        )

    # Running

    def _kinds_of(self, operands: Sequence[Any]) -> Any:
        tensors, numbers = self._counts
        others = [*map(type, operands)], [len(graph.counts) for graph in operands[numbers:]]
        return (
            torch.is_grad_enabled(),
            others,
            [*map(_KIND, operands[:tensors])],
            [*map(Tensor.is_neg, operands[:tensors])],
        )

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if self.is_off or self._kinds_of(operands) != self._kinds:
            return self.operators(operands)
        lowered, (tensors, numbers) = self.lowered, self._counts
        targets = [operands[i] for i in lowered.updates]
        state = torch.get_rng_state() if lowered.generator else None
        words = words_of(operands[:tensors] if state is None else [*operands[:tensors], state.view(torch.int64)])
        held = self._forward([*words, *operands[tensors:numbers], *self._graph_words(operands)])
        if held is None:
            results = self.operators(operands)
            logger.info("the machine refused what torch's operators take, and they take its place")
            self.is_off = True
            return results
        # If another thread has drawn meanwhile, these numbers are no longer ours.
        if not all(map(Tensor.is_contiguous, targets)) or (
            state is not None and not state.equal(torch.get_rng_state())
        ):
            return self.operators(operands)
        self.runs += 1
        targets += [] if state is None else [torch.empty_like(state)]
        results = held.copied(len(self._saved) + len(self._old), lowered.results, targets)
        if lowered.counted:
            torch.autograd.graph.increment_version([operands[i] for i in lowered.counted])
        if state is not None:
            torch.set_rng_state(targets[-1])
        if self._backwards:
            call = _Call(operands, [*map(_version, operands[:tensors])], state, held)
            results = _Function.apply(self, call, results, *[operands[i] for i in self.varying])
        return [y.item() if x.is_number else y for x, y in zip(lowered.results, results, strict=True)]

    def _graph_words(self, operands: Sequence[Any]) -> list[int]:
        graphs: Sequence[Structure] = operands[self._counts[1] :]
        return [word for graph in graphs for word in self._forward.words_of_graph(graph)]

    def backward(self, call: _Call, reread: Sequence[Tensor], incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        present, seeds = tuple([g is not None for g in incoming]), [g for g in incoming if g is not None]
        found: list[Tensor | None] = [None] * len(self.varying)
        if not seeds:
            return found
        if present not in self._backwards:
            self._backwards[present] = self._backward(present, self._gradients(present))
        backward, tensors = self._backwards[present], [*reread, *seeds]
        if torch.is_grad_enabled() or not all(is_plain(g) and g.layout is torch.strided for g in seeds) or not backward:
            self.is_off = True
            return self._in_torch(call, incoming)
        is_same = [(x.dtype, x.ndim) for x in reread] == [self._kinds[2][i][::3] for i in self._reread]
        words = [*words_of([x.resolve_neg() for x in tensors]), *self._graph_words(call.operands)]
        if not is_same or (held := backward.built(words, call.held, not keeps_graph())) is None:
            return self._in_torch(call, incoming)
        for place, gradient in zip(backward.places, held.copied(0, backward.gradients), strict=True):
            found[place] = gradient
        return found

    def _in_torch(self, call: _Call, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The forward pass again, without its effects."""
        operands, is_differentiated = list(call.operands), torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast(), without_transforms(), torch.random.fork_rng([]):
            old = dict(
                zip(
                    self.lowered.overwritten, call.held.copied(len(self._saved), self._old, consumes=False), strict=True
                )
            )
            for i, version in enumerate(call.versions):
                if i not in old and _version(operands[i]) != version:
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified by an inplace "
                        "operation: this backward pass needs all of the model's inputs and weights as they were"
                    )
                # Each has a node of its own, since one may have been computed from another.
                operands[i] = (
                    old[i].requires_grad_(i in self.varying).clone() if i in old else operands[i].view_as(operands[i])
                )
            if call.generator is not None:
                torch.set_rng_state(call.generator)
            pairs = [
                (y, g)
                for y, g in zip(self.operators(operands), incoming, strict=True)
                if g is not None and y.requires_grad
            ]
        leaves = [operands[i] for i in self.varying]
        return [
            *torch.autograd.grad(
                [y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True, create_graph=is_differentiated
            )
        ]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else version_of(x)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: Segment, call: _Call, results: list[Tensor], *varying: Tensor) -> tuple[Tensor, ...]:
        ctx.segment, ctx.call = segment, call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[call.operands[i] for i in segment._reread])
        ctx.mark_non_differentiable(*[results[i] for i in segment._constant])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        reread, call = ctx.saved_tensors, ctx.call
        if not keeps_graph():
            ctx.call = None
        return None, None, None, *ctx.segment.backward(call, reread, incoming)
