"""Tells, with none of the compiler's imports, whether a call is worth capturing. Capture has the last word."""

import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.compat.state import pop_mode
from gnnopt.compat.training import LightMode

_GRAPHS = (("dgl", "DGLGraph"), ("gnnopt.graph.graph", "Graph"), ("torch_sparse", "SparseTensor"))
_GRAPH_CODE = ("dgl._sparse_ops", "dgl.core", "gnnopt.graph.operators")
_IDS = (torch.int64, torch.int32)
_PLAIN = (Tensor, nn.Parameter)
_GATHERS = ("index", "index_select", "gather")
_SCATTERS = ("scatter", "index_add", "index_reduce", "index_put", "_index_put")
_MAX_OPERATORS, _MAX_ITEMS, _MAX_DEPTH = 5000, 32, 3


def is_given_a_graph(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A graph, a sparse matrix, two rows of ids, or two equally long vectors of ids that are not a feature's labels."""
    graphs = tuple(getattr(sys.modules.get(home), name, ()) for home, name in _GRAPHS)
    held = [x for x in vars(module).values() if isinstance(x, (Tensor, graphs))]
    given = list(_leaves([*args, *kwargs.values(), *held, *module.buffers(recurse=False)], graphs, 0))
    tensors = [x for x in given if isinstance(x, Tensor)]
    if len(tensors) < len(given) or any(x.layout is not torch.strided for x in tensors):
        return True
    lengths = [len(x) for x in tensors if x.dtype in _IDS and x.dim() == 1]
    rows = {len(x) for x in tensors if x.is_floating_point() and x.dim()}
    has_ends = any(lengths.count(n) > 1 and rows - {n} for n in lengths)
    return has_ends or any(x.dtype in _IDS and x.dim() == 2 and len(x) == 2 for x in tensors)


def _leaves(items: Iterable[Any], graphs: tuple[Any, ...], depth: int) -> Iterator[Any]:
    for _, x in zip(range(_MAX_ITEMS), items, strict=False):
        if isinstance(x, Tensor):
            yield from [x] * (not x.is_nested and not nn.parameter.is_lazy(x))
        elif isinstance(x, graphs):
            yield x
        elif depth <= _MAX_DEPTH and not isinstance(x, nn.Module | type | ModuleType):
            inner = x if isinstance(x, list | tuple) else getattr(x, "__dict__", {}).values()
            yield from _leaves(x.values() if type(x) is dict else inner, graphs, depth + 1)


class Probe(LightMode):
    """Watches an eager call for rows that are gathered into more rows, or are added up by ids."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.saw_ids = False
        self._operators, self._calls_left = 0, 4 * sum(1 for _ in module.modules()) + 16

    def keeps(self, *, is_compiled: bool) -> bool:
        """Whether a child runs eagerly too. Not one that was compiled before, nor those of a long loop."""
        self._calls_left -= 1
        self.saw_ids |= is_compiled
        if self.saw_ids or self._calls_left < 0:
            pop_mode(self)
        return self._calls_left >= 0 and not is_compiled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._operators += 1
        if not self.saw_ids and self._operators < _MAX_OPERATORS:
            self.saw_ids = _uses_ids(func, args, result) or _is_in_graph_code()
        return result


def _uses_ids(func: Any, args: Any, result: Any) -> bool:
    name = func.__name__.partition(".")[0]
    floats = [x for x in args if type(x) in _PLAIN and x.is_floating_point() and x.dim() and not x.is_nested]
    if any(x.layout is not torch.strided for x in floats) or name == "segment_reduce":
        return True
    if func.namespace != "aten":
        return bool(floats) and any(isinstance(x, Tensor) and x.dtype in _IDS for x in args)
    if name in _GATHERS:
        return bool(floats) and type(result) in _PLAIN and result.numel() > floats[0].numel()
    return name.startswith(_SCATTERS) and len(floats) > 1 and ("put" not in name or args[3:4] == (True,))


def _is_in_graph_code() -> bool:
    """DGL's kernels are no operators of torch's, which only makes their results."""
    frame: Any = sys._getframe(2)
    while frame and (module := frame.f_globals.get("__name__")) != "gnnopt.profiling.job.outermost":
        if module in _GRAPH_CODE:
            return True
        frame = frame.f_back
    return False
