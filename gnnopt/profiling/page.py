"""A profile and a report as one page."""

from collections.abc import Callable
from typing import NamedTuple

from gnnopt.profiling import tables
from gnnopt.profiling.drawings import PassDrawing
from gnnopt.profiling.report import Report
from gnnopt.profiling.results import Figures, Run
from gnnopt.profiling.templates import filled

_STAGES = {
    "reorder": "moves work from edges to nodes",
    "fold": "turns what depends on the graph alone into cached inputs",
    "loop_over_subgraphs": "runs matrix products that stay on edges on one subgraph at a time",
    "fuse": "joins the work between dense products into regions",
    "isolate": "gives each operator a region of its own",
    "recompute": "chooses what backward keeps",
}


class _Bar(NamedTuple):
    label: str
    parts: list[float]
    text: str


def render(
    title: str, about: list[str], report: Report, parts: list[list[PassDrawing]], profile: Figures | None = None
) -> str:
    return filled(
        "page.html",
        title=title,
        about=about,
        report=report,
        parts=parts,
        purposes=_STAGES,
        sections=list(tables.sections(profile)) if profile else [],
        charts=_charts(profile) if profile else {},
    )


def _charts(profile: Figures) -> dict[str, list[_Bar]]:
    runs = {"eager": profile.eager}
    runs |= {f"+ {x.passes[-1]}" if x.passes else "no passes": x.run for x in profile.ablations[:-1]}
    runs["compiled"] = profile.compiled

    def bars(parts: Callable[[Run], list[float]], show: Callable[[float], str]) -> list[_Bar]:
        return [
            _Bar(label, [], "out of memory") if run.out_of_memory else _Bar(label, parts(run), show(sum(parts(run))))
            for label, run in runs.items()
        ]

    return {
        "Time: forward, then backward": bars(
            lambda run: [x.median for x in (run.forward, run.backward) if x], tables.duration
        ),
        "Peak memory": bars(lambda run: [run.peak_bytes or 0], tables.size),
    }
