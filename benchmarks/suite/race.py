"""Checks that several steps compute the same, and then times them in turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.profiling.measure import Contender, median_seconds, relative_error
from gnnopt.profiling.steps import training_step

MODES = ("training", "inference")
# In fp32 a few near-ties at a maximum or a kink fall the other way, and each moves a whole gradient.
TOLERANCE = 5e-3


@dataclass(frozen=True)
class Settings:
    data: Path
    graphs: Sequence[str] | None
    """In place of each part's own."""
    layers: Sequence[str]
    peers: Sequence[str]
    rounds: int
    edges: Sequence[int]
    workloads: Sequence[str] | None = None
    scale: float = 1
    """Of the workloads' batches and graphs."""


def step_of(model: nn.Module, args: Sequence[Any], mode: str) -> Contender:
    model.train(mode == "training")
    return training_step(model, args) if mode == "training" else torch.inference_mode()(lambda: [model(*args)])


def seeded(step: Contender) -> list[Tensor]:
    torch.manual_seed(0)
    return [x.flatten() for x in step()]


def check(what: str, found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    if not (error := relative_error(found, expected)) < TOLERANCE:
        raise SystemExit(f"{what} differs by {error:.1e}")
    return error


def milliseconds(steps: dict[str, Contender], rounds: int) -> dict[str, float]:
    return {name: 1000 * x for name, x in zip(steps, median_seconds(list(steps.values()), rounds), strict=True)}


def race(
    what: str, steps: dict[str, Contender], rounds: int, checked: dict[str, Contender] | None = None
) -> dict[str, float]:
    """Each step's time, once its output and all its gradients, or those of `checked`, have matched the first's."""
    (_, first), *others = (checked or steps).items()
    expected = seeded(first)
    for name, step in others:
        check(f"{what}: {name}", seeded(step), expected)
    for step in steps.values() if checked else ():
        step()
    return milliseconds(steps, rounds)
