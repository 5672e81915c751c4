"""The `gnnopt` command."""

import typer

from gnnopt.cli.profile import profile

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(profile)


@app.callback()
def main() -> None:
    """A compiler for graph neural networks."""
