"""`gnnopt explain`."""

from typing import Annotated

import typer

from gnnopt.cli import common


def explain(
    model: common.Model,
    graph: common.GraphFile = None,
    width: common.Width = None,
    self_loops: common.SelfLoops = True,
    details: Annotated[bool, typer.Option("--details", help="List every rewrite, kernel and stored value.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Print the details and the generated source.")] = False,
    device: common.Device = None,
    format: common.Format = None,
    columns: common.Columns = None,
    undirected: common.Undirected = None,
    bipartite: common.Bipartite = None,
    as_json: common.Json = False,
    html: common.Page = None,
) -> None:
    """What compiling does to a model.

    For each layer: whether it is compiled, what was done, and what costs most. With --html the model is profiled too,
    for the page's charts.
    """
    with common.working() as progress:
        progress("Loading the model and the graph")
        import gnnopt
        from gnnopt.cli.subject import load_subject
        from gnnopt.profiling import drawings, page, results
        from gnnopt.profiling.run import Profiler

        reading = common.Reading(format, columns, undirected, bipartite)
        subject = load_subject(model, graph, width, self_loops, reading=reading, device=device)
        if html:
            subject.check_eager()
            drawer = drawings.DrawingReporter(subject.model)
            profiler = Profiler(subject.model, subject.args, {}, None, progress, drawer)
            measured = subject.run(lambda: profiler.run(ablate=False))
            report = measured.report
        else:
            progress("Compiling")
            report = subject.run(lambda: gnnopt.explain(subject.model, *subject.args))
    title, *about = subject.about()
    if as_json:
        common.print_json({"format": results.FORMAT, **subject.to_dict(), "report": report.to_dict()})
    else:
        subject.print_reading()
        typer.echo("\n".join([title, *report.overview()]))
        typer.echo(f"\n{report.details()}" if details or source else "For more, add --details or --source.")
        if source:
            typer.echo(f"\n{report.sources()}")
    if html:
        common.write_page(html, page.render(title, about, report, drawer.parts, measured))
