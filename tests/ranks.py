"""Processes that stay up and run functions together, as the ranks of a group on a file store and loopback."""

import datetime
import functools
import itertools
import multiprocessing
import os
import runpy
import sys
import traceback
import warnings
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

import gnnopt
from gnnopt.passes import costs

PATIENCE = 120


_load = functools.cache(runpy.run_path)


def _serve(rank, pipe, cache):
    os.environ.update(GNNOPT_CACHE_DIR=cache, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", gnnopt.FallbackWarning)
    joined = None
    while True:
        # The ranks follow the test, which may have asked for `kernels_at_any_size`.
        group, costs.REGION, (file, name), args = pipe.recv()
        try:
            if group != joined:
                if joined:
                    dist.destroy_process_group()
                store, size, seconds = joined = group
                limit = datetime.timedelta(seconds=seconds)
                dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size, timeout=limit)
            function = _load(file)[name]
            torch.manual_seed(0)
            pipe.send((None, function(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Pool:
    def __init__(self, folder, size=4):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["sharded_cases"])
        self._folder, self._stores, self._group = folder, itertools.count(), None
        # Python 3.11's server imports that without the parent's `sys.path`.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            self._workers = [self._start(rank) for rank in range(size)]

    def _start(self, rank):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(rank, theirs, os.environ["GNNOPT_CACHE_DIR"]), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    def run(self, size, function, *args, timeout=None, dying=()):
        """Each rank's result of a function at the top of some file. A `timeout` makes a group for this run alone."""
        if timeout or not self._group or self._group[1] != size:
            self._group = self._folder / f"store{next(self._stores)}", size, timeout or PATIENCE
        waiting, results, failures = {pipe: i for i, (_, pipe) in enumerate(self._workers[:size])}, [None] * size, []
        for pipe in waiting:
            pipe.send((self._group, costs.REGION, (function.__code__.co_filename, function.__name__), args))
        # Once one has failed, the others may be waiting for it.
        while waiting and (ready := wait(list(waiting), 2 if failures else PATIENCE + 10)):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    error, results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    error = self._replace(rank) or "it died"
                failures += [f"rank {rank}: {error}"] * (bool(error) != (rank in dying))
        failures += [self._replace(rank) or f"rank {rank} hangs" for rank in waiting.values()]
        if failures or timeout:
            self._group = None
        assert not failures, failures[0]
        return results

    def _replace(self, rank):
        self._workers[rank][0].kill()
        self._workers[rank] = self._start(rank)

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
