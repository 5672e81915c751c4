"""Everything about a module and its arguments that a trace may depend on, as a key and a list of inputs."""

import enum
import functools
import random
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from gnnopt.capture.dgl_support import is_dgl_graph
from gnnopt.graph.graph import Graph

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum, *GENERATORS)
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"} | {
    "_compiled_call_impl"
}
_MAX_OBJECT_DEPTH = 3


def is_hooked(module: nn.Module) -> bool:
    state = vars(module)
    return any(state[table] or getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES)


def is_graph(candidate: object) -> bool:
    return isinstance(candidate, Graph) or is_dgl_graph(candidate)


def tensor_type(tensor: Tensor, *, any_rows: bool) -> tuple[Any, ...]:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        return (type(tensor),)
    sizes = (None, *tensor.shape[1:]) if any_rows and tensor.dim() else tensor.shape
    return sizes, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad


class Snapshot:
    """Two calls with equal keys differ only in the contents of `leaves` and in the row counts of `batched`."""

    def __init__(self, module: nn.Module, args: Any = (), kwargs: Any = None) -> None:
        self.leaves: list[Any] = []
        """Modules, tensors and graphs, each once."""
        self.graphs: list[Any] = []
        self.batched: list[Tensor] = []
        """The tensors among the arguments that have rows."""
        self.opaque: list[Any] = []
        """Objects that the key knows only by identity, and which must outlive it."""
        self._key: list[Any] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._in_arguments = False
        self._visit(module, 0)
        self._in_arguments = True
        self._visit((args, kwargs), 0)
        self.key = tuple(self._key)

    def same_as(self, other: "Snapshot") -> bool:
        return self.key == other.key and all(a is b for a, b in zip(self.leaves, other.leaves, strict=True))

    def _visit(self, x: Any, depth: int) -> None:
        kind, key = type(x), self._key
        if kind in _PLAIN or isinstance(x, np.generic):
            key += (kind, x)
        elif isinstance(x, tuple):
            key += (kind, len(x))
            for item in x:
                self._visit(item, depth)
        elif isinstance(x, types.MethodType):
            self._visit((x.__func__, x.__self__), depth)
        elif id(x) in self._seen:
            key.append(self._seen[id(x)][0])
        else:
            self._seen[id(x)] = len(self._seen), x
            key.append(kind)
            self._visit_new(x, depth)

    def _visit_new(self, x: Any, depth: int) -> None:
        key = self._key
        if isinstance(x, Tensor):
            self.leaves.append(x)
            key.append(tensor_type(x, any_rows=self._in_arguments))
            if self._in_arguments and not x.is_nested and x.dim():
                self.batched.append(x)
        elif isinstance(x, nn.Module):
            self.leaves.append(x)
            key.append(is_hooked(x))
            self._visit_items({name: item for name, item in vars(x).items() if name not in BOOKKEEPING}, depth)
        elif isinstance(x, dict):
            self._visit_items(x, depth)
        elif is_graph(x):
            self.leaves.append(x)
            self.graphs.append(x)
            if not isinstance(x, Graph):
                key += (x.is_block, x.idtype, x.device, tuple(x.ntypes), tuple(x.canonical_etypes))
        elif isinstance(x, list | set | frozenset):
            self._visit(tuple(x), depth)
        elif isinstance(x, np.ndarray):
            key += (x.shape, x.dtype, xxhash.xxh3_128_intdigest(x.tobytes()))
        elif isinstance(x, functools.partial):
            self._visit((x.func, x.args, x.keywords), depth)
        elif isinstance(x, Mapping) and depth < _MAX_OBJECT_DEPTH and not hasattr(x, "__dict__"):
            self.opaque.append(x)
            self._visit_items(x, depth + 1)
        elif isinstance(x, _CODE) or depth >= _MAX_OBJECT_DEPTH or not (fields := _fields(x)):
            self.opaque.append(x)
            key.append(id(x))
        else:
            self._visit_items(fields, depth + 1)

    def _visit_items(self, items: Mapping[Any, Any], depth: int) -> None:
        self._key.append(tuple(items))
        for item in items.values():
            self._visit(item, depth)


def _fields(x: object) -> dict[str, Any]:
    slots = [
        name
        for kind in type(x).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(x, name)
    ]
    return {**getattr(x, "__dict__", {}), **{name: getattr(x, name) for name in slots}}
