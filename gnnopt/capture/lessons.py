"""What one attempt at a trace learns for the next, and one trace for later ones."""

import math
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from gnnopt.capture.problems import OverBudget


@dataclass
class History:
    """Of one function's traces."""

    patience: float = math.inf
    """Its budget, as a multiple of the usual one."""
    in_python: dict[CodeType, OverBudget] = field(default_factory=dict)
    """The functions that it calls which have run out of budget."""
    has_one_graph: bool = field(default=False, kw_only=True)
    """Whether an exported file need serve no larger batch than its example, as a potential's."""
    known: dict[Any, set[Any]] = field(default_factory=dict)
    """The numbers that were taken for constants."""
    varying: set[Any] = field(default_factory=set)
    """Those of them that have since changed, and are inputs."""
    work: int = 0
    """What has been spent since a trace was last kept."""
    finds_sizes: bool = False
    """Whether a size that depends on features may stay inside a plan. See `found_sizes.py`."""


@dataclass
class Lessons:
    history: History
    wasted: int = 0
    """The work that they have spent on nothing new."""
    few: set[int] = field(default_factory=set)
    """The counts under two that the call has."""
    fixes_few: bool = False
    """Whether other lengths under two are fixed, such as the number of graphs in a batch of one."""
    exact: bool = False
    """Whether every size is fixed, because some are too small to stand for others."""
    exact_for: tuple[int, str] | None = None
    """The plan and the line whose operator raised, if that is why."""
    fail_anyway: set[tuple[int, str]] = field(default_factory=set)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """The features', on which graphs appear to be."""

    def __post_init__(self) -> None:
        self.fixes_few |= self.history.has_one_graph
