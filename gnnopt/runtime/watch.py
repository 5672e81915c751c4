"""Finds out, during an eager run, whether a module passes messages in its own code."""

import sys
from types import CodeType
from typing import Any

import torch

from gnnopt.compat.state import TorchDispatchMode
from gnnopt.ir.registry import Role, entry_of


class Watch(TorchDispatchMode):
    """Ignores whatever runs beneath `elsewhere`, where a child answers for itself."""

    def __init__(self, elsewhere: CodeType) -> None:
        super().__init__()
        self.saw_messages = False
        self._elsewhere, self._entry = elsewhere, sys._getframe(1)
        self._gathered: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        frame: Any = sys._getframe(1)
        in_kernel = False
        while frame is not None and frame is not self._entry:
            if frame.f_code is self._elsewhere:
                return result
            module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
            in_kernel |= module == "dgl._sparse_ops" and "segment" not in name
            in_kernel |= module in ("dgl.core", "gnnopt.graph.operators")
            frame = frame.f_back
        role = entry_of(func).role
        floats = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim()]
        if floats and role is Role.GATHER and result.dim():
            self._gathered.add(len(result))
        reduces = role is Role.SCATTER and floats and len(floats[-1]) in self._gathered
        self.saw_messages |= bool(in_kernel or reduces or any(x.layout != torch.strided for x in floats))
        return result
