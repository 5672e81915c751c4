"""Whose code is running, so that a message can point at the user's own line."""

import functools
import inspect
import sys
import sysconfig
import traceback
from enum import IntEnum
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

_PACKAGE = Path(__file__).parent.parent


class Author(IntEnum):
    INFRASTRUCTURE = 0
    """Python's own, torch's or gnnopt's."""
    LAYER_LIBRARY = 1
    USER = 2


@functools.cache
def _author(module: str, file: str) -> Author:
    path, package = Path(file), module.split(".")[0]
    if path.is_relative_to(_PACKAGE):
        return Author.USER if path.is_relative_to(_PACKAGE / "models") else Author.INFRASTRUCTURE
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    if is_standard or file.startswith("<frozen") or package in ("torch", "sympy", "numpy"):
        return Author.INFRASTRUCTURE
    return Author.LAYER_LIBRARY if package in ("dgl", "torch_geometric") else Author.USER


def author_of_code(code: CodeType, names: dict[str, Any]) -> Author:
    return _author(names.get("__name__") or "", code.co_filename)


def author_of(frame: FrameType) -> Author:
    return author_of_code(frame.f_code, frame.f_globals)


def user_line() -> str:
    """The innermost line of the user's own code on the stack."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if author_of(frame) is Author.USER:
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>:0"


def definition_line(function: Any) -> str:
    """Where the function is defined if the user wrote it, else the user's line that is running."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if inspect.isfunction(function) and author_of_code(function.__code__, function.__globals__) is Author.USER:
        return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    return user_line()
