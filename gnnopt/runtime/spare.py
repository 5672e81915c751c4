"""A copy of a model to run on the side, which leaves the model's own state alone."""

import contextlib
import copy
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gnnopt.graph.kinds import is_graph
from gnnopt.runtime.faces import original

_MAX_DEPTH = 4
"""Of objects other than modules and containers. Deeper ones, such as a trainer's insides, are shared."""
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Copier:
    """Parameters and ids are shared. Other tensors are copied where they are buffers, or if `tensors` is set."""

    def __init__(self, *, tensors: bool) -> None:
        self._tensors = tensors
        self._buffer_ids: set[int] = set()
        self._copies: dict[int, tuple[Any, Any]] = {}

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
            is_state = id(x) in self._buffer_ids or (self._tensors and (x.is_floating_point() or not x.dim()))
            if nn.parameter.is_lazy(x):
                return copy.deepcopy(x)
            return x.detach().clone().requires_grad_(x.requires_grad) if is_state and kind is Tensor else x
        if kind is torch.Generator:
            return x.clone_state()
        if issubclass(kind, (*_GENERATORS, torch.jit.ScriptModule)):
            return copy.deepcopy(x)
        if kind is MethodType:
            return MethodType(x.__func__, self(x.__self__, depth))
        if kind is partial:
            return partial(self(x.func, depth), *self(x.args, depth), **self(x.keywords, depth))
        if kind is FunctionType and x.__closure__ and depth < _MAX_DEPTH:
            return self._closure(x, depth + 1)
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return tuple.__new__(kind, [self(item, depth) for item in x])
        if kind in (list, deque, set, dict, OrderedDict, defaultdict):
            made = self._note(x, copy.copy(x))
            for key in x if isinstance(x, dict) else range(len(x) * (kind is not set)):
                made[key] = self(x[key], depth)
            return made
        if kind.__module__ != "weakref" and is_graph(x):
            return x.local_var()
        is_module = issubclass(kind, nn.Module)
        if not is_module and (depth >= _MAX_DEPTH or not _is_plain_class(kind)):
            return x
        self._buffer_ids.update(map(id, x.buffers(recurse=False) if is_module else ()))
        made = self._note(x, (kind if kind.__module__ == "types" else object).__new__(kind))
        vars(made).update({name: self(item, 0 if is_module else depth + 1) for name, item in vars(x).items()})
        return made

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


def _is_plain_class(kind: type) -> bool:
    """Whether an instance is nothing but its `__dict__`, and is the model's or a library's data."""
    if kind.__name__ == "SimpleNamespace":
        return True
    is_standard = kind.__module__.split(".")[0] in sys.stdlib_module_names
    is_python = kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not hasattr(kind, "__del__")
    return is_python and not is_standard and not any(vars(base).get("__slots__") for base in kind.__mro__)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    states: tuple[Any, Any] = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
