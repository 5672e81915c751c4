"""`gnnopt cache`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gnnopt import disk
from gnnopt.words import counted


class Action(StrEnum):
    show = "show"
    clear = "clear"


def cache(action: Annotated[Action, typer.Argument(case_sensitive=False)] = Action.show) -> None:
    """Show or clear the cache of built kernels and captured plans."""
    if action is Action.clear:
        typer.echo(f"Deleted {_counted(disk.shrink(0))} MiB, from {disk.cache_directory()}")
    else:
        typer.echo(describe())


def describe() -> str:
    return f"{_counted(disk.entries())} of {disk.MAX_BYTES / 2**20:.0f} MiB, in {disk.cache_directory()}"


def _counted(sizes: dict[Path, int]) -> str:
    kernels = sum(path.suffix == disk.KERNEL for path in sizes)
    contents = f"{counted(kernels, 'kernel')} and {counted(len(sizes) - kernels, 'plan')}"
    return f"{contents}, {sum(sizes.values()) / 2**20:.1f}"
