"""The ablation of Zhang et al.: naive layers, with the passes added one at a time."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import gnnopt
from gnnopt import models
from gnnopt.profiling.measure import median_seconds
from gnnopt.profiling.memory import peak_tensor_bytes
from gnnopt.switches import PASSES
from suite.cases import HEADS, WIDTH, Row, dgl, edges_of, inputs, with_loops
from suite.race import Settings, race, step_of
from suite.traffic import counted_bytes

NAIVE: dict[str, tuple[Callable[[], nn.Module], str]] = {
    "GATConv": (lambda: models.NaiveGATConv(WIDTH, WIDTH // HEADS, HEADS), "github"),
    "EdgeConv": (lambda: models.NaiveEdgeConv(WIDTH, WIDTH), "shapes1024"),
    "GMMConv": (lambda: models.NaiveGMMConv(WIDTH, WIDTH, 2, 3), "github"),
}


def ablation(on: Settings) -> Iterator[Row]:
    for name in (name for name in on.layers if name in NAIVE):
        build, own = NAIVE[name]
        for dataset in on.graphs or (own,):
            edges, model = edges_of(on.data, dataset), build()
            # A point is not among its own nearest neighbours.
            graph = dgl.graph((edges.src, edges.dst)) if dataset == "shapes1024" else with_loops(edges)
            variants = {"eager DGL": model} | {
                f"+ {PASSES[count - 1]}" if count else "no pass": gnnopt.compile(
                    model, strict=True, passes=PASSES[:count]
                )
                for count in range(len(PASSES) + 1)
            }
            args = graph, *inputs(name, graph)
            steps = {label: step_of(variant, args, "training") for label, variant in variants.items()}
            for label, taken in race(f"naive {name}", steps, on.rounds).items():
                # DGL's kernels cannot be seen from here.
                moved = None if variants[label] is model else counted_bytes(steps[label])
                yield {
                    "layer": name,
                    "graph": dataset,
                    "passes": label,
                    "ms": taken,
                    "peak MiB": peak_tensor_bytes(steps[label], torch.device("cpu")) / 2**20,
                    "counted MiB moved": moved and moved / 2**20,
                    "GB/s": moved and moved / taken / 1e6,
                }


def bandwidth(on: Settings) -> Iterator[Row]:
    """What a plain copy reaches, reads and writes together."""
    for size in (4, 256):
        source, target = torch.ones(2, size << 20, dtype=torch.uint8)
        (taken,) = median_seconds([partial(target.copy_, source)], on.rounds)
        yield {"MiB copied": size, "GB/s": 2 * source.nbytes / taken / 1e9}
