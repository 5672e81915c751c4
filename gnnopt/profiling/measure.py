"""Time and peak memory of a training step."""

import ctypes
import gc
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

Contender = Callable[[], list[Tensor]]
"""Does the work that is measured, and returns what is to be compared."""

_M_MMAP_THRESHOLD = -3


def relative_error(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The largest difference in norm between corresponding tensors, relative to the second."""
    errors = [(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).max())


def median_seconds(steps: Sequence[Callable[[], object]], rounds: int, burst: float = 0.2) -> list[float]:
    """Each warm step's median time. They take turns, `burst` seconds each, so that drift affects all alike."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, times in zip(steps, samples, strict=True):
            deadline = time.perf_counter() + burst
            while (start := time.perf_counter()) < deadline:
                step()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def peak_bytes(make_step: Callable[[], Callable[[], object]]) -> int | None:
    """How far resident memory rises over a warm step, in a fresh process. None except on Linux.

    `make_step` must be picklable.
    """
    if sys.platform != "linux":
        return None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_here, make_step).result()


def _peak_here(make_step: Callable[[], Callable[[], object]]) -> int:
    # Freed tensors must go back to the system, or the allocator's spare memory would hide a warm step's needs.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
    step = make_step()
    step()
    step()
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    step()
    return status_bytes("VmHWM") - before


def status_bytes(field: str) -> int:
    """One of Linux's figures for this process."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])
