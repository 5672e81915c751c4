"""A copy of a model to run on the side, which leaves the model's own state alone."""

import contextlib
import copy
import dis
import inspect
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gnnopt.capture.location import is_installed
from gnnopt.graph.kinds import is_graph
from gnnopt.runtime.proxies import original

_MAX_DEPTH = 4
"""Of objects other than modules and containers. Deeper ones, such as a trainer's insides, are shared."""
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Copier:
    """Every tensor and array that a module holds is copied. Others are shared, unless `tensors` is set."""

    def __init__(self, *, tensors: bool) -> None:
        self._tensors = tensors
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._storages: dict[Any, Any] = {}
        self._functions: list[FunctionType] = []
        self._classes: set[type] = set()

    def pairs(self, kind: type) -> list[tuple[Any, Any]]:
        """Each object of this kind that has been met, with its copy."""
        return [pair for pair in self._copies.values() if issubclass(type(pair[0]), kind)]

    def __call__(self, x: Any, depth: int = 0) -> Any:
        x = original(x)
        if id(x) not in self._copies:
            self._note(x, self._copy(x, depth))
        return self._copies[id(x)][1]

    def _note(self, x: Any, made: Any) -> Any:
        self._copies[id(x)] = x, made
        return made

    def _copy(self, x: Any, depth: int) -> Any:
        kind: Any = type(x)
        if issubclass(kind, Tensor):
            return self._tensor(x) if self._tensors else x
        if kind is weakref.ref and isinstance(target := x(), Tensor):
            return weakref.ref(self(target))  # As a recurrent layer has to its weights.
        if kind is np.ndarray:
            return x.copy("K") if self._tensors and x.flags.writeable else x
        if kind is torch.Generator:
            return x.clone_state()
        if issubclass(kind, (*_GENERATORS, torch.jit.ScriptModule)):
            return copy.deepcopy(x)
        if kind is MethodType:
            self._functions += [x.__func__] * (type(x.__func__) is FunctionType)
            return MethodType(x.__func__, self(x.__self__, depth))
        if kind is partial:
            return partial(self(x.func, depth), *self(x.args, depth), **self(x.keywords, depth))
        if kind is FunctionType:
            self._functions.append(x)
        if kind is FunctionType and x.__closure__ and depth < _MAX_DEPTH:
            return self._closure(x, depth + 1)
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return tuple.__new__(kind, [self(item, depth) for item in x])
        if kind in (list, deque, set, dict, OrderedDict, defaultdict, Counter):
            made = self._note(x, copy.copy(x))
            for key in x if isinstance(x, dict) else range(len(x) * (kind is not set)):
                made[key] = self(x[key], depth)
            return made
        if kind.__module__ != "weakref" and is_graph(x):
            made = x.local_var()
            for frame in (made._node_frames + made._edge_frames) if self._tensors else ():
                for key in list(frame):
                    frame[key] = self(frame[key])
            return made
        is_module = issubclass(kind, nn.Module)
        if not is_module and (depth >= _MAX_DEPTH or not _is_plain_class(kind)):
            return x
        self._classes.update(kind.__mro__)
        made = self._note(x, (kind if kind.__module__ == "types" else object).__new__(kind))
        before, self._tensors = self._tensors, self._tensors or is_module
        depth = 0 if is_module else depth + 1
        for name, item in getattr(x, "__dict__", {}).items():
            vars(made)[name] = self(item, depth)
        for slot in (y for base in kind.__mro__ if "__slots__" in vars(base) for y in vars(base).values()):
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    slot.__set__(made, self(slot.__get__(x), depth))
        self._tensors = before
        return made

    def _tensor(self, x: Tensor) -> Tensor:
        if nn.parameter.is_lazy(x):
            return copy.deepcopy(x)
        if type(x) not in (Tensor, nn.Parameter):
            return x
        # Tensors that share memory must go on doing so, but a few rows do not bring their whole table along.
        is_most = x.layout is torch.strided and not x.is_nested and x.untyped_storage().nbytes() <= 4 * x.nbytes
        made = copy.deepcopy(x.detach(), self._storages) if is_most else x.detach().clone()
        made = nn.Parameter(made, x.requires_grad) if type(x) is nn.Parameter else made.requires_grad_(x.requires_grad)
        vars(made).update(vars(x))
        return made

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """Inside, the attributes of the user's classes, and the globals that the user's code names, are copies too."""
        with contextlib.ExitStack() as stack:
            seen: set[Any] = set()
            while self._functions or self._classes - seen:
                for kind in self._classes - seen:
                    seen.add(kind)
                    self._copy_class(kind, stack)
                if self._functions and (function := self._functions.pop()).__code__ not in seen:
                    seen.add(function.__code__)
                    self._copy_globals(function, stack, seen)
            yield

    def _copy_class(self, kind: type, stack: contextlib.ExitStack) -> None:
        if not _is_users(kind.__module__):
            return
        for name, item in list(vars(kind).items()):
            function = item.fget if isinstance(item, property) else getattr(item, "__func__", item)
            if type(function) is FunctionType:
                self._functions += [inspect.unwrap(function)] * (name != "__init__")
            elif not name.startswith("__") and not hasattr(item, "__get__") and not issubclass(kind, Enum):
                stack.callback(setattr, kind, name, item)
                setattr(kind, name, self(item))

    def _copy_globals(self, function: FunctionType, stack: contextlib.ExitStack, seen: set[Any]) -> None:
        names = function.__globals__
        for name in _globals_named(function.__code__) if _is_users(names.get("__name__")) else ():
            if name in names and (id(names), name) not in seen:
                seen.add((id(names), name))
                stack.callback(names.__setitem__, name, item := names[name])
                self._classes.update(item.__mro__ if isinstance(item, type) else ())
                names[name] = self(item)

    def _closure(self, function: FunctionType, depth: int) -> FunctionType:
        cells = tuple(CellType() for _ in function.__closure__ or ())
        made = self._note(
            function, FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        )
        made.__kwdefaults__ = function.__kwdefaults__
        for cell, old in zip(cells, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                cell.cell_contents = self(old.cell_contents, depth)
        return made


def _is_users(module: str | None) -> bool:
    """Not Python's own, gnnopt's, or an installed package's."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not is_installed(file) and (module or "").partition(".")[0] not in (*sys.stdlib_module_names, "gnnopt")


def _globals_named(code: CodeType) -> set[str]:
    own = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    return own.union(*(_globals_named(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_plain_class(kind: type) -> bool:
    """Whether an instance is nothing but its attributes, and is the model's or a library's data."""
    if kind.__name__ == "SimpleNamespace":
        return True
    is_standard = kind.__module__.split(".")[0] in sys.stdlib_module_names
    is_python = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return is_python and not is_standard and (bool(kind.__dictoffset__) or hasattr(kind, "__slots__"))


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    states: tuple[Any, Any] = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
