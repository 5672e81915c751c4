"""How much memory this process can still take."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from gnnopt.words import size


def free_bytes() -> int:
    """What the machine has free, within any container's limit and the process's own."""
    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available, *(most - used.rss for most in _container_limits())]
    if sys.platform == "linux":
        import resource

        for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room.append(most - taken)
    return max(min(room), 0)


def check_size(need: float, what: str, free: int | None = None) -> None:
    """`free` is what was free when the work began."""
    free = free_bytes() if free is None else free
    if need > free:
        raise ValueError(f"{what} would take about {size(need)} of memory, and {size(free)} is free")


def _container_limits() -> Iterator[int]:
    """Those of this process's control group and its ancestors, under version 2 or 1."""
    layouts = {"": ("/sys/fs/cgroup", "memory.max"), "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in layouts:
                root, name = layouts[controller]
                for folder in (Path(group), *Path(group).parents):
                    with contextlib.suppress(OSError, ValueError):
                        yield int(Path(f"{root}{folder}", name).read_text())
