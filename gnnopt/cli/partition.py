"""`gnnopt partition`."""

from pathlib import Path
from typing import Annotated

import typer

from gnnopt.cli import common

_MAX_PARTS = 4096
_SHOWN_PARTS = 16


def partition(
    file: common.File,
    parts: Annotated[int, typer.Option(min=1, max=_MAX_PARTS, metavar="N", help="The ranks that will load it.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    format: common.Format = None,
    columns: common.Columns = None,
    undirected: common.Undirected = None,
    bipartite: common.Bipartite = None,
    as_json: common.Json = False,
) -> None:
    """Cut a graph and its features into shards, so that no rank need load the whole."""
    with common.working() as progress:
        progress("Loading the graph")
        import pandas as pd

        from gnnopt.graph.kinds import structure_of
        from gnnopt.sharding import cutting, folder
        from gnnopt.sharding.features import features_in

        folder.check_empty(out)
        graph = common.read_graph(file, common.Reading(format, columns, undirected, bipartite))
        by_node, by_edge, left_out = features_in(file, graph)
        progress("Partitioning")
        names = None if graph.node_ids.equals(pd.RangeIndex(graph.num_nodes)) else graph.node_ids
        counts = folder.write(out, structure_of(graph), parts, by_node, by_edge, names)
    if not cutting.has_metis():
        typer.echo("METIS is not installed, so each part is a range of ids. gnnopt's metis extra cuts less.", err=True)
    for name, reason in left_out.items():
        typer.echo(f"Left out {name!r}: {reason}.", err=True)
    if as_json:
        common.print_json(
            {"format": folder.FORMAT, "parts": counts, "node_features": [*by_node], "edge_features": [*by_edge]}
        )
        return
    rows = [[rank, *(f"{count:,}" for count in own.values())] for rank, own in enumerate(counts)]
    common.print_reading(file, graph.read_as)
    common.print_table(["Rank", "Nodes", "Edges", "Halo"], common.abridged(rows, _SHOWN_PARTS))
    typer.echo(f"\nNode features: {', '.join(by_node) or 'none'}. Edge features: {', '.join(by_edge) or 'none'}.")
    typer.echo(f"Wrote {out}", err=True)
