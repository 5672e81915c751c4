"""The potentials beyond a training step: in float64, in inference with forces, and from an exported file."""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from workloads import catalogue
from workloads.inputs import Inputs

import gnnopt
from suite.cases import Row
from suite.race import Settings, race

_FIRST_RESULT = """
import sys, time, torch
given = torch.load(sys.argv[1] + ".pt")
start = time.perf_counter()
import gnnopt
gnnopt.load(sys.argv[1])(*given)
print(time.perf_counter() - start)
"""


def _forces(model: Any, args: tuple[Any, ...]) -> list[torch.Tensor]:
    return [x.detach() for x in model(*args)]


def potentials(on: Settings) -> Iterator[Row]:
    """For inference, eager's weights need no gradients and its forces keep no graph."""
    names = [name for name, x in catalogue.WORKLOADS.items() if x.group == "potentials"]
    for name in (x for x in names if x in (on.workloads or names)):
        model, batch = catalogue.build(name, Inputs(on.data, on.scale))
        args, double = batch(1), copy.deepcopy(model).double()
        doubles = [x.double() if x.is_floating_point() else x for x in args]
        steps = {"eager": double, "gnnopt": catalogue.compiled(double)}
        training = race(name, {who: partial(catalogue.outcome, x, doubles) for who, x in steps.items()}, on.rounds)
        model.eval().requires_grad_(False)
        with tempfile.TemporaryDirectory() as folder:
            gnnopt.export(model, batch(0), path := Path(folder) / name)
            torch.save(args, f"{path}.pt")
            first = float(subprocess.check_output([sys.executable, "-c", _FIRST_RESULT, path]))
            steps = {"eager": model, "compiled": catalogue.compiled(model), "file": gnnopt.load(path)}
            size = path.stat().st_size
        times = race(name, {who: partial(_forces, x, args) for who, x in steps.items()}, on.rounds)
        yield {
            "workload": name,
            "training in float64, speed": training["eager"] / training["gnnopt"],
            **{f"inference, {who}": x for who, x in times.items()},
            **{f"{who}, speed": times["eager"] / times[who] for who in ("compiled", "file")},
            "file, MiB": size / 2**20,
            "first result, s": first,
            "its target": 1,
        }
