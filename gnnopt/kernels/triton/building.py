"""Builds Triton functions side by side, ahead of their first launch, which then finds them in Triton's own cache."""

import contextvars
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from gnnopt.kernels.triton import modules
from gnnopt.log import timed


class Build(NamedTuple):
    """One function of a generated module, as it is launched on tensors that 32 bits can index."""

    source: str
    name: str
    types: tuple[torch.dtype, ...]
    """Of its tensors."""
    rows: int
    warps: int

    def start(self) -> Any:
        function = getattr(modules.load_module(self.source), self.name)
        settings = {"ROWS": self.rows, "INDEX": tl.int32, "num_warps": self.warps, **modules.OPTIONS}
        return function.warmup(*self.types, 0, grid=(1,), **settings)


def build_all(builds: Iterable[Build], device: torch.device) -> None:
    """One that fails here fails again at its launch, aloud."""
    pool = ThreadPoolExecutor(os.cpu_count())

    def build() -> None:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            for x in builds:
                x.start()

    try:
        with timed("building kernels"), torch.cuda.device(device if device.type == "cuda" else -1):
            # Triton's mode cannot be nested in the caller's, and in 3.6 it stays on after an interrupt.
            contextvars.Context().run(build)
    finally:
        pool.shutdown(cancel_futures=True)
