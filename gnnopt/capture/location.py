"""Reads the call stack: whose line is running, and whether a trace can follow it."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from types import FrameType

import torch

_PACKAGE = Path(__file__).parent.parent
# The parts of DGL that only call torch. The rest hands memory to native code, which a fake tensor does not have.
_TRACEABLE_DGL = ("dgl.nn.", "dgl.utils.internal", "dgl.ops.", "dgl.readout", "dgl.backend.pytorch.tensor")


class Unsupported(BaseException):
    """Ends a trace. It is no `Exception`, so that a model's own `except` clause cannot swallow it."""

    def __init__(
        self,
        reason: str,
        where: str | None = None,
        *,
        passes_no_message: bool = False,
        may_pass_no_message: bool = False,
    ) -> None:
        self.reason, self.where = reason, where or user_line()
        self.passes_no_message = passes_no_message
        """Whether the module passes no message itself, so that running it eagerly loses nothing."""
        self.may_pass_no_message = may_pass_no_message
        """Whether it stopped at something, such as building a graph, that is no loss unless it passes messages too."""


class BadInput(BaseException):
    """Ends a trace with an error in the arguments, which must reach the caller whatever happens next."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class Author(IntEnum):
    """Whose code a frame runs."""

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


def author_of(frame: FrameType) -> Author:
    return _author(_module(frame), frame.f_code.co_filename)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def user_line(frames: list[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line of the user's own code, among `frames` or else on the stack."""
    for frame, line in [*reversed(frames or []), *((frame, frame.f_lineno) for frame in _stack())]:
        if author_of(frame) is Author.USER:
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>:0"


def forward_line(module: torch.nn.Module) -> str:
    """Where the module's forward is defined if the user wrote it, else the user's line that is running."""
    function = inspect.unwrap(type(module).forward)
    code = getattr(function, "__code__", None)
    if code is not None and _author(function.__module__, code.co_filename) is Author.USER:
        return f"{code.co_filename}:{code.co_firstlineno}"
    return user_line()


def check_stack(entry: FrameType) -> None:
    """Refuse an operator that is called, since `entry`, from code whose meaning the operators do not carry."""
    for frame in _stack():
        if frame is entry:
            return
        module, name = _module(frame), frame.f_code.co_name
        if module == "torch.utils.checkpoint":
            raise Unsupported("activation checkpointing has a backward pass of its own")
        if module == "torch.autograd.function" and name == "apply":
            raise Unsupported("a custom autograd.Function has a backward pass of its own")
        if module.startswith("dgl.") and (not module.startswith(_TRACEABLE_DGL) or "zerocopy" in name):
            *_, outermost = (f for f in _stack() if _module(f).startswith("dgl.") and "dgl.nn." not in _module(f))
            raise Unsupported(f"DGL's {outermost.f_code.co_name} needs real data", may_pass_no_message=True)
