"""gnnopt on the CPU beside DGL, PyG and torch.compile: python benchmarks/run.py DATA_DIR

Results are checked before they are timed. Times are in milliseconds unless a heading says otherwise. The method, and
the graphs that DATA_DIR must hold, are in docs/performance.md.
"""

import argparse
import json
import platform
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import torch
from suite import ablation, chart, peers, scale, shapes
from suite.cases import CASES, Row
from suite.race import Settings

PARTS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "layers": peers.layers,
    "models": peers.models,
    "small": shapes.small,
    "widths": shapes.widths,
    "hub": shapes.hub,
    "ablation": ablation.ablation,
    "bandwidth": ablation.bandwidth,
    "first-call": scale.first_call,
    "growth": scale.growth,
}


def line(row: Row) -> str:
    def cell(x: object) -> str:
        return "-" if x is None else str(x) if not isinstance(x, float) else f"{x:,.0f}" if x >= 100 else f"{x:.3g}"

    return f"| {' | '.join(map(cell, row.values()))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--layers", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--peers", nargs="+", default=peers.PEERS, choices=peers.PEERS, help="DGL always runs")
    parser.add_argument("--graphs", nargs="+", help="for every part: undirected graphs in DATA_DIR, or NODESxEDGES")
    parser.add_argument("--edges", nargs="+", type=int, default=[10**5, 10**6, 10**7, 10**8], help="for growth")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="rewritten after each row")
    parser.add_argument("--chart", type=Path, default=Path("benchmark.svg"), help="of layers and models; SVG or PNG")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.edges) < 10_000:
        parser.error("--rounds must be at least 1, and --edges at least 10000")
    settings = Settings(options.data, options.graphs, options.layers, options.peers, options.rounds, options.edges)
    warnings.filterwarnings("ignore", "Sparse")

    machine = {name: version(name) for name in ("gnnopt", "torch", "dgl", "torch-geometric")} | {
        "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
    }
    print(", ".join(f"{name} {item}" for name, item in machine.items()))
    parts: dict[str, list[Row]] = {}
    for part in options.parts:
        torch.manual_seed(0)
        try:
            for row in PARTS[part](settings):
                if part not in parts:
                    print(f"\n## {part}\n\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
                parts.setdefault(part, []).append(row)
                print(line(row), flush=True)
                options.json.write_text(json.dumps({"format": 1, "machine": machine, "parts": parts}, indent=1) + "\n")
        except FileNotFoundError as error:
            parser.error(f"no such file or folder: {error.filename}")
        if part in ("layers", "models") and part in parts:
            chart.draw(parts, options.chart)


if __name__ == "__main__":
    main()
