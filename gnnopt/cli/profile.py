"""`gnnopt profile`: a built-in model's training step, eager beside compiled."""

import time
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

import gnnopt
from gnnopt.graph.sources import power_law, read_npz
from gnnopt.runtime.measure import Step, median_seconds, peak_bytes, relative_error, training_step

_WIDTH = 64
_CLASSES = 16


class Model(StrEnum):
    GCN = "gcn"
    GraphSAGE = "sage"
    GIN = "gin"
    GAT = "gat"
    GATv2 = "gatv2"
    EdgeConvNet = "edgeconv"
    MoNet = "monet"


def make_step(model: Model, graph: gnnopt.Graph, compiled: bool) -> Step:
    from gnnopt import models

    dgl = gnnopt.import_dgl()
    torch.manual_seed(0)
    network = getattr(models, model.name)(_WIDTH, _WIDTH, _CLASSES, dropout=0.0)
    looped = dgl.graph((graph.src, graph.dst), num_nodes=graph.num_nodes).remove_self_loop().add_self_loop()
    features = torch.randn(graph.num_nodes, _WIDTH)
    return training_step(gnnopt.compile(network) if compiled else network, (looped, features))


def profile(
    model: Annotated[Model, typer.Argument(metavar="MODEL", case_sensitive=False, help=", ".join(Model))],
    graph: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Arrays src, dst and num_nodes. Default: a seeded power-law graph."),
    ] = None,
) -> None:
    """Print the time and peak memory of a training step, eager DGL beside compiled."""
    out, progress = Console(markup=False, highlight=False, soft_wrap=True), Console(stderr=True)
    try:
        edges = power_law(20_000, 400_000) if graph is None else read_npz(graph)
        if not edges.num_nodes:
            raise ValueError(f"{graph}: the graph has no nodes")
        gnnopt.import_dgl()
    except (OSError, ValueError, ImportError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None

    makers = [partial(make_step, model, edges, compiled) for compiled in (False, True)]
    with progress.status("Compiling") as status:
        eager, compiled = (make() for make in makers)
        start = time.perf_counter()
        results = compiled()
        first_call = time.perf_counter() - start
        status.update("Timing")
        difference = relative_error(results, eager())
        times = median_seconds([eager, compiled], rounds=3)
        status.update("Measuring memory")
        before, after = (peak_bytes(make) for make in makers)

    table = Table(box=None, pad_edge=False)
    for heading in ("", "eager DGL", "compiled", "gain"):
        table.add_column(heading, justify="right" if heading else "left")
    table.add_row("time", *(f"{1000 * t:.1f} ms" for t in times), f"{times[0] / times[1]:.1f}x")
    if before is None or after is None:
        table.add_row("peak memory", "measured on Linux only")
    else:
        gain = f"{before / after:.1f}x" if before > 0 and after > 0 else "-"
        table.add_row("peak memory", *(f"{size / 2**20:.1f} MiB" for size in (before, after)), gain)
    out.print(f"{model} on {graph or 'a power-law graph'}: {edges.num_nodes:,} nodes, {edges.num_edges:,} edges")
    out.print(
        f"Two layers of width {_WIDTH}, self loops added, forward and backward, {torch.get_num_threads()} threads\n"
    )
    out.print(table)
    out.print(f"\nFirst compiled call: {first_call:.1f} s. Relative difference in results: {difference:.0e}.")
