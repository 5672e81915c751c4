"""What the commands share: arguments, progress on stderr, and output."""

import contextlib
import csv
import io
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from gnnopt.disk import drafted
from gnnopt.io.options import FORMATS, Unsettled, checked

if TYPE_CHECKING:
    from gnnopt.io.files import LoadedGraph

_GRAPH_FILES = "An edge table, a matrix, GraphML, .npz or another graph file."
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


def check_output(path: Path, is_of_its_kind: bool, otherwise: str) -> Path:
    """Only an earlier file of the same kind is replaced."""
    if not is_of_its_kind and path.exists():
        raise typer.BadParameter(f"{str(path)!r} exists and {otherwise}, so it is left alone")
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {str(path.parent)!r}")
    return path


def check_page(path: Path | None) -> Path | None:
    return path and check_output(path, path.suffix.lower() in (".html", ".htm"), "is not a page")


def _check_format(name: str | None) -> str | None:
    try:
        return checked(name, None, None, None).format
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def _check_columns(columns: str | None) -> str | None:
    if columns is not None and len(next(csv.reader([columns]), [])) != 2:
        raise typer.BadParameter(f"{columns!r} is not two columns with a comma between them, such as head,tail or 0,2")
    return columns


def _check_device(name: str | None) -> str | None:
    if name is None:
        return None
    import torch

    try:
        (x := torch.ones(1, device=name)).cpu()
    except Exception as error:
        raise typer.BadParameter(f"torch cannot use {name!r}: {str(error).splitlines()[0]}") from error
    return str(x.device)


Device = Annotated[
    str | None, typer.Option(metavar="NAME", callback=_check_device, help="Where to run, such as cpu, cuda or cuda:1.")
]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        callback=_check_model,
        help=f"{', '.join(BUILT_IN)}, or FILE.py:FACTORY. FACTORY returns a module, or (module, args). "
        "It is given the graph if it has a parameter named graph.",
    ),
]
File = Annotated[Path, typer.Argument(metavar="FILE", help=_GRAPH_FILES)]
GraphFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help=f"{_GRAPH_FILES} Default: a seeded power-law graph.",
    ),
]
Format = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="NAME",
        callback=_check_format,
        help=f"Of the graph file: {', '.join(FORMATS)}. Default: told from the file.",
    ),
]
Columns = Annotated[
    str | None,
    typer.Option(
        metavar="SRC,DST", callback=_check_columns, help="The endpoints' columns, by name or by position from 0."
    ),
]
Undirected = Annotated[
    bool | None,
    typer.Option("--undirected/--directed", help="Whether each edge runs both ways. Default: as the file declares."),
]
Bipartite = Annotated[
    bool | None,
    typer.Option(help="Whether sources and destinations are numbered separately. Default: as the file declares."),
]
Width = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Of the random input features. Default: the first layer's, or 64."),
]
SelfLoops = Annotated[bool, typer.Option(help="Give each node exactly one self loop.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
Page = Annotated[
    Path | None,
    typer.Option(metavar="FILE", dir_okay=False, callback=check_page, help="Also write a self-contained page."),
]


class Reading(NamedTuple):
    """The flags that settle what a graph file leaves open."""

    format: str | None = None
    columns: str | None = None
    undirected: bool | None = None
    bipartite: bool | None = None

    def given(self) -> dict[str, Any]:
        return {key: x for key, x in self._asdict().items() if x is not None}


def read_graph(file: Path, reading: Reading) -> "LoadedGraph":
    from gnnopt.io.files import load_graph

    options = reading.given()
    if "columns" in options:
        names = next(csv.reader([options["columns"]], skipinitialspace=True))
        options["columns"] = tuple(int(name) if name.isdecimal() else name for name in names)
    try:
        return load_graph(file, **options)
    except Unsettled as error:
        raise ValueError(error.worded(_as_flag)) from error


def print_reading(file: Path | str, read_as: str) -> None:
    typer.echo(f"Read {file} as {read_as}.")


def _as_flag(option: str, value: Any) -> str:
    if option == "columns":
        csv.writer(line := io.StringIO(), lineterminator="").writerow(value)
        value = line.getvalue()
    if isinstance(value, str):
        return f"--{option} {shlex.quote(value)}"
    return f"--{option}" if value else f"--no-{option}"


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


def abridged(rows: list[list[Any]], most: int) -> list[list[Any]]:
    """The first and the last."""
    return rows if len(rows) <= most else [*rows[: most // 2], ["..."], *rows[-most // 2 :]]


def print_table(headings: list[str], rows: list[list[Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, highlight=False).print(table)


def write_page(path: Path, page: str) -> None:
    """An earlier page is replaced only by a whole one."""
    with drafted(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    typer.echo(f"Wrote {path}", err=True)
