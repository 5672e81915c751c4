"""A training step of each whole-model workload beside eager's, against its target."""

import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from workloads import catalogue
from workloads.inputs import Inputs

from gnnopt.profiling.measure import relative_error
from gnnopt.profiling.memory import peak_tensor_bytes
from suite.cases import Row
from suite.race import TOLERANCE, Settings

_WARM_UP = 2
_COLUMNS = ("eager", "torch.compile", "gnnopt", "speed", "target", "eager, MiB", "gnnopt, MiB", "first call, s")


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _measure(name: str, on: Settings, row: Row) -> None:
    """Fills `row` as it goes."""
    eager, batch = catalogue.build(name, Inputs(on.data, on.scale))
    models = {"eager": eager, "gnnopt": catalogue.compiled(eager)}
    row["first call, s"] = _seconds(catalogue.cleared(models["gnnopt"], batch(0)))
    row["error"] = relative_error(*(catalogue.outcome(models[who], batch(0)) for who in ("gnnopt", "eager")))
    if not row["error"] < TOLERANCE:
        raise ValueError("the results differ")
    if "torch.compile" in on.peers:
        torch.compiler.reset()
        peer: Any = torch.compile(copy.deepcopy(eager), dynamic=True)
        try:
            catalogue.step(peer, batch(0))
            models["torch.compile"] = peer
        except Exception:
            row["torch.compile"] = "fails"
    # They take turns at going first, which pays for fresh pages.
    times: dict[str, list[float]] = {who: [] for who in models}
    for number in range(1, _WARM_UP + 2 * on.rounds + 1):
        for who in list(models)[:: (-1) ** number]:
            times[who].append(_seconds(catalogue.cleared(models[who], batch(number))))
    row |= {who: 1000 * statistics.median(column[_WARM_UP:]) for who, column in times.items()}
    row["speed"] = row["eager"] / row["gnnopt"]
    for who in ("eager", "gnnopt"):
        row[f"{who}, MiB"] = peak_tensor_bytes(catalogue.cleared(models[who], batch(0)), torch.device("cpu")) / 2**20


def workloads(on: Settings) -> Iterator[Row]:
    """One that fails or falls back gets a row that says so."""
    for name in on.workloads or catalogue.WORKLOADS:
        row: Row = {"workload": name, **dict.fromkeys((*_COLUMNS, "error", "fallbacks", "failure"))}
        with catalogue.fallbacks() as seen:
            try:
                _measure(name, on, row)
            except FileNotFoundError:
                raise
            except Exception as error:
                row["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        yield row | {"target": catalogue.WORKLOADS[name].cpu_target, "fallbacks": len(seen)}


def starts(on: Settings) -> Iterator[Row]:
    """The first step in a fresh process, and again in another with the same cache."""
    for name in on.workloads or catalogue.WORKLOADS:
        command = [
            sys.executable,
            "-W",
            "ignore",
            "-m",
            "workloads.first_call",
            name,
            str(on.data.resolve()),
            str(on.scale),
        ]
        with tempfile.TemporaryDirectory() as folder:
            environment, home = os.environ | {"GNNOPT_CACHE_DIR": folder}, Path(__file__).parents[1]
            cold, warm = (float(subprocess.check_output(command, env=environment, cwd=home)) for _ in range(2))
        yield {"workload": name, "empty cache, s (target 6)": cold, "warm cache, s (target 2)": warm}
