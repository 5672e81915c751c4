"""Turns whatever goes wrong in a command into one line on stderr and a non-zero exit."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperGroup

from gnnopt.cli import run


class OneLineErrors(TyperGroup):
    def main(self, args: Sequence[str] | None = None, *positional: Any, **options: Any) -> Any:
        args = list(sys.argv[1:] if args is None else args) or ["--help"]
        if args[0] == "run":
            run.main(args[1:])
        options["standalone_mode"] = False
        try:
            sys.exit(super().main(args, *positional, **options) or 0)
        except typer.Abort:
            sys.exit(130)
        except Exception as error:
            if os.environ.get("GNNOPT_TRACEBACK"):
                raise
            typer.echo(f"error: {' '.join(filter(None, map(str.strip, _describe(error).splitlines())))}", err=True)
            sys.exit(getattr(error, "exit_code", 1))


class ModelError(Exception):
    """The user's code raised. The message has their line."""

    def __init__(self, error: BaseException, file: str) -> None:
        from gnnopt.capture.location import Author, author_of

        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        where = next((f"{x.f_code.co_filename}:{line}" for x, line in frames if author_of(x) is Author.USER), file)
        message = str(error)
        if isinstance(error, SyntaxError):
            where, message = f"{error.filename}:{error.lineno}", error.msg
        super().__init__(f"{where}: {type(error).__name__}: {message}")


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):
        return error.format_message()
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | ImportError | OSError | ModelError):
        return str(error)
    return f"{type(error).__name__}: {error} (set GNNOPT_TRACEBACK=1 to see where)"
