"""Whose code is running, so that a message can point at the user's own line."""

import contextlib
import functools
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from enum import IntEnum
from pathlib import Path
from types import CellType, CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from gnnopt.capture.interpreter.reads import Ref

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.frames import Frame

_PACKAGE = Path(__file__).parent.parent
_LAYER_LIBRARIES = ("dgl", "torch_geometric")
_WRITTEN_BY_PYG = ("_propagate", "_edge_updater")
_notes_modules = ContextVar("notes_modules", default=False)


class Author(IntEnum):
    INFRASTRUCTURE = 0
    """Python's own, torch's or gnnopt's."""
    LAYER_LIBRARY = 1
    """DGL's or PyG's, or generated and so in no file worth opening."""
    USER = 2


class Caller(NamedTuple):
    """A module whose method is running."""

    key: int
    """The id of its `__dict__`, which its proxies share."""
    kind: str
    is_internal: bool
    """Whether it is torch's, or a layer library's and called by one."""


class Place(str):
    """A file and line that also knows the running modules, outermost first. Passes hand it on like any other."""

    modules: tuple[Caller, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@contextlib.contextmanager
def noting_modules() -> Iterator[None]:
    """Meanwhile each line that capture finds is a `Place`."""
    token = _notes_modules.set(True)
    try:
        yield
    finally:
        _notes_modules.reset(token)


@functools.cache
def _author(module: str, file: str) -> Author:
    path, package = Path(file), module.split(".")[0]
    if path.is_relative_to(_PACKAGE):
        return Author.USER if path.is_relative_to(_PACKAGE / "models") else Author.INFRASTRUCTURE
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    if is_standard or file.startswith("<frozen") or package in ("torch", "sympy", "numpy"):
        return Author.INFRASTRUCTURE
    # PyG writes a layer's `propagate` to a temporary file, as a module that is named after the layer's own.
    is_generated = module.endswith(_WRITTEN_BY_PYG) and path.name.startswith(f"{module}_")
    is_generated |= file.startswith("<eval_with_key>")
    return Author.LAYER_LIBRARY if is_generated or package in _LAYER_LIBRARIES else Author.USER


def author_of_code(code: CodeType, names: dict[str, Any]) -> Author:
    return _author(names.get("__name__") or "", code.co_filename)


def is_installed(file: str) -> bool:
    """Whether it lies in site-packages or dist-packages."""
    return "-packages" in file


def author_of(frame: FrameType) -> Author:
    return author_of_code(frame.f_code, frame.f_globals)


def user_line() -> str:
    """The innermost line of the user's own code on the stack."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if author_of(frame) is Author.USER:
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>:0"


def interpreted_line(frames: Sequence["Frame"], outer: str) -> str:
    """The same among the interpreter's frames. An installed package's line counts only if there is no other."""
    line = None
    for frame in reversed(frames):
        if author_of_code(frame.code, frame.globals) is Author.USER:
            is_own = not is_installed(frame.code.co_filename)
            if not line or is_own:
                line = f"{frame.code.co_filename}:{frame.instruction.line}"
            if is_own:
                break
    if not _notes_modules.get():
        return line or outer
    modules: dict[int, Caller] = {}
    caller = Author.USER
    for frame in frames:
        author = author_of_code(frame.code, frame.globals)
        if frame.code.co_argcount and (module := _module_in(frame.variables[0])) is not None:
            package = type(module).__module__.split(".")[0]
            is_internal = package == "torch" or (package in _LAYER_LIBRARIES and caller is not Author.USER)
            modules.setdefault(key := id(vars(module)), Caller(key, type(module).__name__, is_internal))
        caller = author or caller
    return _placed(line or outer, *modules.values())


def _module_in(x: Any) -> nn.Module | None:
    with contextlib.suppress(ValueError):
        x = x.cell_contents if type(x) is CellType else x
    x = x.value if type(x) is Ref else x
    return x if issubclass(type(x), nn.Module) else None


def _placed(line: str, *modules: Caller) -> Place:
    place = Place(line)
    place.modules = modules
    return place


def definition_line(function: Any) -> str:
    """Where the function is defined if the user wrote it, else the user's line that is running."""
    owner, line = _module_in(getattr(function, "__self__", None)), user_line()
    function = inspect.unwrap(getattr(function, "__func__", function))
    if inspect.isfunction(function) and author_of_code(function.__code__, function.__globals__) is Author.USER:
        line = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    if owner is None or not _notes_modules.get():
        return line
    return _placed(line, Caller(id(vars(owner)), type(owner).__name__, False))
