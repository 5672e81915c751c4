"""The record of a change that a pass made to a program."""

from dataclasses import dataclass, field
from enum import Enum, auto


class RewriteKind(Enum):
    """The kinds that a summary of a layer tells apart."""

    HOISTED = auto()
    NARROWED = auto()
    RELATIONS_ROLLED = auto()
    TYPED_PAIRS = auto()
    USED_ROWS = auto()
    PADDING_SKIPPED = auto()
    UNROLLED = auto()
    TABULATED = auto()
    BATCH_NORM_SPLIT = auto()
    SLICES_JOINED = auto()
    SUBGRAPHS = auto()
    QUANTISED = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Rewrite:
    stage: str
    rule: str
    """For people to read. Code goes by `kind`."""
    where: str
    kind: RewriteKind = field(default=RewriteKind.OTHER, repr=False)

    def __str__(self) -> str:
        return f"{self.stage}: {self.rule}  ({self.where})"
