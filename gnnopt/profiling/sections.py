"""What the reports are made of. It imports nothing heavy."""

from pathlib import Path
from typing import NamedTuple


class Section(NamedTuple):
    title: str
    alignment: str
    """For each column, l or r."""
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{2 if seconds < 0.01 else 1}f} ms"


def short(where: str, folder: str | None = None) -> str:
    """A file and line, from the folder or the working directory if it lies below that."""
    path, base = Path(where), folder or Path.cwd()
    return str(path.relative_to(base)) if path.is_relative_to(base) else str(where)
