"""Launches search_kernel.py, and answers its requests with streams."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.formats import Ids
from gnnopt.graph.structure import Structure
from gnnopt.kernels.triton import bit_mma, modules
from gnnopt.traversal.reference import Search
from gnnopt.traversal.slices import WIDTH, slices_of
from gnnopt.traversal.triton import search_kernel
from gnnopt.traversal.workers import Allocator, Field, Level, Policy

WORKERS, PROGRAMS_PER_WORKER, LOAD_PER_WORKER = 8, 256, 32_768


@functools.cache
def _stream(device: torch.device, worker: int) -> Any:
    return torch.cuda.Stream(device)


class TritonSearch(Search):
    """Every step uses row slices."""

    def search(
        self,
        graph: Structure,
        sources: Ids,
        max_hops: int,
        by_slices: bool,
        policy: Policy | None,
        trace: list[Level] | None,
    ) -> Tensor:
        policy = policy or Policy(WORKERS, LOAD_PER_WORKER)
        run = functools.partial(self._run, graph, sources, max_hops, policy, trace is not None)
        # Which workers took part differs from run to run, so the check compares only the hops.
        records: list[Tensor] = []
        hops = bit_mma.run_checked(("search", trace is None), self.device, lambda native: run(records, native))[0]
        if trace is not None:
            sizes, slices = torch.bincount(hops[hops >= 0]).tolist(), slices_of(graph, self.device)
            groups = len(slices.offsets) - 1
            for nodes, (active, workers) in zip(sizes, records[-1][: len(sizes)].tolist(), strict=True):
                step = "dense slices" if 4 * active > groups else "sparse slices"
                trace.append(Level(nodes, active * slices.size // groups, step, workers, None))
        return hops

    def _run(
        self,
        graph: Structure,
        sources: Ids,
        max_hops: int,
        policy: Policy,
        traced: bool,
        records: list[Tensor],
        native: bool,
    ) -> Sequence[Tensor]:
        device, count, slices = self.device, graph.counts["dst"], slices_of(graph, self.device)
        groups, (active, which) = len(slices.offsets) - 1, np.unique(sources // WIDTH, return_inverse=True)
        hops = torch.full((count,), -1, dtype=torch.int32, device=device)
        frontiers, queues = torch.zeros((2, 2 * groups), dtype=torch.int32, device=device)
        hops[torch.from_numpy(sources).to(device)], queues[: len(active)] = 0, torch.from_numpy(active)
        frontiers[queues[: len(active)]] = torch.from_numpy(np.bincount(which, 1 << sources % WIDTH)).to(frontiers)
        tickets = -(-groups // search_kernel.DENSE_GROUPS.value) if 4 * len(active) > groups else len(active)
        state = torch.tensor([tickets, tickets, 0, len(active), 0, max_hops == 0 or not tickets, 1, 0], device=device)
        record = torch.tensor([len(active), 1], device=device).repeat(count + 1, 1) if traced else None
        records += [] if record is None else [record]
        is_concurrent = device.type == "cuda" and not modules.INTERPRETED
        board = torch.zeros(len(Field), dtype=torch.int64, pin_memory=is_concurrent)
        args = [state, board, record, hops, frontiers, queues, *slices, groups, slices.size, max_hops]

        def launch(worker: int) -> None:
            grid = (PROGRAMS_PER_WORKER if is_concurrent else 2,)
            modules.launch(search_kernel.work, grid, [*args, worker], NATIVE=native, num_warps=1)

        if not is_concurrent:
            # The interpreter runs one program at a time, so every answer comes after the search has ended.
            allocator = Allocator(board.numpy(), policy, launch)
            launch(0)
            allocator.poll()
            return [hops]
        ready, streams = torch.cuda.current_stream(device).record_event(), []

        def start(worker: int) -> None:
            streams.append(stream := _stream(device, worker))
            stream.wait_event(ready)
            with torch.cuda.stream(stream):
                launch(worker)

        allocator = Allocator(board.numpy(), policy, start)
        try:
            start(0)
            while not streams[0].query():
                allocator.poll()
        finally:
            board[Field.STOP] = 1
            for stream in streams:
                stream.synchronize()
        return [hops]
