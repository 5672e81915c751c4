"""Whole-model workloads beside eager."""

from collections.abc import Iterator
from pathlib import Path

from torch import nn
from workloads import catalogue
from workloads.inputs import Inputs

from on_gpu.contest import TOLERANCES, Entrant, Figures, contest


def workload_speed(device: str, name: str, data: str, scale: float) -> Iterator[Figures]:
    try:
        eager, batch = catalogue.build(name, Inputs(Path(data), scale, device))
        batch(0)
    except FileNotFoundError as error:
        yield {"not_run": f"DATA_DIR lacks {Path(error.filename).name}"}
        return

    def entrant(model: nn.Module) -> Entrant:
        return Entrant(lambda: catalogue.outcome(model, batch(0)), lambda step: catalogue.cleared(model, batch(step)))

    ours = entrant(catalogue.compiled(eager, "triton"))
    yield from contest(device, ours, {"eager": lambda: entrant(eager)}, TOLERANCES["float32"])
