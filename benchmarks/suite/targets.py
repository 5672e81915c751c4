"""A training step of each stock DGL layer beside eager's, against its targets for speed and memory."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import gnnopt
from gnnopt.profiling.measure import Contender, peak_bytes
from gnnopt.profiling.steps import training_step
from suite.cases import CASES, Row, edges_of, equal_layers, inputs, with_loops
from suite.race import Settings, check, milliseconds

GRAPHS = ("tolokers", "github")
_WHO = {"DGL": False, "gnnopt": True}


def _step(layer: str, data: Path, dataset: str, compiled: bool) -> Contender:
    torch.manual_seed(0)
    graph, model = with_loops(edges_of(data, dataset)), equal_layers(layer)[0]
    return training_step(gnnopt.compile(model, strict=True) if compiled else model, (graph, *inputs(layer, graph)))


def targets(on: Settings) -> Iterator[Row]:
    """Memory is measured on the first graph."""
    graphs = on.graphs or GRAPHS
    for layer in on.layers:
        row: Row = {"layer": layer}
        for dataset in graphs:
            steps = {f"{who}, {dataset}": _step(layer, on.data, dataset, flag) for who, flag in _WHO.items()}
            expected, found = (step() for step in steps.values())
            row |= {
                f"error, {dataset}": check(f"{layer} on {dataset}", found, expected),
                **milliseconds(steps, on.rounds),
            }
        speed = statistics.geometric_mean(row[f"DGL, {x}"] / row[f"gnnopt, {x}"] for x in graphs)
        before, after = (peak_bytes(partial(_step, layer, on.data, graphs[0], flag)) for flag in _WHO.values())
        yield row | {
            "speed": speed,
            "target": CASES[layer].speed_target,
            "DGL, MiB": before and before / 2**20,
            "gnnopt, MiB": after and after / 2**20,
            "less memory": before and after and before / after,
            "memory target": CASES[layer].memory_target,
        }
