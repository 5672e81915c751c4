"""Stock dgl.nn layers, compiled beside eager: python benchmarks/layers.py DATA_DIR

DATA_DIR holds tolokers.npz and github.npz. The method is in docs/performance.md.
"""

import argparse
import importlib
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import gnnopt
from gnnopt.graph.sources import read_npz
from gnnopt.runtime.measure import Step, median_seconds, peak_bytes, relative_error, training_step

dgl = gnnopt.import_dgl()
dglnn = importlib.import_module("dgl.nn")

WIDTH = 64
# In fp32 a few near-ties at a maximum or a kink fall the other way, and each moves a whole gradient.
TOLERANCE = 5e-3


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    speed_target: float
    memory_target: float


CASES = {
    "GraphConv": Case(lambda: dglnn.GraphConv(WIDTH, WIDTH), 1, 1 / 1.1),
    "SAGEConv": Case(lambda: dglnn.SAGEConv(WIDTH, WIDTH, "mean"), 1, 1 / 1.1),
    "GATConv": Case(lambda: dglnn.GATConv(WIDTH, 16, 4), 4, 3),
    "GATv2Conv": Case(lambda: dglnn.GATv2Conv(WIDTH, 16, 4), 8, 20),
    "DotGatConv": Case(lambda: dglnn.DotGatConv(WIDTH, 16, 4), 4, 2),
    "EdgeConv": Case(lambda: dglnn.EdgeConv(WIDTH, WIDTH), 10, 15),
    "GMMConv": Case(lambda: dglnn.GMMConv(WIDTH, WIDTH, 2, 3), 3, 3),
}


def make_step(layer: str, path: Path, compiled: bool) -> Step:
    torch.manual_seed(0)
    edges = read_npz(path)
    graph = dgl.graph((edges.src, edges.dst), num_nodes=edges.num_nodes).add_self_loop()
    model = CASES[layer].build()
    args = [graph, torch.randn(edges.num_nodes, WIDTH, requires_grad=True)]
    if layer == "GMMConv":
        args.append(torch.rand(graph.num_edges(), 2))
    return training_step(gnnopt.compile(model, strict=True) if compiled else model, args)


def measure(layer: str, paths: list[Path], rounds: int) -> dict[str, Any]:
    result: dict[str, Any] = {"layer": layer, "seconds": {}, "error": {}}
    for path in paths:
        eager, compiled = make_step(layer, path, False), make_step(layer, path, True)
        result["error"][path.stem] = error = relative_error(compiled(), eager())
        if not error < TOLERANCE:
            raise SystemExit(f"{layer} on {path.stem} differs from eager DGL by {error:.1e}")
        result["seconds"][path.stem] = median_seconds([eager, compiled], rounds)
    result["speed"] = statistics.geometric_mean(before / after for before, after in result["seconds"].values())
    result["bytes"] = [peak_bytes(partial(make_step, layer, paths[0], compiled)) for compiled in (False, True)]
    return result


def row(result: dict[str, Any]) -> list[str]:
    case, (before, after) = CASES[result["layer"]], result["bytes"]

    def against(ratio: float, target: float) -> str:
        return f"{ratio:.1f}x ({target:.2g}x{'' if ratio >= target else ', missed'})"

    times = [f"{1000 * eager:.1f} / {1000 * compiled:.1f}" for eager, compiled in result["seconds"].values()]
    memory = (
        [f"{before / 2**20:.1f} / {after / 2**20:.1f}", against(before / after, case.memory_target)] if after else []
    )
    return [result["layer"], *times, against(result["speed"], case.speed_target), *memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--graphs", nargs="+", default=["tolokers", "github"], help="memory is measured on the first")
    parser.add_argument("--layers", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    paths = [options.data / f"{name}.npz" for name in options.graphs]
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"no such graph: {', '.join(missing)}")

    print(f"torch {torch.__version__}, DGL {dgl.__version__}, {torch.get_num_threads()} threads; DGL / gnnopt\n")
    times = [f"{name}, ms" for name in options.graphs]
    headings = ["Layer", *times, "Speed (target)", f"{options.graphs[0]}, MiB", "Less memory (target)"]
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    results = []
    for layer in options.layers:
        results.append(measure(layer, paths, options.rounds))
        print("| " + " | ".join(row(results[-1])) + " |", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
