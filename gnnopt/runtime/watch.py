"""Finds out, while code runs eagerly, whether it passes messages."""

import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.state import TorchDispatchMode, pop_mode, push_mode
from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.ir.registry import Role, entry_of

_MAX_OPERATORS, _MAX_CHILDREN = 2000, 200
"""Watching is slow, and a long loop shows in its first turns what it does."""


class Watch(TorchDispatchMode):
    """Ignores whatever runs beneath `elsewhere`, where compiled code answers for itself."""

    def __init__(self, elsewhere: CodeType, *, notes_storages: bool = False) -> None:
        super().__init__()
        self.saw_messages = False
        self.storages: set[int] = set()
        """Of all that was read, if that is asked for."""
        self._elsewhere, self._notes_storages = elsewhere, notes_storages
        self._operators = self.children = 0
        self._gathered: set[int] = set()
        self._given: set[int] = set()

    @property
    def is_done(self) -> bool:
        is_long = self._operators > _MAX_OPERATORS or self.children > _MAX_CHILDREN
        return (self.saw_messages or is_long) and not self._notes_storages

    def run(self, caller: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if self.is_done:
            return caller(function, args, kwargs)
        self._operators += 1
        self._given = {id(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dim() > 1}
        push_mode(self)
        try:
            return caller(function, args, kwargs)
        finally:
            pop_mode(self)

    def aside(self, run: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a compiled child at full speed."""
        was_on, self.children = pop_mode(self), self.children + 1
        try:
            return run(function, args, kwargs)
        finally:
            if was_on and not self.is_done:
                push_mode(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_done:
            return result
        self._operators += 1
        frame: Any = sys._getframe(1)
        in_kernel = False
        while frame is not None and frame.f_code is not Watch.run.__code__:
            if frame.f_code is self._elsewhere:
                return result
            module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
            if module == "torch.autograd":
                break
            in_kernel |= module == "dgl._sparse_ops" and "segment" not in name
            in_kernel |= module in ("dgl.core", "gnnopt.graph.operators")
            frame = frame.f_back
        if frame is None or frame.f_code is not Watch.run.__code__:
            # A backward pass, which on a GPU has a thread of its own. Its forward pass has answered for it.
            return result
        role = entry_of(func).role
        floats = [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor) and x.is_floating_point() and x.dim()]
        dense = [x for x in floats if x.layout == torch.strided and not x.is_nested]
        self.storages.update(storage_of(x) for x in dense if type(x) is Tensor)
        if dense and role is Role.GATHER and result.dim():
            self._gathered.add(len(result))
        accumulates = role is Role.SCATTER and dense[1:] and ("index_put" not in func.__name__ or args[3:] == (True,))
        reduces = accumulates and (len(dense[-1]) in self._gathered or id(dense[-1]) in self._given)
        multiplies = dense and any(x.layout != torch.strided for x in floats) and "mm" in func.__name__
        self.saw_messages |= bool(in_kernel or reduces or multiplies)
        return result
