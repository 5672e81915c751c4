"""Calls search.c and reach.c, and answers a search's requests with threads."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.formats import Adjacency, Ids
from gnnopt.graph.structure import Side, Structure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import call, shipped
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.traversal.reference import Neighbourhood, Search
from gnnopt.traversal.slices import slices_of
from gnnopt.traversal.workers import PATIENCE, Allocator, Field, Level, Policy

LOAD_PER_WORKER = 100_000
_STEPS = ("push", "pull", "sparse slices", "dense slices")
_SEARCH, _REACH = (Path(__file__).with_name(name) for name in ("search.c", "reach.c"))
_STATE_WORDS = 41
_HOST = ctypes.c_int64(0)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "gnnopt-search")


def start_thread(work: Callable[[], Any]) -> Future[Any]:
    return _pool(os.getpid()).submit(work)


def _likely(graph: Structure) -> Ids:
    (offsets, neighbours, _), degrees = graph.adjacency("dst"), np.diff(graph.adjacency("src").offsets)
    likely, filled = np.arange(len(degrees), dtype=np.int32), np.diff(offsets) > 0
    ranked = degrees[neighbours[: graph.num_edges]].astype(np.int64) << 31 | neighbours[: graph.num_edges]
    likely[filled] = np.maximum.reduceat(ranked, offsets[:-1][filled]) & 2**31 - 1
    return likely


def _fours(outgoing: Adjacency) -> Ids | None:
    """For a graph of low, even degree: a fixed four neighbours, padded with the node itself, spare a branch."""
    degrees, nodes = np.diff(outgoing.offsets), np.arange(len(outgoing.offsets) - 1, dtype=np.int32)
    if degrees.max(initial=0) > 64 or np.count_nonzero(degrees > 4) > len(degrees) // 8:
        return None
    fours = np.stack(
        [np.where(k < degrees, outgoing.neighbours[outgoing.offsets[:-1] + k], nodes) for k in range(4)], 1
    )
    fours[degrees > 4, 3] = -1
    return fours


class _Memory:
    """A `search_t` of search.c with its board and buffers, which one search after another can use."""

    def __init__(self, nodes: int, edges: int, formats: list[int], arrays: Any) -> None:
        self.queue, self._arrays = np.empty(nodes + 1, np.int32), arrays
        self._groups = np.zeros(nodes // 16 + 1, np.uint16), np.empty(nodes // 16 + 1, np.int32)
        state = np.zeros(_STATE_WORDS + len(Field), np.int64)
        buffers = [x.ctypes.data for x in (*self._groups, self.queue, state[_STATE_WORDS:])]
        state[5:20] = nodes, edges, *formats, *buffers
        self.words, self.fresh, self.address = state.data, state.copy().data, ctypes.c_void_p(state.ctypes.data)
        self.board = self.words[_STATE_WORDS:]


class CpuSearch(Search):
    def __init__(self, toolchain: Toolchain) -> None:
        super().__init__(torch.device("cpu"))
        fields = {field.name: field.value for field in Field}
        self._toolchain, self._work = toolchain, shipped(toolchain, _SEARCH, PATIENCE=PATIENCE, **fields).work

    def _lists(self, graph: Structure) -> list[Ids]:
        return [ids for side in ("src", "dst") for ids in edges.adjacency(self._toolchain, graph, side)[:2]]

    def _formats(self, graph: Structure, by_slices: bool) -> tuple[list[int], Any]:
        arrays: list[Any] = [*[None] * 6, *(x.numpy() for x in slices_of(graph))] if by_slices else self._lists(graph)
        arrays += [] if by_slices else [_likely(graph), _fours(graph.adjacency("src")), None, None, None]
        return [0 if x is None else x.ctypes.data for x in arrays], arrays

    def search(
        self,
        graph: Structure,
        sources: Ids,
        max_hops: int,
        by_slices: bool,
        policy: Policy | None,
        trace: list[Level] | None,
    ) -> Tensor:
        """Hops from the nearest of some distinct sources."""
        count = graph.counts["dst"]
        spare: list[_Memory] = graph.cache.get(("spare searches", by_slices), list)
        try:
            memory = spare.pop()
        except IndexError:
            memory = _Memory(
                count, graph.num_edges, *graph.cache.get(("search", by_slices), lambda: self._formats(graph, by_slices))
            )
        hops, entries = torch.empty(count, dtype=torch.int32), None if trace is None else np.empty((count, 5), np.int64)
        words, board, address = memory.words, memory.board, memory.address
        memory.queue[: len(sources)] = sources
        words[:] = memory.fresh
        words[0], words[1], words[2], words[3] = (
            hops.data_ptr(),
            0 if entries is None else entries.ctypes.data,
            max_hops,
            len(sources),
        )
        started = []

        # A thread keeps the memory alive, so one that starts late finds a finished search and nobody waits for it.
        def start(worker: int, held: Any = (memory, hops, entries)) -> None:
            started.append(start_thread(lambda: (self._work(address, ctypes.c_int64(worker)), held)[0]))

        allocator = Allocator(board, policy or Policy(torch.get_num_threads(), LOAD_PER_WORKER), start)
        try:
            while not self._work(address, _HOST):
                allocator.poll()
        finally:
            board[Field.STOP] = 1
        if trace is not None and entries is not None:
            trace += [
                Level(n, load, _STEPS[step], w, ns / 1e9) for n, load, step, w, ns in entries[: words[4]].tolist()
            ]
        if not started:
            spare.append(memory)
        return hops

    def search_many(self, graph: Structure, jobs: np.ndarray, sources: Ids, max_hops: int, out: Tensor) -> None:
        """`jobs` are those of reach.c."""
        lists, threads = np.array([ids.ctypes.data for ids in self._lists(graph)]), torch.get_num_threads()
        # Back in Python after a bounded amount of work, an interrupt can be taken.
        at_once = threads * max(2**20 // int(jobs[:, 1].max(initial=1)), 1)
        for start in range(0, len(jobs), at_once):
            some = np.ascontiguousarray(jobs[start : start + at_once], np.int64)
            args = threads, lists, some, len(some), sources, max_hops, out, out.shape[-1]
            if call(shipped(self._toolchain, _REACH).search_many, *args):
                raise MemoryError("a search could not allocate its working memory")

    def neighbourhood(self, graph: Structure, side: Side, seeds: Ids, hops: int) -> Neighbourhood:
        """Takes time in proportion to the result: the marks on nodes are kept with the graph, and wiped after use."""
        library, count = shipped(self._toolchain, _REACH), graph.counts["dst"]
        lists = edges.adjacency(self._toolchain, graph, side)
        spare: list[tuple[Ids, Ids]] = graph.cache.get("spare marks", list)
        try:
            marks, queue = spare.pop()
        except IndexError:
            marks, queue = np.full(count, -1, np.int32), np.empty(count + 1, np.int32)
        found = call(library.reach, *lists[:2], seeds, len(seeds), hops, marks, queue)
        nodes, distances = np.sort(queue[:found]), np.empty(found, np.int32)
        candidates = call(library.number, lists.offsets, nodes, found, marks, distances)
        # For a large part of the graph, one pass over all edges costs less than sorting its own.
        listed: Any = 0
        if 3 * candidates < graph.num_edges:
            listed = np.empty(candidates + 1, np.int32)
            listed = listed[: call(library.list_edges, *lists, nodes, found, marks, listed)]
            listed.sort()
        scanned = len(listed) if isinstance(listed, np.ndarray) else graph.num_edges
        room = min(scanned, candidates) + 1
        (src, dst), ids = np.empty((2, room), np.int32), np.empty(room, np.int64)
        kept = call(library.induce, scanned, listed, *graph.ends.values(), marks, src, dst, ids)
        marks[nodes] = -1
        spare.append((marks, queue))
        return Neighbourhood(nodes.astype(np.int64), distances, ids[:kept], src[:kept], dst[:kept])
