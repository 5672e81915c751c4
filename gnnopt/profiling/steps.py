"""A training step whose two halves are timed apart, and the comparison of two models' results."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gnnopt.compat.tensors import pytree
from gnnopt.profiling.results import Difference, Timing


class Outcome(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor | None]


def clock(device: torch.device | None) -> float:
    if device and device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class TrainingStep:
    """Gradients go to each parameter and argument that asks, from a fixed random gradient of the outputs."""

    def __init__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: Any,
        device: torch.device | None,
        seeds: list[Tensor],
        turn: Callable[[list[Tensor]], object] = lambda outputs: None,
    ) -> None:
        """Each half is timed to its end on `device`; with None nothing waits. Steps may share their `seeds`.

        `turn` sees the outputs before backward.
        """
        self._turn = turn
        self._model, self._args, self._kwargs, self._device, self._seeds = model, args, kwargs, device, seeds
        given = (*pytree.tree_leaves((args, kwargs)), *model.parameters())
        self._given = [x for x in given if isinstance(x, Tensor)]
        self.forward: list[float] = []
        self.backward: list[float] = []

    def __call__(self) -> Outcome:
        start = clock(self._device)
        result = self._model(*self._args, **self._kwargs)
        self.forward.append(clock(self._device) - start)
        outputs = [
            x for x in ([result] if isinstance(result, Tensor) else pytree.tree_leaves(result)) if isinstance(x, Tensor)
        ]
        if not outputs:
            raise TypeError(f"the model must return tensors, not {type(result).__name__}")
        live = [x for x in outputs if x.requires_grad]
        gradients: list[Tensor | None] = []
        if live and (leaves := [x for x in self._given if x.requires_grad]):
            if [x.shape for x in self._seeds] != [x.shape for x in live]:
                generator = torch.Generator().manual_seed(0)
                self._seeds[:] = [torch.randn(x.shape, generator=generator).to(x) for x in live]
            self._turn(live)
            start = clock(self._device)
            gradients += torch.autograd.grad(live, leaves, self._seeds, allow_unused=True)
            self.backward.append(clock(self._device) - start)
        return Outcome([x.detach() for x in outputs], gradients)

    def forget(self) -> None:
        self.forward.clear()
        self.backward.clear()


def training_step(model: Any, args: Sequence[Any]) -> Callable[[], list[Tensor]]:
    """One that returns the outputs and then the gradients, for a caller that does its own timing."""
    step = TrainingStep(model, args, {}, None, [])
    return lambda: [x for part in step() for x in part if x is not None]


def timing(seconds: Sequence[float]) -> Timing | None:
    if not seconds:
        return None
    low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
    return Timing(median, low, high, len(seconds))


def compare(ours: Outcome, theirs: Outcome, *, in_eval_mode: bool) -> Difference | None:
    """None if the shapes differ, as they may where the model samples."""
    absolute = relative = 0.0
    for mine, expected in ((ours.outputs, theirs.outputs), (ours.gradients, theirs.gradients)):
        gap = scale = 0.0
        for a, b in zip(mine, expected, strict=True):
            a, b = (torch.zeros(()) if x is None else x.double() for x in (a, b))
            if a.dim() and b.dim() and a.shape != b.shape:
                return None
            if a.numel() and b.numel():
                same = (a == b) | (a.isnan() & b.isnan())
                gap = max(gap, float((a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max()))
                scale = max(scale, float(b.nan_to_num(0, 0, 0).abs().max()))
        absolute, relative = max(absolute, gap), max(relative, gap / (scale or 1))
    if math.isinf(absolute):
        return Difference(None, None, in_eval_mode)
    return Difference(absolute, relative, in_eval_mode)
