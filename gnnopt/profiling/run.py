"""`gnnopt.profile`: measures a copy of the model eagerly and compiled."""

import math
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gnnopt.compat.tensors import pytree
from gnnopt.errors import hide_fallbacks
from gnnopt.graph.devices import common_device
from gnnopt.profiling import memory
from gnnopt.profiling.explain import Reporter
from gnnopt.profiling.layers import survey
from gnnopt.profiling.report import Report
from gnnopt.profiling.results import Ablation, Cost, Difference, Figures, Run
from gnnopt.profiling.steps import Outcome, TrainingStep, clock, compare, timing
from gnnopt.profiling.stopwatch import Stopwatch
from gnnopt.profiling.tables import as_text
from gnnopt.runtime.module import compile, options_of
from gnnopt.runtime.spare import Copier, generators_restored
from gnnopt.switches import PASSES

ROUNDS = 5
BURST_SECONDS = 0.15

T = TypeVar("T")


class Profile(Figures):
    """`str` gives the command's tables."""

    def __repr__(self) -> str:
        return as_text(self)


def profile(
    model: nn.Module, /, *args: Any, ablate: bool = False, memory_limit: int | None = None, **kwargs: Any
) -> Profile:
    """Time and memory of `model(*args, **kwargs)` and its backward pass, eager beside compiled.

    The model, its gradients, the graphs and torch's generator are left alone. A module from `gnnopt.compile` is
    profiled with its own `backend` and `passes`.

    Args:
        ablate: also compile with the passes added one at a time, to give each one's share of the gain.
        memory_limit: how many more bytes a run may take before it counts as out of memory. Default: what is free.
    """
    return Profiler(model, args, kwargs, memory_limit).run(ablate)


@dataclass
class _Variant:
    name: str
    step: TrainingStep
    run: Run = field(default_factory=Run)


class Profiler:
    def __init__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: Any,
        memory_limit: int | None,
        progress: Callable[[str], object] = lambda activity: None,
        reporter: Reporter | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if memory_limit is not None and (not isinstance(memory_limit, int) or memory_limit <= 0):
            raise ValueError(f"memory_limit must be a positive number of bytes, not {memory_limit!r}")
        self._model, self._args, self._kwargs, self._options = model, args, kwargs, options_of(model)
        self._limit, self._progress, self._reporter = memory_limit, progress, reporter or Reporter(model)
        given = (*pytree.tree_leaves((args, kwargs)), *model.parameters())
        self._device = common_device(x for x in given if isinstance(x, Tensor))
        self._seeds: list[Tensor] = []

    def run(self, ablate: bool) -> Profile:
        spare, self._args, self._kwargs = Copier(tensors=False)((self._model, self._args, self._kwargs))
        with generators_restored(), warnings.catch_warnings():
            # The report lists the others.
            hide_fallbacks()
            return self._profile(spare, ablate)

    def _profile(self, model: nn.Module, ablate: bool) -> Profile:
        passes = tuple(name for name in PASSES if name in self._options.passes)
        eager, compiled = self._variant("eager", model), self._compiled(model, passes)
        partial = [self._compiled(model, passes[:count]) for count in range(len(passes) * ablate)]

        self._progress("Running eagerly")
        self._attempt(eager, eager.step)
        self._progress("Compiling")
        self._attempt(compiled, compiled.step)
        first_step = sum(compiled.step.forward + compiled.step.backward)
        for variant in partial:
            self._progress(f"Compiling with {variant.name}")
            self._attempt(variant, variant.step)
        self._measure([eager, compiled, *partial])

        self._progress("Looking for edge tensors")
        with memory.bounded(self._limit, self._device):
            layers = survey(model, self._args, self._kwargs, self._device)
        report, costs = None, []
        if not compiled.run.out_of_memory:
            self._progress("Explaining")
            # The explanation keeps every value alive, so only the machine's own limit applies to it.
            with memory.bounded(None, self._device):
                report = self._reporter.explain(self._args, self._kwargs)
                self._progress("Timing each operator")
                costs = self._costs(compiled.run.seconds or 0)
        self._progress("Comparing results")
        difference = self._difference(model, eager, compiled)
        warm, before = compiled.run.seconds, eager.run.seconds
        first_call = None if warm is None else max(first_step - warm, 0.0)
        products = self._product_seconds(costs, compiled.run)
        saving = before - warm if before and warm else 0
        return Profile(
            str(self._device),
            torch.get_num_threads(),
            eager.run,
            compiled.run,
            first_call,
            difference,
            layers,
            _ablations(passes, [variant.run for variant in (*partial, compiled)]) if ablate else [],
            report or Report(),
            costs,
            products,
            before / products if before and products else None,
            math.ceil(first_call / saving) if first_call is not None and saving > 0 else None,
        )

    def _costs(self, seconds: float) -> list[Cost]:
        """Timing each operator slows the step, so only the shares are taken from that."""
        reporter, stopwatch = self._reporter, Stopwatch(self._device)
        if not isinstance(reporter.compiled, nn.Module) or not reporter.report.passes_messages:
            return []
        reporter.stopwatch = stopwatch
        step = TrainingStep(reporter.compiled, self._args, self._kwargs, self._device, self._seeds, stopwatch.turn)
        samples, deadline = list[Any](), time.perf_counter() + ROUNDS * BURST_SECONDS
        while len(samples) <= min(ROUNDS, 3) or time.perf_counter() < deadline:
            samples.append(stopwatch.measure(step))
        medians = {key: statistics.median(x.get(key, 0) for x in samples[1:]) for key in samples[-1]}
        return reporter.ledger.costs(medians, seconds)

    def _product_seconds(self, costs: list[Cost], compiled: Run) -> float | None:
        """Those inside kernels cannot be timed apart, and count at the speed of a large product in torch."""
        if not costs:
            return None
        alone, fused = (sum(x.seconds for x in costs if x.kind == kind) for kind in ("product", "kernel"))
        if not (count := self._reporter.ledger.fused_multiply_adds * (3 if compiled.backward else 1)):
            return alone
        like = next((x for x in self._model.parameters() if x.is_floating_point()), torch.empty(0))
        x, times = torch.ones(4096, 256, dtype=like.dtype, device=self._device), []
        for _ in range(10):
            start = clock(self._device)
            torch.mm(x, x[:256])
            times.append(clock(self._device) - start)
        return alone + min(fused, min(times) * count / (256 * x.numel()))

    def _variant(self, name: str, model: nn.Module) -> _Variant:
        return _Variant(name, TrainingStep(model, self._args, self._kwargs, self._device, self._seeds))

    def _compiled(self, model: nn.Module, passes: tuple[str, ...]) -> _Variant:
        name = ", ".join(passes) or "no passes"
        return self._variant(name, compile(model, backend=self._options.backend, passes=passes))

    def _within_memory(self, work: Callable[[], T]) -> T | None:
        try:
            with memory.bounded(self._limit, self._device):
                return work()
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            return None

    def _attempt(self, variant: _Variant, work: Callable[[], object]) -> None:
        if not variant.run.out_of_memory and self._within_memory(lambda: [work()]) is None:
            variant.run = Run(out_of_memory=True)

    def _measure(self, variants: list[_Variant]) -> None:
        def peak() -> None:
            variant.run.peak_bytes = memory.peak_tensor_bytes(variant.step, self._device)

        def burst() -> None:
            deadline = time.perf_counter() + BURST_SECONDS
            variant.step()
            while time.perf_counter() < deadline:
                variant.step()

        self._progress("Measuring memory")
        for variant in variants:
            self._attempt(variant, peak)
            variant.step.forget()
        # They take turns, so that drift affects all alike.
        for number in range(1, ROUNDS + 1):
            self._progress(f"Timing, round {number} of {ROUNDS}")
            for variant in variants:
                self._attempt(variant, burst)
        for variant in variants:
            if not variant.run.out_of_memory:
                variant.run.forward, variant.run.backward = timing(variant.step.forward), timing(variant.step.backward)

    def _difference(self, model: nn.Module, eager: _Variant, compiled: _Variant) -> Difference | None:
        def from_seed(step: TrainingStep) -> tuple[Outcome, bool]:
            """The results, and whether the step drew random numbers."""
            torch.manual_seed(0)
            own = getattr(getattr(torch, self._device.type, None), "get_rng_state", None)
            state = (lambda: own(self._device)) if own else torch.get_rng_state
            before, outcome = state(), step()
            return outcome, not torch.equal(before, state())

        def difference() -> Difference | None:
            theirs, is_random = from_seed(eager.step)
            # Compiled dropout on edges draws another mask than eager's.
            if is_random:
                model.eval()
                theirs, _ = from_seed(eager.step)
            return compare(from_seed(compiled.step)[0], theirs, in_eval_mode=is_random)

        return None if eager.run.out_of_memory or compiled.run.out_of_memory else self._within_memory(difference)


def _ablations(passes: tuple[str, ...], runs: list[Run]) -> list[Ablation]:
    def share(figures: list[Any], i: int) -> float | None:
        if not i or None in figures or figures[0] <= figures[-1]:
            return None
        return (figures[i - 1] - figures[i]) / (figures[0] - figures[-1])

    times, peaks = [run.seconds for run in runs], [run.peak_bytes for run in runs]
    return [Ablation(passes[:i], run, share(times, i), share(peaks, i)) for i, run in enumerate(runs)]
