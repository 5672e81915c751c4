"""What `gnnopt.explain` returns."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from gnnopt.ir.domain import Domain


@dataclass(frozen=True)
class Rewrite:
    stage: str
    rule: str
    where: str

    def __str__(self) -> str:
        return f"{self.stage}: {self.rule}  ({self.where})"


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
        return f"{self.name}: {self.domain.value} x {list(self.shape)}  ({self.where})"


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
    """The calls that are made for real between compiled stretches."""
    passes_messages: bool = False
    passed_on: list[ValueInfo] = field(default_factory=list)
    """Edge values that one kernel stores for the next, forward or backward, and that are freed at once."""

    def extend(self, part: "Report") -> None:
        for name in (name for name in vars(self) if name != "passes_messages"):
            setattr(self, name, getattr(self, name) + getattr(part, name))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for JSON."""

        def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: v.value if isinstance(v, Domain) else list(v) if isinstance(v, tuple) else v for k, v in items}

        return dataclasses.asdict(self, dict_factory=plain)

    def summary(self) -> str:
        """The report without the generated source."""
        if not self.passes_messages and not self.rewrites:
            return "No message passing was found in this call, so it runs as it is."
        sections: dict[str, list[Any]] = {
            "Rewrites": self.rewrites,
            "Kernels": self.kernels,
            "Sums over edges": self.aggregations,
            "Saved for backward": self.saved,
            "Recomputed in backward": self.recomputed,
            "Edge values in memory": self.materialised,
            "Fallbacks": self.fallbacks,
        }
        if self.passed_on:
            sections["Edge values passed between kernels"] = self.passed_on
        if self.breaks:
            sections["Calls made between compiled stretches"] = self.breaks
        if self.floating:
            sections["Left in floating point"] = self.floating
        parts = ["\n  ".join([title, *map(str, items or ["none"])]) for title, items in sections.items()]
        return "\n\n".join([*parts, f"Forward operations per edge: {self.edge_work}"])

    def __str__(self) -> str:
        sources = (f"Source of kernel {i}: {kernel}\n\n{kernel.source}" for i, kernel in enumerate(self.kernels, 1))
        return "\n\n".join([self.summary(), *sources])

    __repr__ = summary
