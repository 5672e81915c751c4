"""What the commands share: arguments, progress on stderr, and output."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

BUILT_IN = {
    "gcn": "GCN",
    "sage": "GraphSAGE",
    "gin": "GIN",
    "gat": "GAT",
    "gatv2": "GATv2",
    "edgeconv": "EdgeConvNet",
    "monet": "MoNet",
}


def _check_model(model: str) -> str:
    if model.lower() in BUILT_IN:
        return model.lower()
    file, _, factory = model.rpartition(":")
    if not file or not factory.isidentifier():
        raise typer.BadParameter(f"{model!r} is neither FILE.py:FACTORY nor one of {', '.join(BUILT_IN)}")
    if not Path(file).is_file():
        raise typer.BadParameter(f"there is no file {file!r}")
    return model


def _check_page(path: Path | None) -> Path | None:
    if path is not None:
        if path.suffix.lower() not in (".html", ".htm") and path.exists():
            raise typer.BadParameter(f"{str(path)!r} exists and is not a page, so it is left alone")
        if not path.parent.is_dir():
            raise typer.BadParameter(f"there is no folder {str(path.parent)!r}")
    return path


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        callback=_check_model,
        help=f"{', '.join(BUILT_IN)}, or FILE.py:FACTORY. FACTORY returns a module, or (module, args). "
        "It is given the graph if it has a parameter named graph.",
    ),
]
GraphFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="An edge list, Matrix Market, .npz, GraphML or DGL file. Default: a seeded power-law graph.",
    ),
]
Width = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Of the random input features. Default: the first layer's, or 64."),
]
SelfLoops = Annotated[bool, typer.Option(help="Give each node exactly one self loop.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
Page = Annotated[
    Path | None,
    typer.Option(metavar="FILE", dir_okay=False, callback=_check_page, help="Also write a self-contained page."),
]


@contextlib.contextmanager
def working() -> Iterator[Callable[[str], object]]:
    """Gives a function that shows progress on a terminal. Meanwhile, what the user's code prints goes to stderr."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with (
        contextlib.redirect_stdout(sys.stderr),
        Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        ) as bar,
    ):
        task = bar.add_task("Starting")
        yield lambda activity: bar.update(task, description=activity, refresh=True)


def print_json(data: dict[str, Any]) -> None:
    typer.echo(json.dumps(data, indent=2, allow_nan=False))


def print_table(headings: list[str], rows: list[list[Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, highlight=False).print(table)


def write_page(path: Path, page: str) -> None:
    """An earlier page is replaced only by a whole one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_text(page, encoding="utf-8", errors="replace")
        draft.replace(path)
    typer.echo(f"Wrote {path}", err=True)
