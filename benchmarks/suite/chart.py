"""Each contender's speed over eager DGL's, as a geometric mean over the graphs."""

import statistics
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from suite.cases import Row
from suite.peers import OURS, PEERS
from suite.race import MODES

_TITLES = {"layers": "One layer", "models": "Two-layer model"}
_COLOURS = dict(zip((*PEERS[1:], *OURS), ("#c9c9c9", "#969696", "#5f5f5f", "#0b6fb8", "#7fbbe6"), strict=True))


def draw(parts: dict[str, list[Row]], path: Path) -> None:
    frames = {title: pd.DataFrame(parts[name]) for name, title in _TITLES.items() if parts.get(name)}
    heights = [frame["layer"].nunique() for frame in frames.values()]
    figure = Figure(figsize=(10, 1.4 + 0.75 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(frames), len(MODES), sharex=True, sharey="row", squeeze=False, height_ratios=heights)
    for panels, (title, frame) in zip(grid, frames.items(), strict=True):
        names = [name for name in _COLOURS if name in frame]
        for panel, mode in zip(panels, MODES, strict=True):
            rows = frame[frame["mode"] == mode]
            speeds = rows[names].rdiv(rows["DGL"], axis=0).groupby(rows["layer"], sort=False)
            speeds = speeds.agg(statistics.geometric_mean)
            for i, name in enumerate(names):
                places = [row + 0.85 * ((i + 0.5) / len(names) - 0.5) for row in range(len(speeds))]
                bars = panel.barh(places, speeds[name] - 1, 0.85 / len(names), 1, color=_COLOURS[name], label=name)
                panel.bar_label(bars, [f"{x:.2g}" if x < 10 else f"{x:.0f}" for x in speeds[name]], padding=2, size=7)
            panel.axvline(1, color="black", linewidth=0.8)
            panel.set(xscale="log", title=f"{title}, {mode}", ylim=(len(speeds) - 0.5, -0.5))
            panel.set_yticks(range(len(speeds)), speeds.index)
            panel.xaxis.set_major_formatter("{x:g}")
            panel.margins(x=0.1)
    figure.supxlabel("Speed over eager DGL", size="medium")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_COLOURS))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
