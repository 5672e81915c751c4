"""What one attempt at a trace learns for the next."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Numbers:
    """The numbers that earlier traces of a function took for constants. One that has since changed is an input."""

    known: dict[Any, set[Any]] = field(default_factory=dict)
    varying: set[Any] = field(default_factory=set)


@dataclass
class Lessons:
    numbers: Numbers
    few: set[int] = field(default_factory=set)
    """The counts under two that the call has."""
    exact: bool = False
    """Whether every size is fixed, because some are too small to stand for others."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """The features', on which graphs appear to be."""
