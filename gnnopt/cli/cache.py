"""`gnnopt cache`."""

from enum import StrEnum
from typing import Annotated

import typer


class Action(StrEnum):
    show = "show"
    clear = "clear"


def cache(action: Annotated[Action, typer.Argument(case_sensitive=False)] = Action.show) -> None:
    """Show or clear the cache of built kernels."""
    from gnnopt.kernels.cpu import cache as kernels

    if action is Action.clear:
        deleted = kernels.shrink(0)
        typer.echo(f"Deleted {len(deleted)} kernels, {sum(deleted) / 2**20:.1f} MiB, from {kernels.cache_directory()}")
    else:
        typer.echo(describe())


def describe() -> str:
    from gnnopt.kernels.cpu import cache as kernels

    sizes = kernels.entries().values()
    used = f"{sum(sizes) / 2**20:.1f} of {kernels.MAX_BYTES / 2**20:.0f} MiB"
    return f"{len(sizes)} kernels, {used}, in {kernels.cache_directory()}"
