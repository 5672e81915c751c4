"""Times `load_graph` on ten million edges, and `gnnopt --help`, against their targets."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from gnnopt import load_graph

LOAD_TARGET, HELP_TARGET = 10.0, 0.5


def report(name: str, work: Callable[[], object], target: float, repeats: int) -> bool:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    print(f"{name:28}{median:6.2f} s  ({min(times):.2f} to {max(times):.2f}; target {target:g} s)", flush=True)
    return median < target


def check_load(path: Path, edges: int) -> None:
    if load_graph(path).num_edges != edges:
        raise SystemExit(f"{path.name} did not give {edges:,} edges")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    show_help = partial(subprocess.run, [sys.executable, "-m", "gnnopt", "--help"], check=True, capture_output=True)
    met = [report("gnnopt --help", show_help, HELP_TARGET, 9)]

    nodes = max(options.edges // 10, 1)
    ends = np.random.default_rng(0).integers(nodes, size=(options.edges, 2))
    cases: dict[str, tuple[np.ndarray, dict[str, object]]] = {
        "integers.txt": (np.arange(nodes), {"sep": " ", "header": False}),
        "sparse-integers.csv.gz": (np.arange(nodes) * 1009, {"compression": {"method": "gzip", "compresslevel": 1}}),
        "strings.csv": (np.array([f"user{i}" for i in range(nodes)], dtype=object), {"lineterminator": "\r\n"}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (ids, style) in cases.items():
            pd.DataFrame(ids[ends], columns=["source", "target"]).to_csv(
                path := Path(folder, name), index=False, **style
            )
            met.append(report(name, partial(check_load, path, options.edges), LOAD_TARGET, options.repeats))
            path.unlink()
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
