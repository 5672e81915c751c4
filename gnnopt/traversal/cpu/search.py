"""Calls search.c and reach.c, and answers a search's requests with threads."""

import contextlib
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
from gnnopt.graph.structure import SIDES, Side, Structure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import call, shipped
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.traversal.cpu.subgraph import Walk
from gnnopt.traversal.reference import Neighbourhood, Search
from gnnopt.traversal.slices import slices_of
from gnnopt.traversal.workers import PATIENCE, Allocator, Field, Level, Policy

LOAD_PER_WORKER = 100_000
_STEPS = ("push", "pull", "sparse slices", "dense slices", "dense push")
_SEARCH, _REACH = (Path(__file__).with_name(name) for name in ("search.c", "reach.c"))
_STATE_WORDS = 48
_HOST = ctypes.c_int64(0)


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


class _Memory:
    """A `search_t` of search.c with its board and buffers, which one search after another can use."""

    def __init__(self, graph: Structure, formats: list[Any], workers: int) -> None:
        nodes = graph.counts["dst"]
        # Whole cache lines keep the workers' bitmaps apart.
        words = nodes // 512 * 16 + 16
        self.queue, self.workers = np.empty(nodes + 1, np.int32), workers
        self.helping: set[int] = set()
        state = np.zeros(_STATE_WORDS + len(Field), np.int64)
        self._arrays = [
            *formats,
            np.zeros(nodes // 16 + 1, np.uint16),
            np.zeros((1 + workers, words), np.uint32),
            np.empty(nodes // 16 + 1, np.int32),
            self.queue,
            state[_STATE_WORDS:],
        ]
        state[5:24] = nodes, graph.num_edges, words, *(0 if x is None else x.ctypes.data for x in self._arrays)
        self.words, self.fresh, self.address = state.data, state.copy().data, ctypes.c_void_p(state.ctypes.data)
        self.board = self.words[_STATE_WORDS:]


class CpuSearch(Search):
    def __init__(self, toolchain: Toolchain) -> None:
        super().__init__(torch.device("cpu"))
        fields = {field.name: field.value for field in Field}
        self._toolchain, self._library = toolchain, shipped(toolchain, _SEARCH, PATIENCE=PATIENCE, **fields)
        self._work = self._library.work

    def _lists(self, graph: Structure, side: Side) -> Adjacency:
        return edges.adjacency(self._toolchain, graph, side)

    def _masks(self, graph: Structure, side: Side, likely: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        nodes, lists, outgoing = graph.counts["dst"], self._lists(graph, side), self._lists(graph, "src")
        offsets, scratch = np.empty(nodes + 1, np.uint32), np.zeros((nodes // 32 + 1, 2), np.uint32)
        masks = np.empty((graph.num_edges + 3 * nodes + 1, 2), np.uint32)
        call(self._library.build_masks, nodes, *lists[:2], outgoing.offsets, scratch, offsets, masks, likely)
        masks.resize((4 * int(offsets[-1]), 2), refcheck=False)
        return offsets, masks

    def _spreads_slowly(self, graph: Structure) -> bool:
        """As a road network or a grid does, whose frontiers never grow wide enough for bitmaps."""
        seeds = np.arange(0, graph.counts["dst"], graph.counts["dst"] // 16 + 1, dtype=np.int32)
        return len(Walk(self._toolchain, graph, "src")(seeds, 12).nodes) <= 1500 * len(seeds)

    def _formats(self, graph: Structure, by_slices: bool) -> list[Any]:
        if by_slices:
            return [*[None] * 8, *(x.numpy() for x in slices_of(graph))]
        lists = self._lists(graph, "src")
        if (fours := _fours(lists)) is not None and self._spreads_slowly(graph):
            return [*lists[:2], fours, *[None] * 8]
        likely = np.empty((graph.counts["dst"], 2), np.uint32)
        (out_offsets, outs), (in_offsets, ins) = self._masks(graph, "src"), self._masks(graph, "dst", likely)
        return [*lists[:2], None, out_offsets, in_offsets, outs, ins, likely, None, None, None]

    def _memory(self, graph: Structure, by_slices: bool, workers: int, spare: list[_Memory]) -> _Memory:
        """Memory that a worker has yet to leave is given up to it."""
        with contextlib.suppress(IndexError):
            if not (memory := spare.pop()).helping and memory.workers >= workers:
                return memory
        return _Memory(graph, graph.cache.get(("search", by_slices), lambda: self._formats(graph, by_slices)), workers)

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
        count, policy = graph.counts["dst"], policy or Policy(torch.get_num_threads(), LOAD_PER_WORKER)
        spare: list[_Memory] = graph.cache.get(("spare searches", by_slices), list)
        memory = self._memory(graph, by_slices, policy.most, spare)
        hops = torch.empty(count, dtype=torch.int32, device=self.device)
        entries = None if trace is None else np.empty((count, 5), np.int64)
        words, board, address = memory.words, memory.board, memory.address
        memory.queue[: len(sources)] = sources
        words[:] = memory.fresh
        words[0], words[1], words[2], words[3] = (
            hops.data_ptr(),
            0 if entries is None else entries.ctypes.data,
            max_hops,
            len(sources),
        )

        # A thread keeps the memory alive, so one that starts late finds a finished search and nobody waits for it.
        def assist(worker: int, held: Any = (hops, entries)) -> None:
            self._work(address, ctypes.c_int64(worker))
            memory.helping.remove(worker)

        def start(worker: int) -> None:
            # One that was released may not have left yet, and two must not share a bitmap.
            if worker not in memory.helping:
                memory.helping.add(worker)
                start_thread(functools.partial(assist, worker))

        allocator = Allocator(board, policy, start)
        try:
            while not self._work(address, _HOST):
                allocator.poll()
        finally:
            board[Field.STOP] = 1
        if trace is not None and entries is not None:
            trace += [
                Level(n, load, _STEPS[step], w, ns / 1e9) for n, load, step, w, ns in entries[: words[4]].tolist()
            ]
        spare.append(memory)
        return hops

    def search_many(self, graph: Structure, jobs: np.ndarray, sources: Ids, max_hops: int, out: Tensor) -> None:
        """`jobs` are those of reach.c."""
        lists = np.array([x.ctypes.data for side in SIDES for x in self._lists(graph, side)[:2]])
        threads = torch.get_num_threads()
        # Back in Python after a bounded amount of work, an interrupt can be taken.
        at_once = threads * max(2**20 // int(jobs[:, 1].max(initial=1)), 1)
        for start in range(0, len(jobs), at_once):
            some = np.ascontiguousarray(jobs[start : start + at_once], np.int64)
            args = threads, lists, some, len(some), sources, max_hops, out, out.shape[-1]
            if call(shipped(self._toolchain, _REACH).search_many, *args):
                raise MemoryError("a search could not allocate its working memory")

    def neighbourhood(self, graph: Structure, side: Side, seeds: Ids, hops: int) -> Neighbourhood:
        spare: list[Walk] = graph.cache.get(("spare walks", side), list)
        try:
            walk = spare.pop()
        except IndexError:
            walk = Walk(self._toolchain, graph, side)
        found = walk(seeds, hops)
        spare.append(walk)
        return found
