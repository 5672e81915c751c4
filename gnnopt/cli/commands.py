"""The commands. Each is a module that imports torch only when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from gnnopt.cli import bfs, cache, common, doctor, explain, export, library, partition, profile, quantize
from gnnopt.cli.errors import OneLineErrors

app = typer.Typer(
    cls=OneLineErrors,
    help="A compiler for graph neural networks.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def run(
    script: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="Or -m MODULE [ARGS].")],
    html: common.Page = None,
    compare: Annotated[bool, typer.Option("--compare", help="Also time some calls eagerly, on a copy.")] = False,
) -> None:
    """Run a script as python does, with its GNNs compiled.

    At the end, stderr says what was compiled and where the time went. These options come before the script.
    """
    # Only for the help: `run.py` reads the arguments, most of which are the script's.


for command in (
    run,
    profile.profile,
    explain.explain,
    export.export,
    library.library,
    quantize.quantize,
    partition.partition,
    bfs.bfs,
    doctor.doctor,
    cache.cache,
):
    app.command()(command)
