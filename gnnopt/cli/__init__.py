"""The `gnnopt` command."""

import sys
from typing import Any


def main() -> None:
    """A script's start counts towards its time, so `run` does without the other commands' imports."""
    if sys.argv[1:2] == ["run"]:
        from gnnopt.cli import run

        run.main(sys.argv[2:])
    from gnnopt.cli.commands import app

    app(prog_name="gnnopt")


def __getattr__(name: str) -> Any:
    if name != "app":
        raise AttributeError(f"module 'gnnopt.cli' has no attribute {name!r}")
    from gnnopt.cli.commands import app

    return app
