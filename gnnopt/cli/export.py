"""`gnnopt export`."""

from pathlib import Path
from typing import Annotated

import typer

from gnnopt.cli import common

SUFFIX = ".gnnopt"


def _check_file(path: Path | None) -> Path | None:
    return path and common.check_output(path, path.suffix == SUFFIX, f"does not end in {SUFFIX}")


def export(
    model: common.Model,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            dir_okay=False,
            callback=_check_file,
            help=f"Default: the model's name{SUFFIX}.",
        ),
    ] = None,
    graph: common.GraphFile = None,
    width: common.Width = None,
    self_loops: common.SelfLoops = True,
    format: common.Format = None,
    columns: common.Columns = None,
    undirected: common.Undirected = None,
    bipartite: common.Bipartite = None,
) -> None:
    """Write a model to one file, for gnnopt.load.

    The model is put in evaluation mode, and has the weights that its factory gave it.
    """
    out = out or Path(model.rpartition(":")[2] + SUFFIX)
    with common.working() as progress:
        progress("Loading the model and the graph")
        import gnnopt
        from gnnopt.cli.subject import load_subject

        reading = common.Reading(format, columns, undirected, bipartite)
        subject = load_subject(model, graph, width, self_loops, reading=reading)
        progress("Building kernels")
        subject.run(lambda: gnnopt.export(subject.model.eval(), subject.args, out))
    subject.print_reading()
    typer.echo(f"Wrote {out}, {out.stat().st_size:,} bytes: {gnnopt.load(out)!r}")
    if model in common.BUILT_IN:
        typer.echo("A built-in model's weights are random. Give FILE.py:FACTORY for a trained one.")
