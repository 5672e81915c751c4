"""The part targets of run.py: python benchmarks/layers.py DATA_DIR"""

import argparse
import json
from pathlib import Path

from suite.cases import CASES
from suite.driver import run
from suite.race import Settings
from suite.targets import GRAPHS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--graphs", nargs="+", default=GRAPHS, help="memory is measured on the first")
    parser.add_argument("--layers", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    rows = run(["targets"], Settings(options.data, options.graphs, options.layers, (), options.rounds, ()))["targets"]
    results = [
        {
            "layer": row["layer"],
            "seconds": {x: [row[f"{who}, {x}"] / 1000 for who in ("DGL", "gnnopt")] for x in options.graphs},
            "error": {x: row[f"error, {x}"] for x in options.graphs},
            "speed": row["speed"],
            "bytes": [size and int(size * 2**20) for size in (row["DGL, MiB"], row["gnnopt, MiB"])],
        }
        for row in rows
    ]
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
