"""A job's report as one page, with its steps plotted."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from gnnopt.disk import drafted
from gnnopt.profiling.job.tally import PHASES
from gnnopt.profiling.sections import Section, duration
from gnnopt.profiling.templates import filled

_HEADROOM = 3
"""Times the 90th percentile: a step that compiles would flatten all the others."""


class _Plot(NamedTuple):
    areas: list[tuple[int, str]]
    """Each phase with its outline, in a box as wide as there are columns and 100 high. The topmost comes first."""
    columns: int
    ticks: list[str]
    median: str
    cut: list[str]
    """The steps that do not fit."""


def write(file: str, title: str, sections: list[Section], steps: dict[str, Any]) -> None:
    text = filled("job.html", title=title, sections=sections, phases=PHASES, steps=steps, plot=_plot(steps))
    with drafted(Path(file)) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def _plot(steps: dict[str, Any]) -> _Plot | None:
    """The first step is left out, since nothing tells where it begins."""
    stride = steps["stride"]
    columns = [
        list(itertools.accumulate(max(b - a, 0) / stride for a, b in zip(*pair, strict=True)))
        for pair in itertools.pairwise(steps["marks"])
    ]
    if not columns:
        return None
    totals = sorted(column[-1] for column in columns)
    top = min(totals[-1], _HEADROOM * totals[9 * (len(totals) - 1) // 10]) or 1
    areas = []
    for phase in reversed(range(len(PHASES))):
        if any(x[phase] > (x[phase - 1] if phase else 0) for x in columns):
            outline = "".join(f"V{100 - min(100 * x[phase] / top, 100):.1f}h1" for x in columns)
            areas.append((phase, f"M0 100{outline}V100Z"))
    cut = [f"step {i * stride + 2:,} ({duration(x[-1])})" for i, x in enumerate(columns) if x[-1] > top]
    return _Plot(areas, len(columns), [duration(top), duration(top / 2), "0"], duration(totals[len(totals) // 2]), cut)
