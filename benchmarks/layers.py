"""Stock dgl.nn layers, compiled beside eager: python benchmarks/layers.py DATA_DIR

DATA_DIR holds tolokers.npz and github.npz. The method is in docs/performance.md.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from suite.cases import CASES, dgl, inputs, twins, with_loops
from suite.race import check

import gnnopt
from gnnopt.graph.sources import read_npz
from gnnopt.runtime.measure import Step, median_seconds, peak_bytes, training_step


def make_step(layer: str, path: Path, compiled: bool) -> Step:
    torch.manual_seed(0)
    graph, model = with_loops(read_npz(path)), twins(layer)[0]
    return training_step(gnnopt.compile(model, strict=True) if compiled else model, (graph, *inputs(layer, graph)))


def measure(layer: str, paths: list[Path], rounds: int) -> dict[str, Any]:
    result: dict[str, Any] = {"layer": layer, "seconds": {}, "error": {}}
    for path in paths:
        eager, compiled = make_step(layer, path, False), make_step(layer, path, True)
        result["error"][path.stem] = check(f"{layer} on {path.stem}", compiled(), eager())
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
