"""`gnnopt bfs`."""

from enum import StrEnum
from typing import Annotated

import typer

from gnnopt.cli import common
from gnnopt.words import counted

_SHOWN_LEVELS = 40


class Method(StrEnum):
    auto = "auto"
    slices = "slices"


def bfs(
    file: common.File,
    source: Annotated[str, typer.Option(metavar="ID", help="The first node, as the file names it.")],
    method: Annotated[Method, typer.Option(help="slices uses the bit format at every level.")] = Method.auto,
    max_hops: Annotated[int | None, typer.Option(min=0, metavar="N", help="Go no further.")] = None,
    device: common.Device = None,
    format: common.Format = None,
    columns: common.Columns = None,
    undirected: common.Undirected = None,
    bipartite: common.Bipartite = None,
    as_json: common.Json = False,
) -> None:
    """Breadth-first search from one node: each level's size and time, and the workers held."""
    with common.working() as progress:
        progress("Loading the graph")
        from gnnopt.profiling.steps import clock
        from gnnopt.traversal.search import traced

        graph = common.read_graph(file, common.Reading(format, columns, undirected, bipartite))
        # In a bipartite graph a source and a destination may have one id, and the source comes first.
        start, *_ = (graph.node_ids.astype(str) == source).nonzero()[0].tolist() or [None]
        if start is None:
            raise ValueError(f"{file} has no node {source!r} among its {graph.num_nodes:,}")
        progress("Searching")
        seconds, moved = [], graph.to(device or "cpu")
        for _ in range(2):
            began = clock(moved.device)
            hops, steps = traced(moved, start, max_hops=max_hops, method=method.value)
            seconds.append(clock(moved.device) - began)
    sizes = hops[hops >= 0].bincount().tolist()
    levels = [{"nodes": size, **(steps[i]._asdict() if i < len(steps) else {})} for i, size in enumerate(sizes)]
    if as_json:
        common.print_json(
            {
                "format": 1,
                "read_as": graph.read_as,
                "source": source,
                "first_seconds": seconds[0],
                "seconds": seconds[1],
                "levels": levels,
            }
        )
        return
    rows = [
        [
            i,
            f"{x['nodes']:,}",
            x.get("step", "-"),
            x.get("workers", "-"),
            f"{1e6 * x['seconds']:.0f}" if x.get("seconds") else "-",
        ]
        for i, x in enumerate(levels)
    ]
    common.print_reading(file, graph.read_as)
    typer.echo(f"From {source}: {sum(sizes):,} of {graph.num_nodes:,} nodes, within {counted(len(sizes) - 1, 'hop')}\n")
    common.print_table(["Level", "Nodes", "Step", "Workers", "µs"], common.abridged(rows, _SHOWN_LEVELS))
    typer.echo(
        f"\n{1000 * seconds[1]:.2f} ms; the first search, which builds the formats, took {1000 * seconds[0]:.0f} ms."
    )
