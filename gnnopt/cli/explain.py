"""`gnnopt explain`."""

from typing import Annotated

import typer

from gnnopt.cli import common


def explain(
    model: common.Model,
    graph: common.GraphFile = None,
    width: common.Width = None,
    self_loops: common.SelfLoops = True,
    source: Annotated[bool, typer.Option("--source", help="Print the generated source too.")] = False,
    as_json: common.Json = False,
    html: common.Page = None,
) -> None:
    """What compiling does to a model.

    Lists the rewrites, the kernels, what is saved and recomputed, and what runs eagerly. With --html the model is
    profiled too, for the page's charts.
    """
    with common.working() as progress:
        progress("Loading the model and the graph")
        import gnnopt
        from gnnopt.cli.subject import load_subject
        from gnnopt.profiling import drawings, page, results
        from gnnopt.profiling.run import Profiler

        subject, explainer = load_subject(model, graph, width, self_loops), drawings.Explainer()
        if html:
            profiler = Profiler(subject.model, subject.args, {}, None, progress, explainer)
            measured = subject.run(lambda: profiler.run(ablate=False))
            report = measured.report
        else:
            progress("Compiling")
            report = subject.run(lambda: gnnopt.explain(subject.model, *subject.args))
    title, *about = subject.about()
    if as_json:
        common.print_json({"format": results.FORMAT, **subject.to_dict(), "report": report.to_dict()})
    else:
        typer.echo(f"{title}\n\n{report if source else report.summary()}")
    if html:
        common.write_page(html, page.render(title, about, report, explainer.parts, measured))
