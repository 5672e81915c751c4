"""The peak memory of a step, and running out of memory without being killed."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator

import psutil
import torch

from gnnopt.memory import free_bytes

_HEADROOM = 0.9
_REFUSALS = re.compile(r"can't allocate memory|not enough memory|out of memory|bad_alloc|Cannot allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_REFUSALS.search(str(error)))


def peak_tensor_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator holds during `step`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # Otherwise torch's profiler logs its start and stop on stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as recording:
        step()
    assert recording.kineto_results is not None
    events = sorted(
        (x for x in recording.kineto_results.events() if x.name() == "[memory]"), key=lambda x: x.start_ns()
    )
    return max(itertools.accumulate((x.nbytes() for x in events), initial=0))


@contextlib.contextmanager
def bounded(limit: int | None, device: torch.device) -> Iterator[None]:
    """Make an allocation fail once `limit` more bytes, or nearly all that are free, are in use.

    Linux grants more than it has and kills the process later. A GPU's allocator refuses by itself.
    """
    if sys.platform != "linux" or device.type != "cpu":
        if limit is not None:
            raise ValueError("a memory limit can be set only for the CPU, on Linux")
        yield
        return
    import resource

    free = free_bytes()
    allowed = psutil.Process().memory_info().data + min(int(_HEADROOM * free), limit or free)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    ceiling = min([allowed, *(most for most in before if most != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_DATA, (ceiling, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
