"""Reads the call stack: whose line is running, and whether a trace can follow it."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = ("torch", "dgl", "sympy", "torch_geometric")
# The parts of DGL that only call torch. The rest hands memory to native code, which a fake tensor does not have.
_TRACEABLE_DGL = ("dgl.nn.", "dgl.utils.internal", "dgl.ops.", "dgl.readout", "dgl.backend.pytorch.tensor")


class Unsupported(BaseException):
    """Ends a trace. It is no `Exception`, so that a model's own `except` clause cannot swallow it."""

    def __init__(
        self, reason: str, where: str | None = None, *, is_idle: bool = False, may_be_idle: bool = False
    ) -> None:
        self.reason, self.where = reason, where or user_line()
        self.is_idle = is_idle
        """Whether the module passes no message itself, so that running it eagerly loses nothing."""
        self.may_be_idle = may_be_idle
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


@functools.cache
def _is_users(module: str, file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "models")
    standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    return not standard and not file.startswith("<frozen") and module.split(".")[0] not in _LIBRARIES


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def user_line(frames: list[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line of the user's own code, among `frames` or else on the stack."""
    for frame, line in [*reversed(frames or []), *((frame, frame.f_lineno) for frame in _stack())]:
        if _is_users(_module(frame), frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>:0"


def forward_line(module: torch.nn.Module) -> str:
    """Where the module's forward is defined if the user wrote it, else the user's line that is running."""
    function = inspect.unwrap(type(module).forward)
    code = getattr(function, "__code__", None)
    if code is not None and _is_users(function.__module__, code.co_filename):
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
            raise Unsupported(f"DGL's {outermost.f_code.co_name} needs real data", may_be_idle=True)
