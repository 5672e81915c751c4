"""Everything about a module and its arguments that a trace may depend on, as a key and a list of inputs."""

import enum
import functools
import operator
import random
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from gnnopt.compat.modules import BUFFERS, CALL_OVERRIDE, CHILDREN, PARAMETERS, is_hooked
from gnnopt.graph.graph import Graph
from gnnopt.graph.kinds import is_graph

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum, torch.SymInt, *GENERATORS)
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", PARAMETERS, BUFFERS, CHILDREN} | {CALL_OVERRIDE}
_MAX_OBJECT_DEPTH = 3
_PYG_SIGNATURES = "torch_geometric.inspector"
"""Each PyG layer holds a large record of its methods' signatures, which follows from its class."""


def is_ids(tensor: Tensor) -> bool:
    return not tensor.dtype.is_floating_point and not tensor.dtype.is_complex and tensor.dim() > 0


def map_integers(function: Callable[[int], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Replace the integers that are arguments, or lie directly in tuples that are."""

    def mapped(x: Any) -> Any:
        return function(x) if type(x) is int else tuple(map(mapped, x)) if type(x) is tuple else x

    return mapped(tuple(args)), {name: mapped(x) for name, x in (kwargs or {}).items()}


def tensor_type(tensor: Tensor, free_axis: int | None) -> tuple[Any, ...]:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        return (type(tensor),)
    sizes: Any = tensor.shape
    if free_axis is not None:
        sizes = (*sizes[:free_axis], None, *sizes[free_axis + 1 :])
    return sizes, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad


class Snapshot:
    """Two calls with equal keys differ only in what `leaves` hold, the rows of `batched`, and `integers`."""

    def __init__(self, module: nn.Module, args: Any = (), kwargs: Any = None) -> None:
        self.leaves: list[Any] = []
        """Modules, tensors and graphs, each once."""
        self.graphs: list[Any] = []
        self.batched: list[tuple[Tensor, int]] = []
        """The tensors other than parameters and buffers, each with the axis of its rows."""
        self.integers: list[int] = []
        self.has_structure = False
        """Whether there is a graph, or a tensor that may stand for one."""
        self.is_lazy = False
        """Whether some parameter is yet to get its shape."""
        self.opaque: list[Any] = []
        """Objects that the key knows only by identity, and which must outlive it."""
        self._key: list[Any] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._buffer_ids: set[int] = set()
        self._visit(module, 0)
        self.num_owned = len(self.leaves)
        """How many of the leaves belong to the module rather than the arguments."""
        self._visit(map_integers(lambda x: self.integers.append(x) or int, args, kwargs), 0)  # type: ignore[func-returns-value]
        self.key = tuple(self._key)

    def same_as(self, other: "Snapshot") -> bool:
        return (self.key, self.integers) == (other.key, other.integers) and all(
            a is b for a, b in zip(self.leaves, other.leaves, strict=True)
        )

    def _visit(self, x: Any, depth: int) -> None:
        kind, key = type(x), self._key
        if kind in _PLAIN or issubclass(kind, np.generic):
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
            key.append(tensor_type(x, self._free_axis(x)))
        elif isinstance(x, nn.Module):
            self.leaves.append(x)
            self._buffer_ids.update(map(id, vars(x)[BUFFERS].values()))
            key.append(is_hooked(x))
            self._visit_items(vars(x), depth, BOOKKEEPING)
        elif isinstance(x, dict):
            self._visit_items(x, depth)
        elif is_graph(x):
            self.leaves.append(x)
            self.graphs.append(x)
            self.has_structure = True
            key.append(x.device)
            if not isinstance(x, Graph):
                key += (x.is_block, x.idtype, tuple(x.ntypes), tuple(x.canonical_etypes))
        elif isinstance(x, list | set | frozenset):
            self._visit(tuple(x), depth)
        elif isinstance(x, np.ndarray):
            key += (x.shape, x.dtype, xxhash.xxh3_128_intdigest(x.tobytes()))
        elif isinstance(x, weakref.ref):
            self._visit(x(), depth)
        elif isinstance(x, functools.partial):
            self._visit((x.func, x.args, x.keywords), depth)
        elif isinstance(x, Mapping) and depth < _MAX_OBJECT_DEPTH and not hasattr(x, "__dict__"):
            self.opaque.append(x)
            self._visit_items(x, depth + 1)
        elif (
            isinstance(x, _CODE)
            or type(x).__module__ == _PYG_SIGNATURES
            or depth >= _MAX_OBJECT_DEPTH
            or not (fields := _fields(x))
        ):
            self.opaque.append(x)
            key.append(id(x))
        else:
            self._visit_items(fields, depth + 1)

    def _free_axis(self, x: Tensor) -> int | None:
        if type(x) is not Tensor or x.is_nested:
            self.is_lazy |= nn.parameter.is_lazy(x)
            self.has_structure |= not isinstance(x, nn.Parameter)
            return None
        self.has_structure |= is_ids(x) or x.layout != torch.strided
        if not x.dim() or id(x) in self._buffer_ids:
            return None
        # Two rows of ids are an edge_index.
        self.batched.append((x, int(x.dim() == 2 and x.shape[0] == 2 and x.dtype in (torch.int32, torch.int64))))
        return self.batched[-1][1]

    def _visit_items(self, items: Mapping[Any, Any], depth: int, skipped: frozenset[str] = frozenset()) -> None:
        """This runs on every call, so plain values are taken in bulk."""
        values = tuple(items.values())
        layout = _layout(tuple(items), tuple(map(type, values)), skipped)
        self._key += (layout.signature, layout.plain(values))
        for position in layout.others:
            if position not in layout.dicts or values[position]:
                self._key.append(position)
                self._visit(values[position], depth)


class _Layout(NamedTuple):
    signature: str
    plain: Callable[[tuple[Any, ...]], Any]
    others: list[int]
    dicts: set[int]


@functools.lru_cache(4096)
def _layout(names: tuple[Any, ...], kinds: tuple[type, ...], skipped: frozenset[str]) -> _Layout:
    kept = [i for i, name in enumerate(names) if name not in skipped]
    plain = [i for i in kept if kinds[i] in _PLAIN]
    return _Layout(
        repr([(names[i], id(kinds[i])) for i in kept]),
        operator.itemgetter(*plain) if plain else lambda values: (),
        [i for i in kept if kinds[i] not in _PLAIN],
        {i for i in kept if kinds[i] in (dict, OrderedDict)},
    )


def _fields(x: object) -> dict[str, Any]:
    slots = [
        name
        for kind in type(x).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(x, name)
    ]
    return {**getattr(x, "__dict__", {}), **{name: getattr(x, name) for name in slots}}
