"""gnnopt on the CPU beside DGL, PyG and torch.compile: python benchmarks/run.py DATA_DIR

Results are checked before they are timed. Times are in milliseconds unless a heading says otherwise. The method, and
the graphs that DATA_DIR must hold, are in docs/performance.md.
A feature's part is the script of that name, which takes the flags that follow `--`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from suite import peers
from suite.cases import CASES
from suite.driver import PARTS, run
from suite.race import Settings
from workloads.catalogue import WORKLOADS

FEATURES = ("cora", "files", "quantised", "traversal", "sharded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--parts", nargs="+", default=[*PARTS, *FEATURES], choices=[*PARTS, *FEATURES])
    parser.add_argument("--layers", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--peers", nargs="+", default=peers.PEERS, choices=peers.PEERS, help="DGL always runs")
    parser.add_argument("--graphs", nargs="+", help="for every part: undirected graphs in DATA_DIR, or NODESxEDGES")
    parser.add_argument("--edges", nargs="+", type=int, default=[10**5, 10**6, 10**7, 10**8], help="for growth")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="of the workloads' batches and graphs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="rewritten after each row")
    parser.add_argument("--chart", type=Path, default=Path("benchmark.svg"), help="of jobs and workloads; SVG or PNG")
    end = [*sys.argv, "--"].index("--")
    options, passed_on = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    if options.rounds < 1 or min(options.edges) < 10_000 or not options.scale > 0:
        parser.error("--rounds must be at least 1, --edges at least 10000, and --scale above 0")
    chosen = options.graphs, options.layers, options.peers, options.rounds, options.edges, options.workloads
    own = [part for part in options.parts if part in PARTS]
    run(own, Settings(options.data, *chosen, options.scale), options.json, options.chart)
    for part in (part for part in options.parts if part in FEATURES):
        print(f"\n## {part}\n", flush=True)
        data = [] if part == "files" else [options.data]
        if code := subprocess.call([sys.executable, Path(__file__).with_name(f"{part}.py"), *data, *passed_on]):
            raise SystemExit(code)


if __name__ == "__main__":
    main()
