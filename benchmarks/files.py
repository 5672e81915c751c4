"""Times `load_graph` on ten million edges, and `gnnopt --help`, against their targets."""

import argparse
import gzip
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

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
    cases = {
        "integers.txt": ([str(i) for i in range(nodes)], " ", "\n"),
        "sparse-integers.csv.gz": ([str(1009 * i) for i in range(nodes)], ",", "\n"),
        "strings.csv": ([f"user{i}" for i in range(nodes)], ",", "\r\n"),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (ids, separator, newline) in cases.items():
            lines = map(separator.join, zip(*np.array(ids, dtype=object)[ends.T], strict=True))
            text = newline.join([separator.join(["source", "target"]), *lines, ""]).encode()
            (path := Path(folder, name)).write_bytes(gzip.compress(text, 1) if name.endswith(".gz") else text)
            met.append(report(name, partial(check_load, path, options.edges), LOAD_TARGET, options.repeats))
            path.unlink()
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
