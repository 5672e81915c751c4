"""Finds a kernel's fastest settings by timing it on the device, once for each kind of device and size of graph.

The answer is kept in Triton's own cache beside the machine code. An entry that cannot be read is searched for again.
"""

import contextlib
import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from gnnopt.kernels.sequence import may_wait
from gnnopt.kernels.triton import modules
from gnnopt.kernels.triton.settings import OPTIONS, Settings
from gnnopt.log import logger

DEFAULT = Settings()
MIN_NUMBERS = 2**24
"""A kernel that gathers fewer takes about as long as its launch, and keeps the default."""

_SECONDS = 10.0
_MARGIN = 0.97
"""A smaller gain may be noise."""
_BATCHES, _LAUNCHES = 3, 3
_FILE = "gnnopt-settings-1.json"


class Timer(NamedTuple):
    device: str
    milliseconds: Callable[[Callable[[], None]], float]


def timer_for(device: torch.device) -> Timer | None:
    """None where nothing can be timed just now."""
    if device.type != "cuda" or modules.INTERPRETED or not may_wait(device):
        return None

    def milliseconds(run: Callable[[], None]) -> float:
        stream, events = torch.cuda.current_stream(device), []
        # The first run is not timed. It compiles, and keeps the device busy while the next are queued.
        for launches in (1, *[_LAUNCHES] * _BATCHES):
            for _ in range(launches):
                run()
            events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        events[-1].synchronize()
        return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / _LAUNCHES

    return Timer(torch.cuda.get_device_name(device), milliseconds)


def allowed_seconds() -> float:
    """For one kernel's search, compiling included."""
    text = os.environ.get("GNNOPT_TUNING_SECONDS") or str(_SECONDS)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ValueError(f"GNNOPT_TUNING_SECONDS must be a number of seconds, or 0 for no search, not {text!r}")


def search(
    measure: Callable[[Settings], float], seconds: float, clock: Callable[[], float] = time.monotonic
) -> dict[Settings, float]:
    """Varies one setting at a time, from the best so far. Returns all that were measured, the winner first."""
    deadline, best = clock() + seconds, DEFAULT
    times = {best: measure(best)}
    for name, options in OPTIONS.items():
        for option in options:
            if (candidate := best._replace(**{name: option})) in times or clock() >= deadline:
                continue
            try:
                times[candidate] = measure(candidate)
            except OutOfResources:
                times[candidate] = math.inf
            if times[candidate] < _MARGIN * times[best]:
                best = candidate
    return {best: times[best]} | times


def best_settings(key: Any, device: str, measure: Callable[[Settings], float]) -> Settings:
    """`key` holds all else that the answer depends on, and has the same `repr` in every process."""
    if not (seconds := allowed_seconds()):
        return DEFAULT
    cache = get_cache_manager(hashlib.sha256(repr((key, device, triton.__version__, OPTIONS)).encode()).hexdigest())
    if path := cache.get_file(_FILE):
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = Settings(**json.loads(Path(path).read_text()))
            if all(type(x) is int and x in OPTIONS[name] for name, x in stored._asdict().items()):
                return stored
    best, *_ = times = search(measure, seconds)
    logger.info("searched %d launch settings and chose %s", len(times), best, extra={"launch_times": times})
    cache.put(json.dumps(best._asdict()), _FILE, binary=False)
    return best
