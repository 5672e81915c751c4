"""Speed over eager: of whole jobs, and of each workload's warm step."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from suite.cases import Row

_GREY, _BLUE = "#a6a6a6", "#0b6fb8"
PARTS = ("jobs", "workloads")


def _series(part: str, rows: list[Row]) -> dict[str, tuple[str, list[float | None]]]:
    """By its label: the colour of each set of bars, and their lengths."""

    def over(row: Row, who: str) -> float | None:
        return row["eager"] / row[who] if isinstance(row[who], float) else None

    if part == "jobs":
        return {
            "gnnopt, empty cache": (_GREY, [row["cold"] for row in rows]),
            "gnnopt": (_BLUE, [row["warm"] for row in rows]),
        }
    return {
        who: (colour, [over(row, who) for row in rows]) for who, colour in (("torch.compile", _GREY), ("gnnopt", _BLUE))
    }


def draw(parts: dict[str, list[Row]], path: Path) -> None:
    drawn = [part for part in PARTS if parts.get(part)]
    figure = Figure(figsize=(4.8 * len(drawn), 5), layout="constrained")
    for panel, part in zip(figure.subplots(1, len(drawn), squeeze=False)[0], drawn, strict=True):
        rows = parts[part]
        for side, (label, (colour, speeds)) in enumerate(_series(part, rows).items()):
            known = {place + 0.42 * (side - 0.5): x for place, x in enumerate(speeds) if x}
            bars = panel.barh(list(known), [x - 1 for x in known.values()], 0.42, 1, color=colour, label=label)
            panel.bar_label(bars, [f"{x:.1f}" if x < 10 else f"{x:.0f}" for x in known.values()], padding=2, size=7)
        title = "A whole script, from start to exit" if part == "jobs" else "A warm training step"
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(xscale="linear" if part == "jobs" else "log", title=title, ylim=(len(rows) - 0.5, -0.5))
        panel.set_yticks(range(len(rows)), [next(iter(row.values())) for row in rows])
        panel.xaxis.set_major_formatter("{x:g}")
        panel.margins(x=0.12)
        panel.legend(loc="lower right", fontsize="small")
    figure.supxlabel("Speed over eager", size="medium")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
