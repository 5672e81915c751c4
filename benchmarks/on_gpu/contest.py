"""Times gnnopt and then its peers by CUDA events, and compares their results."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.profiling.measure import Contender, relative_error
from gnnopt.profiling.steps import clock

Figures = dict[str, Any]
# In fp32 a few near-ties at a maximum or a kink fall the other way, and each moves a whole gradient.
TOLERANCES = {"float32": 5e-3, "float16": 5e-2, "bfloat16": 2e-1}

_WARM_UP = 2
"""After the first call. gnnopt chooses between tiles and CSR at the second."""


class Entrant(NamedTuple):
    results: Contender
    prepare: Callable[[int], Callable[[], Any]]
    """From a step's number to that step. Only the step is timed."""

    @classmethod
    def of(cls, step: Contender) -> "Entrant":
        return cls(step, lambda number: step)


def check(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> float:
    """A gradient that is zero but for rounding, such as a key bias's, has no relative error to speak of."""
    largest = max(float(x.abs().max()) for x in theirs)
    pairs = [
        (a.to(b.device).double(), b.double())
        for a, b in zip(ours, theirs, strict=True)
        if not bool(a.abs().max() < 1e-4 * largest) or b.abs().max() >= 1e-4 * largest
    ]
    if not (error := relative_error(*zip(*pairs, strict=True))) <= tolerance:
        raise ValueError(f"the results differ by {error:.1e}")
    return error


def _once(device: str, step: Callable[[], Any]) -> tuple[float, int | None]:
    if device == "cpu":
        start = time.perf_counter()
        step()
        return 1000 * (time.perf_counter() - start), None
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    before.record()
    step()
    after.record()
    after.synchronize()
    return before.elapsed_time(after), torch.cuda.max_memory_allocated() - held


def measure(device: str, entrant: Entrant) -> Figures:
    """Medians of the time, and of the rise in peak memory, over at least 5 warm steps; more if they are quick."""
    if device == "cpu":
        return {"ms": _once(device, entrant.prepare(1))[0], "bytes": None}
    for number in range(_WARM_UP):
        entrant.prepare(number + 1)()
    runs: list[Any] = []
    deadline = time.monotonic() + 0.3
    while len(runs) < 5 or (len(runs) < 200 and time.monotonic() < deadline):
        runs.append(_once(device, entrant.prepare(_WARM_UP + 1 + len(runs))))
    return dict(zip(("ms", "bytes"), map(statistics.median_low, zip(*runs, strict=True)), strict=True))


def contest(
    device: str, ours: Entrant, peers: Mapping[str, Callable[[], Entrant]], tolerance: float
) -> Iterator[Figures]:
    """`speed` and `less_memory` are against the best of the peers that ran and agreed."""
    start = clock(torch.device(device))
    results = ours.results()
    mine = {"first_call_s": clock(torch.device(device)) - start} | measure(device, ours)
    yield {"gnnopt": mine}
    finished, errors = [], []
    for name, make in peers.items():
        yield {"running": name}
        try:
            peer = make()
            expected, figures = peer.results(), measure(device, peer)
        except Exception as error:
            yield {"running": None, name: {"failure": f"{type(error).__name__}: {error}"[:300]}}
            continue
        yield {"running": None, name: figures}
        errors.append(check(results, expected, tolerance))
        finished.append(figures)
        yield {
            "relative_error": max(errors),
            "speed": min(x["ms"] for x in finished) / mine["ms"],
            "less_memory": mine["bytes"] and min(x["bytes"] for x in finished) / mine["bytes"],
        }
