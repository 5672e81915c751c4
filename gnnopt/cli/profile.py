"""`gnnopt profile`."""

from typing import Annotated

import typer

from gnnopt.cli import common


def profile(
    model: common.Model,
    graph: common.GraphFile = None,
    width: common.Width = None,
    self_loops: common.SelfLoops = True,
    ablate: Annotated[bool, typer.Option("--ablate", help="Give each pass's share of the gain.")] = False,
    memory_limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="MIB", help="Count a run that needs more as out of memory. Default: what is free."),
    ] = None,
    device: common.Device = None,
    format: common.Format = None,
    columns: common.Columns = None,
    undirected: common.Undirected = None,
    bipartite: common.Bipartite = None,
    as_json: common.Json = False,
    html: common.Page = None,
) -> None:
    """Time and memory of a step, eager beside compiled.

    It says where the compiled step's time goes, the most that could be gained, and how soon compiling is repaid.
    For each layer it names the tensors with a row for each edge, with their size and your line.
    """
    with common.working() as progress:
        progress("Loading the model and the graph")
        from rich.console import Console

        from gnnopt.cli.subject import load_subject
        from gnnopt.profiling import drawings, page, tables
        from gnnopt.profiling.run import Profiler

        reading = common.Reading(format, columns, undirected, bipartite)
        subject = load_subject(model, graph, width, self_loops, reading=reading, device=device)
        subject.check_eager()
        drawer = drawings.DrawingReporter(subject.model) if html else None
        limit = memory_limit and memory_limit * 2**20
        profiler = Profiler(subject.model, subject.args, {}, limit, progress, drawer)
        result = subject.run(lambda: profiler.run(ablate))
    title, *about = subject.about()
    if as_json:
        common.print_json(subject.to_dict() | result.to_dict())
    else:
        subject.print_reading()
        typer.echo("\n".join([title, *about, ""]))
        tables.show(result, Console())
    if html and drawer:
        common.write_page(html, page.render(title, about, result.report, drawer.parts, result))
