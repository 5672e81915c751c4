"""The parts pyg, own and sampled of run.py: python benchmarks/dropin.py DATA_DIR"""

import argparse
from pathlib import Path

from suite.driver import run
from suite.race import Settings

if __name__ == "__main__":
    parts = ["pyg", "own", "sampled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    run(options.parts, Settings(options.data, None, (), (), options.rounds, ()))
