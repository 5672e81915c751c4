"""The `gnnopt` command. Each command is a module that imports torch only when it runs, so that `--help` is quick."""

import typer

from gnnopt.cli import bfs, cache, doctor, explain, export, library, partition, profile, quantize
from gnnopt.cli.errors import OneLineErrors

app = typer.Typer(
    cls=OneLineErrors,
    help="A compiler for graph neural networks.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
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
