"""Temporary changes that let ordinary Python work on symbolic sizes. Each acts only in the thread that is tracing."""

import ast
import builtins
import functools
import inspect
import math
import operator
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnopt.capture.location import Author, author_of
from gnnopt.compat.symbols import log2
from gnnopt.graph.messages import Batch

_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_local = threading.local()
_missing = object()


class Patch(NamedTuple):
    owner: Any
    """A class, or a module's dictionary."""
    name: str
    item: Any


def current_recorder() -> Any:
    """The recorder of this thread's trace, unless real code is running within it."""
    return getattr(_local, "recorder", None)


@contextmanager
def tracing(recorder: Any, patches: Iterable[Patch] = ()) -> Iterator[None]:
    """Traces take turns, so no two sets of patches overlap."""
    with ExitStack() as stack:
        stack.callback(setattr, _local, "recorder", current_recorder())
        _local.recorder = recorder
        for owner, name, item in list(patches):
            stack.callback(_put, owner, name, (owner if isinstance(owner, dict) else vars(owner)).get(name, _missing))
            _put(owner, name, item)
        yield


def _put(owner: Any, name: str, item: Any) -> None:
    put, delete = (operator.setitem, operator.delitem) if isinstance(owner, dict) else (setattr, delattr)
    delete(owner, name) if item is _missing else put(owner, name, item)


# Python insists that `int(x)` and `len(x)` be real integers, which fixes a size. A module that is seen to do so gets
# its own `int` and `len` for the length of later traces.


class _IntType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if current_recorder() and len(args) == 1 and not kwargs and isinstance(args[0], (Tensor, torch.SymInt)):
            number = args[0].item() if isinstance(args[0], Tensor) else args[0]
            return number if type(number) is torch.SymInt else builtins.int(number)
        return builtins.int(*args, **kwargs)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, builtins.int | torch.SymInt)


class _Int(int, metaclass=_IntType):
    pass


def _len(x: Any) -> Any:
    if current_recorder() and (isinstance(x, Batch) or (isinstance(x, Tensor) and x.dim())):
        return x.shape[0] if isinstance(x, Tensor) else x.batch_size()
    return len(x)


_shadowed: dict[tuple[str, str], Any] = {}


def note_fixed_size() -> bool:
    """Called as a size becomes a constant. Returns whether tracing again might keep it symbolic."""
    frame: Any = sys._getframe(1)
    while frame and author_of(frame) is Author.INFRASTRUCTURE:
        frame = frame.f_back
    module = sys.modules.get(frame.f_globals.get("__name__")) if frame else None
    if module is None or vars(module) is not frame.f_globals:
        return False
    count = len(_shadowed)
    for name, shadow in (("int", _Int), ("len", _len)):
        if name in frame.f_code.co_names and name not in vars(module) and (name == "len" or _only_converts(module)):
            _shadowed[module.__name__, name] = shadow
    return len(_shadowed) > count


@functools.cache
def _only_converts(module: Any) -> bool:
    """Whether no function in the module could tell `_Int` from `int`, as `type(x) is int` or `dtype=int` could."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return False
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        parts = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        if isinstance(node, ast.Call):
            harmless.add(node.func)
            parts += node.args[1:] if getattr(node.func, "id", "") == "isinstance" else []
            parts += [x.value for x in node.keywords if x.arg == "type"]
        harmless.update(inner for part in parts if part for inner in ast.walk(part))
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    return all(x in harmless for f in functions for x in ast.walk(f) if isinstance(x, ast.Name) and x.id == "int")


def _attribute(self: Any, name: str) -> Any:
    """To the model's `isinstance`, a symbolic size is an int."""
    if name == "__class__" and current_recorder() and author_of(sys._getframe(1)) is not Author.INFRASTRUCTURE:
        return int
    return object.__getattribute__(self, name)


_UFUNCS: dict[Any, Any] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.power: operator.pow,
    np.sqrt: torch.sym_sqrt,
    np.log2: log2,
    np.log: lambda x: _UFUNCS[np.log2](x) * math.log(2),
    np.log1p: lambda x: _UFUNCS[np.log](x + 1),
}


def _ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    if (
        method != "__call__"
        or options
        or ufunc not in _UFUNCS
        or any(np.ndim(x) for x in inputs if isinstance(x, np.ndarray))
    ):
        return getattr(ufunc, method)(*(_constant(x) for x in inputs), **options)
    return _UFUNCS[ufunc](*(x.item() if isinstance(x, np.generic | np.ndarray) else x for x in inputs))


def _constant(x: Any) -> Any:
    return int(x) if isinstance(x, torch.SymInt) else float(x) if isinstance(x, torch.SymFloat) else x


def size_patches(*, shadows: bool) -> Iterator[Patch]:
    yield Patch(torch.SymInt, "__getattribute__", _attribute)
    yield from (Patch(kind, "__array_ufunc__", _ufunc) for kind in _SYMBOLIC)
    for (module, name), shadow in _shadowed.items() if shadows else ():
        if module in sys.modules and name not in vars(sys.modules[module]):
            yield Patch(vars(sys.modules[module]), name, shadow)
