"""Calls search.c and reach.c, and answers a search's requests with threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.formats import Adjacency, Ids
from gnnopt.graph.slices import slices_of
from gnnopt.graph.structure import Structure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import call, shipped
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.mailbox import Allocator, Field, Level, Policy
from gnnopt.kernels.search import Search

LOAD_PER_WORKER = 100_000
_STEPS = ("push", "pull", "sparse slices", "dense slices")
_STATE_WORDS, _LEVEL = 40, 18


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "gnnopt-search")


def start_thread(work: Callable[[], Any]) -> Future[Any]:
    return _pool(os.getpid()).submit(work)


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


class CpuSearch(Search):
    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain, self._work = toolchain, shipped(toolchain, "search.c").work

    def _lists(self, graph: Structure) -> list[Ids]:
        library = shipped(self._toolchain, "edges.c")
        return [ids for side in ("src", "dst") for ids in edges.adjacency(library, graph, side)[:2]]

    def _formats(self, graph: Structure, by_slices: bool) -> tuple[list[int], Any]:
        arrays: list[Any] = [*[None] * 5, *slices_of(graph)] if by_slices else self._lists(graph)
        arrays += [] if by_slices else [_fours(graph.adjacency("src")), None, None, None]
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
        formats = graph.cached(("search", by_slices), lambda: self._formats(graph, by_slices))[0]
        hops, queue = np.full(count, -1, np.int32), np.empty(count + 1, np.int32)
        hops[sources], queue[: len(sources)] = 0, sources
        state = np.zeros(_STATE_WORDS + len(Field), np.int64)
        mailbox, entries = state[_STATE_WORDS:], None if trace is None else np.empty((count, 5), np.int64)
        groups = (
            (np.zeros(count // 16 + 1, np.uint16), np.empty(count // 16 + 1, np.int32)) if by_slices else (None, None)
        )
        buffers = [0 if x is None else x.ctypes.data for x in (*groups, hops, queue, mailbox, entries)]
        state[:_LEVEL] = count, graph.num_edges, max_hops, *formats, *buffers, len(sources)

        # A thread keeps the memory alive, so one that starts late finds a finished search and nobody waits for it.
        def helper(worker: int, held: Any = (graph, groups, hops, queue, entries)) -> None:
            call(self._work, state, worker)

        policy = policy or Policy(torch.get_num_threads(), LOAD_PER_WORKER)
        allocator = Allocator(mailbox, policy, lambda worker: start_thread(functools.partial(helper, worker)))
        try:
            while not call(self._work, state, 0):
                allocator.poll()
        finally:
            mailbox[Field.STOP] = 1
        if trace is not None and entries is not None:
            trace += [
                Level(n, load, _STEPS[step], w, ns / 1e9) for n, load, step, w, ns in entries[: state[_LEVEL]].tolist()
            ]
        return torch.from_numpy(hops)

    def search_many(self, graph: Structure, jobs: np.ndarray, sources: Ids, max_hops: int, out: Tensor) -> None:
        """`jobs` are those of reach.c."""
        lists, threads = np.array([ids.ctypes.data for ids in self._lists(graph)]), torch.get_num_threads()
        # Back in Python after a bounded amount of work, an interrupt can be taken.
        at_once = threads * max(2**20 // int(jobs[:, 1].max(initial=1)), 1)
        for start in range(0, len(jobs), at_once):
            some = np.ascontiguousarray(jobs[start : start + at_once], np.int64)
            args = threads, lists, some, len(some), sources, max_hops, out, out.shape[-1]
            if call(shipped(self._toolchain, "reach.c").search_many, *args):
                raise MemoryError("a search could not allocate its working memory")

    def induce(self, graph: Structure, candidates: Ids | None, new_ids: Ids) -> tuple[Ids, Ids, np.ndarray]:
        count = graph.num_edges if candidates is None else len(candidates)
        (src, dst), ids = np.empty((2, count + 1), np.int32), np.empty(count + 1, np.int64)
        args = count, 0 if candidates is None else candidates, *graph.ends.values(), new_ids, src, dst, ids
        kept = call(shipped(self._toolchain, "reach.c").induce, *args)
        return src[:kept], dst[:kept], ids[:kept]
