"""Whose code a module runs: torch's, a wrapper's, gnnopt's or the user's."""

import inspect
import os
import sys
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from torch import nn

_LAYER_LIBRARIES = ("dgl", "torch_geometric")
_STANDARD = os.path.dirname(os.__file__)
_ON_THE_WAY = (__package__, "gnnopt.cli", "gnnopt.compat", "gnnopt.models")
"""The parts of gnnopt that are on the stack when the script itself calls a module."""


def home(module: nn.Module) -> str:
    return type(module).__module__ or ""


def _forward_of(module: nn.Module) -> FunctionType | None:
    """TorchScript has none."""
    forward = getattr(module, "forward", None)
    function = inspect.unwrap(getattr(forward, "__func__", forward))  # type: ignore[arg-type]
    return function if type(function) is FunctionType else None


def build_of(module: nn.Module) -> Hashable:
    """Equal for modules that are built alike. It holds no class or code, of which fx and PyG make new ones for each."""
    parts = ((x, _forward_of(x)) for x in module.modules())
    return tuple((home(x), type(x).__qualname__, forward and forward.__code__.co_code) for x, forward in parts)


def _package(names: dict[str, Any]) -> str:
    return (names.get("__name__") or "").partition(".")[0]


def _is_torchs(module: nn.Module) -> bool:
    return (forward := _forward_of(module)) is not None and _package(forward.__globals__) == "torch"


def only_wraps(module: nn.Module) -> bool:
    """Whether it is best left to Python, round its children.

    So are torch's own modules, a package's forward that takes whatever it is given, as a trainer's wrapper does, and a
    module with a part that the script has compiled in its own way.
    """
    if any(map(is_gnnopts, module.modules())):
        return True
    if _is_torchs(module):
        return not isinstance(module, nn.Sequential) or all(map(_is_torchs, module.modules()))
    if not (forward := _forward_of(module)) or _package(forward.__globals__) in _LAYER_LIBRARIES:
        return False
    code = forward.__code__
    return "-packages" in code.co_filename and code.co_argcount <= 1 and bool(code.co_flags & inspect.CO_VARARGS)


def is_gnnopts(module: nn.Module) -> bool:
    proxies, rewritten = sys.modules.get("gnnopt.runtime.proxies"), sys.modules.get("gnnopt.runtime.rewritten")
    return isinstance(module, (getattr(proxies, "Proxy", ()), getattr(rewritten, "Rewritten", ())))


def is_called_by_gnnopt() -> bool:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if (name := frame.f_globals.get("__name__") or "").startswith("gnnopt.") and not name.startswith(_ON_THE_WAY):
            return True
    return False


def line_of(module: nn.Module) -> str:
    """Of its forward if the user wrote that, else the user's line that calls it."""
    forward = _forward_of(module)
    if forward and _is_users(forward.__code__.co_filename, forward.__globals__):
        return f"{forward.__code__.co_filename}:{forward.__code__.co_firstlineno}"
    frame: Any = sys._getframe(1)
    while frame.f_back and not _is_users(frame.f_code.co_filename, frame.f_globals):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_users(file: str, names: dict[str, Any]) -> bool:
    package = _package(names)
    is_library = "-packages" in file or package in ("torch", "gnnopt", *_LAYER_LIBRARIES)
    return package == "__main__" or not (is_library or file.startswith("<") or file.startswith(_STANDARD))
