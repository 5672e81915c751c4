"""Functions that guards call. They stand apart from capture, which a stored plan then need not import."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from gnnopt.compat.tensors import has_hooks
from gnnopt.graph.graph import Graph


def are_apart(count: int, *given: Tensor | np.ndarray) -> bool:
    """Whether the first `count` overlap no other. Two storages can, as when both were made from one array."""
    furthest = [0, 0]
    for start, end, is_read in sorted([(*_addresses(x), i >= count) for i, x in enumerate(given)]):
        if start < end and start < (furthest[0] if is_read else max(furthest)):
            return False
        furthest[is_read] = max(furthest[is_read], end)
    return True


def _addresses(x: Tensor | np.ndarray) -> tuple[int, int]:
    if isinstance(x, np.ndarray):
        while isinstance(x.base, np.ndarray):
            x = x.base
        return x.ctypes.data, x.ctypes.data + x.nbytes
    if type(x) not in (Tensor, nn.Parameter):
        return 0, 0  # A shard's ids pass for a tensor, and have no memory.
    start = (storage := x.untyped_storage()).data_ptr()
    return start, start + storage.nbytes() * bool(start)


def is_ordinary(real: Tensor) -> bool:
    """Whether a copy back into it does what writing to it would."""
    return real.is_contiguous() and not (real.is_leaf and real.requires_grad)


def is_bare_leaf(x: Tensor, is_end: bool) -> bool:
    return (x.is_leaf or (is_end and not x.retains_grad)) and not has_hooks(x)


def signature(graph: Any) -> tuple[Any, ...]:
    if isinstance(graph, Graph):
        return ()
    return graph.is_block, graph.idtype, tuple(graph.ntypes), tuple(graph.canonical_etypes)
