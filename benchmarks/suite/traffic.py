"""Counts the bytes that a compiled step moves, as if there were no cache.

Each operator and kernel reads its operands and writes its results once. Each sweep also reads a neighbour's id on
every edge, and each row that it gathers from that neighbour.
"""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor

from gnnopt.compat import operators as private
from gnnopt.compat.state import TorchDispatchMode
from gnnopt.compat.tensors import pytree
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.cpu import dense
from gnnopt.kernels.cpu.launch import CpuCode
from gnnopt.kernels.plan import edge_values
from gnnopt.profiling.measure import Contender


def _bytes(*operands: Any) -> int:
    tensors = [x for x in pytree.tree_leaves(operands) if isinstance(x, Tensor)]
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__ and func is not private.unsafe_view.default:
            self.total += _bytes(args, result)
        return result

    def product(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self.total += _bytes(args, result)
            return result

        return counted

    def kernel(self, function: Callable[..., None]) -> Callable[..., None]:
        def counted(code: CpuCode, position: int, graph: Any, rows: int, buffers: list[Tensor]) -> None:
            kernel = code.schedule.kernels[position]
            stashed: set[Value] = set()
            for sweep in kernel.sweeps:
                reached = edge_values(sweep.roots(), stashed)
                gathered = sum(x.size for x in reached if x.op is Op.GATHER and x.attr != kernel.side)
                self.total += graph.num_edges * (4 + gathered * code.region.dtype.itemsize)
                stashed.update(sweep.stash)
            self.total += _bytes(buffers)
            function(code, position, graph, rows, buffers)

        return counted


def counted_bytes(step: Contender) -> int:
    counter = _Counter()
    with contextlib.ExitStack() as stack:
        for name in ("product", "transposed"):
            stack.enter_context(mock.patch.object(dense, name, counter.product(getattr(dense, name))))
        stack.enter_context(mock.patch.object(CpuCode, "call", counter.kernel(CpuCode.call)))
        with counter:
            step()
    return counter.total
