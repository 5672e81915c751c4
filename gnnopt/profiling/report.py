"""What `gnnopt.explain` returns."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gnnopt.ir.domain import Domain
from gnnopt.ir.rewrites import Rewrite, RewriteKind
from gnnopt.profiling import screen
from gnnopt.profiling.screen import LayerSummary, spelt
from gnnopt.words import counted


@dataclass(frozen=True)
class KernelInfo:
    direction: str
    """forward or backward"""
    walks: str
    """CSR, CSC, tiles, or the domain of a kernel without sweeps."""
    sweeps: int
    where: str
    source: str

    def __str__(self) -> str:
        sweeps = f", {self.sweeps} sweep{'s' * (self.sweeps > 1)}" if self.sweeps else ""
        return f"{self.direction} over {self.walks}{sweeps}  ({self.where})"


@dataclass(frozen=True)
class Aggregation:
    """A sum over edges."""

    direction: str
    method: str
    """csr or tiles"""
    reason: str
    where: str

    def __str__(self) -> str:
        return f"{self.direction} on {self.method}: {self.reason}  ({self.where})"


@dataclass(frozen=True)
class ValueInfo:
    name: str
    domain: Domain
    shape: tuple[int, ...]
    """Of one row, unless the domain is NONE."""
    where: str

    def __str__(self) -> str:
        return f"{self.name}: {spelt(self.shape, self.domain)}  ({self.where})"


@dataclass(frozen=True)
class Fallback:
    where: str
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


@dataclass(frozen=True)
class Floating:
    """Work that quantisation leaves in floating point."""

    name: str
    reason: str
    where: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}  ({self.where})"


@dataclass(frozen=True)
class Exchange:
    """What crosses between the ranks of a sharded graph in forward."""

    where: str
    what: str
    bytes: int
    """That this rank sends."""

    def __str__(self) -> str:
        return f"{self.what}: {self.bytes:,} bytes  ({self.where})"


@dataclass(repr=False)
class Report:
    """What compiling does to one call of a model. The lists cover the parts that were compiled."""

    rewrites: list[Rewrite] = field(default_factory=list)
    kernels: list[KernelInfo] = field(default_factory=list)
    saved: list[ValueInfo] = field(default_factory=list)
    """Intermediates kept for backward. Arguments, parameters and results are not listed."""
    recomputed: list[ValueInfo] = field(default_factory=list)
    materialised: list[ValueInfo] = field(default_factory=list)
    """Edge values that forward writes to memory."""
    fallbacks: list[Fallback] = field(default_factory=list)
    edge_work: int = 0
    """Arithmetic operations per edge in forward, counted from the program."""
    aggregations: list[Aggregation] = field(default_factory=list)
    floating: list[Floating] = field(default_factory=list)
    breaks: list[Fallback] = field(default_factory=list)
    """The calls that are made for real between plans."""
    passes_messages: bool = False
    passed_on: list[ValueInfo] = field(default_factory=list)
    """Edge values that one kernel stores for the next, forward or backward, and that are freed at once."""
    exchanges: list[Exchange] = field(default_factory=list)
    layers: list[LayerSummary] = field(default_factory=list)
    """Each module that passes messages, in the order of their first work. The model's own entry has all the rest."""

    def extend(self, part: "Report") -> None:
        for name in (name for name in vars(self) if name != "passes_messages"):
            setattr(self, name, getattr(self, name) + getattr(part, name))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for JSON."""

        def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
            items = [(k, v) for k, v in items if not isinstance(v, RewriteKind)]
            return {k: v.value if isinstance(v, Domain) else list(v) if isinstance(v, tuple) else v for k, v in items}

        return dataclasses.asdict(self, dict_factory=plain)

    def summary(self) -> str:
        """One screen: for each layer whether it is compiled, what was done, and what costs most."""
        return "\n".join([*self.overview(), "For more, see .details(), and .sources() for the generated code."])

    def overview(self) -> list[str]:
        if not self.passes_messages and not self.rewrites:
            return ["No message passing was found in this call, so it runs as it is."]
        floating = f"Left in floating point: {counted(len(self.floating), 'operator')}, listed in the details."
        return screen.lines(self.layers, self.exchanges) + [floating] * bool(self.floating)

    def details(self) -> str:
        """Every rewrite, kernel and stored value. Equal lines are counted."""
        sections: dict[str, list[Any]] = {
            "Rewrites": self.rewrites,
            "Kernels": self.kernels,
            "Sums over edges": self.aggregations,
            "Saved for backward": self.saved,
            "Recomputed in backward": self.recomputed,
            "Edge values in memory": self.materialised,
            "Fallbacks": self.fallbacks,
        }
        if self.exchanges:
            sections = {"Sent to other ranks": self.exchanges} | sections
        if self.passed_on:
            sections["Edge values passed between kernels"] = self.passed_on
        if self.breaks:
            sections["Calls made between compiled parts"] = self.breaks
        if self.floating:
            sections["Left in floating point"] = self.floating
        parts = ["\n  ".join([title, *_tallied(items or ["none"])]) for title, items in sections.items()]
        return "\n\n".join([*parts, f"Forward operations per edge: {self.edge_work:,}"])

    def sources(self) -> str:
        return "\n\n".join(f"Source of kernel {i}: {x}\n\n{x.source}" for i, x in enumerate(self.kernels, 1))

    def __str__(self) -> str:
        return "\n\n".join(["\n".join(self.overview()), self.details(), self.sources()])

    __repr__ = summary


def _tallied(items: list[Any]) -> list[str]:
    return [line + f", {count} times" * (count > 1) for line, count in Counter(map(str, items)).items()]
