"""Time and memory as a graph grows, and the first call of a model. Each figure comes from a fresh process."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import gnnopt
from gnnopt.graph.generate import power_law
from gnnopt.profiling.measure import median_seconds, status_bytes
from suite.cases import Row, dgl, dglnn, equal_layers, inputs, with_loops
from suite.race import Settings, check, step_of

DEGREE = 20
GROWING = ("GraphConv", "GATv2Conv")
NETWORKS = {"GraphConv": "GCN", "GATConv": "GAT", "GMMConv": "MoNet"}


def _grown(names: list[str], edges: int) -> list[tuple[float, float]]:
    """For each layer, a training step's milliseconds and the most GiB that the process has yet held."""
    graph, figures = with_loops(power_law(edges // DEGREE, edges)), []
    for name in names:
        model, (x,) = equal_layers(name)[0], inputs(name, graph)
        step = step_of(gnnopt.compile(model, strict=True), (graph, x), "training")
        rows = torch.arange(graph.num_nodes())[-100:]
        check(f"{name} on {edges} edges", [step()[0][rows]], [_eager_rows(model, graph, x, rows)])
        figures.append((1000 * median_seconds([step], 3, burst=0.7)[0], status_bytes("VmHWM") / 2**30))
    return figures


@torch.no_grad()
def _eager_rows(model: Any, graph: Any, x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Eager DGL's output at the last few nodes, from their edges alone: the whole graph would not fit."""
    src, dst = graph.edges()
    kept = dst >= rows[0]
    sources, local = src[kept].unique(return_inverse=True)
    block, features = dgl.create_block((local, dst[kept] - rows[0])), x[sources]
    if isinstance(model, dglnn.GraphConv):
        # It divides by the root of each source's out-degree, which the block has cut.
        features = features * (block.out_degrees() / src.bincount()[sources]).sqrt()[:, None]
    return model(block, (features, x[rows]))


def growth(on: Settings) -> Iterator[Row]:
    names, before = [name for name in on.layers if name in GROWING], None
    for edges in on.edges:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(_grown, names, edges).result()
        for i, (name, (taken, peak)) in enumerate(zip(names, figures, strict=True)):
            factor = before and taken / before[i][0]
            yield {"layer": name, "edges": edges, "gnnopt": taken, "over the last size": factor, "process GiB": peak}
        before = figures


def first_call(on: Settings) -> Iterator[Row]:
    script = Path(__file__).with_name("first_call.py")
    for network in (NETWORKS[name] for name in on.layers if name in NETWORKS):
        for mode in ("training", "inference"):
            with tempfile.TemporaryDirectory() as folder:
                command, environment = (
                    [sys.executable, script, network, mode],
                    os.environ | {"GNNOPT_CACHE_DIR": folder},
                )
                cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))  # type: ignore[arg-type]
            yield {"model": network, "mode": mode, "empty cache, s (target 5)": cold, "warm cache, s (target 1)": warm}
