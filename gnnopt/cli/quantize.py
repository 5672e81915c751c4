"""`gnnopt quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from gnnopt.cli import common


def quantize(
    model: common.Model,
    graph: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="An .npz with feat and label gives accuracy; any other graph file, agreement with fp32.",
        ),
    ],
    bits: Annotated[
        list[int] | None, typer.Option(min=1, max=8, metavar="N", help="May be repeated. Default: 8, 4, 2 and 1.")
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Of training first. Default: 200 for a built-in model, else none."),
    ] = None,
    fine_tune: Annotated[
        int, typer.Option(min=0, metavar="STEPS", help="Follow the fp32 model with rounding in the loop.")
    ] = 0,
    self_loops: common.SelfLoops = True,
    device: common.Device = None,
    format: common.Format = None,
    columns: common.Columns = None,
    undirected: common.Undirected = None,
    bipartite: common.Bipartite = None,
    as_json: common.Json = False,
) -> None:
    """A table of bits against accuracy, time and bytes."""
    with common.working() as progress:
        progress("Loading the model and the graph")
        from gnnopt.cli.subject import load_subject
        from gnnopt.quant.survey import read_task, survey, train

        task, reading = read_task(graph), common.Reading(format, columns, undirected, bipartite)
        given = (task.features, task.classes) if task else None
        subject = load_subject(model, graph, None, self_loops, given, reading, device)
        if epochs and task is None:
            raise ValueError(f"{graph} has no arrays named feat and label to train on")
        if task is not None:
            progress("Training")
            count = 200 * (model in common.BUILT_IN) if epochs is None else epochs
            subject.run(lambda: train(subject.model, subject.args, task, count))
        rows = subject.run(lambda: survey(subject.model, subject.args, task, bits or [8, 4, 2, 1], fine_tune, progress))
    score = "accuracy" if task else "agreement"
    if as_json:
        common.print_json({"format": 1, **subject.to_dict(), "score": score, "rows": [row._asdict() for row in rows]})
        return
    subject.print_reading()
    typer.echo(f"{subject.about()[0]}\n")
    cells = [
        [x.bits if x.bits < 32 else "fp32", f"{x.score:.1%}", f"{1000 * x.seconds:.2f}", f"{x.bytes:,}"] for x in rows
    ]
    common.print_table(["Bits", "Test accuracy" if task else "Same class as fp32", "ms", "Bytes stored"], cells)
