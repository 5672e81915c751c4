"""Runs parts of the suite, and prints and stores their rows."""

import json
import platform
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from suite import ablation, chart, dropin, fewer_bytes, jobs, library, peers, potentials, scale, shapes, targets, whole
from suite.cases import Row
from suite.race import Settings

PARTS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "jobs": jobs.jobs,
    "batches": jobs.batches,
    "layers": peers.layers,
    "models": peers.models,
    "targets": targets.targets,
    "workloads": whole.workloads,
    "starts": whole.starts,
    "potentials": potentials.potentials,
    "library": library.library,
    "pyg": dropin.library_layers,
    "own": dropin.own_layers,
    "sampled": dropin.fresh_graphs,
    "small": shapes.small,
    "widths": shapes.widths,
    "hub": shapes.hub,
    "ablation": ablation.ablation,
    "bandwidth": ablation.bandwidth,
    "first-call": scale.first_call,
    "growth": scale.growth,
    "order": fewer_bytes.order,
    "halves": fewer_bytes.halves,
}


def line(row: Row) -> str:
    def cell(x: object) -> str:
        return "-" if x is None else str(x) if not isinstance(x, float) else f"{x:,.0f}" if x >= 100 else f"{x:.3g}"

    return f"| {' | '.join(map(cell, row.values()))} |"


def run(
    names: Sequence[str], settings: Settings, figures: Path | None = None, picture: Path | None = None
) -> dict[str, list[Row]]:
    warnings.filterwarnings("ignore", "Sparse")

    machine = {name: version(name) for name in ("gnnopt", "torch", "dgl", "torch-geometric")} | {
        "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
    }
    print(", ".join(f"{name} {item}" for name, item in machine.items()))
    parts: dict[str, list[Row]] = {}
    for part in names:
        torch.manual_seed(0)
        try:
            for row in PARTS[part](settings):
                if part not in parts:
                    print(f"\n## {part}\n\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
                parts.setdefault(part, []).append(row)
                print(line(row), flush=True)
                if figures:
                    figures.write_text(json.dumps({"format": 1, "machine": machine, "parts": parts}, indent=1) + "\n")
        except FileNotFoundError as error:
            print(f"error: no such file or folder: {error.filename}", file=sys.stderr)
            raise SystemExit(2) from None
        if picture and part in chart.PARTS and part in parts:
            chart.draw(parts, picture)
    return parts
