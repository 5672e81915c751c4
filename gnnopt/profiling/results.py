"""What `gnnopt.profile` returns."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from gnnopt.profiling.report import Report

FORMAT = 1
"""Of `to_dict` and the command's JSON. It rises when a key changes its meaning or goes."""


@dataclass(frozen=True)
class Timing:
    """In seconds. The middle half of the samples lie between `low` and `high`."""

    median: float
    low: float
    high: float
    samples: int


@dataclass
class Run:
    """One way of running the model. If memory ran out, it has no figures."""

    forward: Timing | None = None
    backward: Timing | None = None
    """None also where nothing needs a gradient."""
    peak_bytes: int | None = None
    """The most that the tensors made during a step hold at once."""
    out_of_memory: bool = False

    @property
    def seconds(self) -> float | None:
        return sum(x.median for x in (self.forward, self.backward) if x) if self.forward else None


@dataclass(frozen=True)
class Difference:
    """The largest between compiled and eager, over outputs and gradients. None where only one of them is finite."""

    absolute: float | None
    relative: float | None
    """To the largest eager output, or the largest eager gradient."""
    in_eval_mode: bool
    """Whether the model draws random numbers, and so was compared with dropout off."""


@dataclass
class EdgeTensor:
    """A tensor with a row for each edge, made by the eager forward pass."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    where: str
    saved: bool = False
    """Whether it is kept for backward."""


@dataclass
class Layer:
    name: str
    kind: str
    forward_seconds: float | None = None
    """Eagerly, with any layers inside it."""
    edge_tensors: list[EdgeTensor] = field(default_factory=list)
    """The largest first."""


@dataclass(frozen=True)
class Ablation:
    """The model compiled with `passes`. A share is the last one's part of all that the passes save together."""

    passes: tuple[str, ...]
    run: Run
    time_share: float | None
    memory_share: float | None


@dataclass(frozen=True)
class Cost:
    """The compiled step's time, forward and backward, in one layer's work of one sort at one line."""

    kind: str
    """product, kernel, operator, exchange, uncompiled or autograd"""
    layer: str
    what: str
    where: str
    seconds: float


@dataclass(repr=False)
class Figures:
    """A step of a model, eager beside compiled."""

    device: str
    threads: int
    eager: Run
    compiled: Run
    compile_seconds: float | None
    """How much longer the first compiled step took than a later one."""
    difference: Difference | None
    layers: list[Layer]
    ablations: list[Ablation]
    report: Report
    """What `explain` says, or nothing if the compiled model ran out of memory."""
    costs: list[Cost] = field(default_factory=list)
    """The largest first. They add up to the compiled step."""
    product_seconds: float | None = None
    """What the compiled step's dense products take, with an estimate for those inside kernels."""
    best_gain: float | None = None
    """Over eager, if all but those took no time."""
    steps_to_repay: int | None = None
    """`compile_seconds`. None if the compiled step is no faster."""

    def to_dict(self) -> dict[str, Any]:
        """The profile as plain data, ready for JSON."""

        def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: list(item) if isinstance(item, tuple) else item for key, item in items}

        data = dataclasses.asdict(self, dict_factory=plain)
        return {"format": FORMAT, **data, "report": self.report.to_dict()}
