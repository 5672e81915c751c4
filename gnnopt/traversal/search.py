"""`ops.bfs`."""

import contextlib
import functools
import math
import operator
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.allocation import empty
from gnnopt.graph.formats import cut
from gnnopt.graph.kinds import structure_of
from gnnopt.graph.structure import Structure, checked_ids
from gnnopt.runtime import backends
from gnnopt.switches import check_backend
from gnnopt.traversal.cpu.search import CpuSearch
from gnnopt.traversal.reference import Search
from gnnopt.traversal.workers import Level, Policy

_WORD = 64
_FEWEST_TO_SHARE = 8


def bfs(
    graph: Any, sources: Any, *, max_hops: int | None = None, method: str = "auto", backend: str = "auto"
) -> Tensor:
    """Hops along src → dst as int32, or -1 where there is no path: [nodes] for an int, [sources, nodes] for a tensor.

    Args:
        graph: a `gnnopt.Graph`, or a `DGLGraph` with one type of node and edge. The result is on its device.
        max_hops: nodes further than this get -1.
        method: "slices" uses the bit format at every level; "auto" uses whatever is fastest.
        backend: as for `gnnopt.compile`.
    """
    structure, engine, limit = prepare(graph, max_hops, backend)
    if method not in ("auto", "slices"):
        raise ValueError(f"unknown method {method!r}; choose from auto, slices")
    count = structure.counts["dst"]
    if type(sources) is int and 0 <= sources < count:
        return engine.search(structure, np.array([sources], np.int32), limit, method == "slices", None, None)
    given = sources.numpy(force=True) if isinstance(sources, Tensor) else np.asarray(sources)
    ids = checked_ids("sources", given.reshape(1) if given.ndim == 0 else given, count)
    if given.ndim == 0:
        return engine.search(structure, ids, limit, method == "slices", None, None)
    hops = allocate((len(ids), count), graph.device)
    if method == "auto" and isinstance(engine, CpuSearch) and len(ids) >= _FEWEST_TO_SHARE:
        engine.search_many(
            structure, jobs(np.array([0]), np.array([count]), np.array([len(ids)]), 0, count), ids, limit, hops
        )
        return hops
    for i, row in enumerate(hops):
        row.copy_(engine.search(structure, ids[i : i + 1], limit, method == "slices", None, None))
    return hops


def traced(
    graph: Any,
    source: int,
    *,
    max_hops: int | None = None,
    method: str = "auto",
    backend: str = "auto",
    policy: Policy | None = None,
) -> tuple[Tensor, list[Level]]:
    """As `bfs` from one source, with a record of each level."""
    structure, engine, limit = prepare(graph, max_hops, backend)
    levels: list[Level] = []
    ids = checked_ids("source", [source], structure.counts["dst"])
    return engine.search(structure, ids, limit, method == "slices", policy, levels), levels


def prepare(graph: Any, max_hops: int | None, backend: str) -> tuple[Structure, Search, int]:
    check_backend(backend)
    structure = structure_of(graph)
    if not graph.is_homogeneous:
        raise ValueError("a search needs a graph with one type of node")
    limit = -1 if max_hops is None else min(_hop_count(max_hops), structure.counts["dst"])
    return structure, _engine(backend, graph.device, os.environ.get("CC")), limit


def _hop_count(given: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(given, bool) and (hops := operator.index(given)) >= 0:
            return hops
    raise ValueError(f"the number of hops must be an integer of at least 0, not {given!r}")


@functools.cache
def _engine(backend: str, device: torch.device, compiler: str | None) -> Search:
    if (chosen := backends.select_or_warn(backend, device, "Searches run in NumPy, slowly.")) is None:
        return Search(device)
    if chosen.toolchain:
        return CpuSearch(chosen.toolchain)
    from gnnopt.traversal.triton.tried import TriedSearch

    return TriedSearch(device)


def allocate(shape: tuple[int, ...], device: torch.device) -> Tensor:
    needed = 4 * math.prod(shape)
    memory = (
        torch.cuda.mem_get_info(device)[1]
        if device.type == "cuda"
        else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    if needed > memory * 3 // 4:
        sizes = (
            f"a result of shape {list(shape)} needs {needed / 2**30:,.0f} GiB, of this device's {memory / 2**30:,.0f}"
        )
        raise MemoryError(f"{sizes}; ask for fewer at a time")
    return empty(shape, torch.int32, device)


def jobs(firsts: np.ndarray, sizes: np.ndarray, sources: np.ndarray, spacing: int, stride: int) -> np.ndarray:
    """For ranges of nodes, each with its number of sources and with its result `spacing` after the last one's."""
    ends = np.cumsum(sources)
    _, _, owner, begin, end = cut(ends - sources, ends, np.full(len(ends), _WORD))
    places = owner * spacing + (begin - (ends - sources)[owner]) * stride
    return np.stack([firsts[owner], sizes[owner], begin, end - begin, places], axis=1)
