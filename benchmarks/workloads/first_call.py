"""Prints the seconds of a compiled workload's first step: python -m workloads.first_call NAME DATA_DIR SCALE"""

import sys
import time
from pathlib import Path

from workloads import catalogue
from workloads.inputs import Inputs

if __name__ == "__main__":
    model, batch = catalogue.build(sys.argv[1], Inputs(Path(sys.argv[2]), float(sys.argv[3])))
    step = catalogue.cleared(catalogue.compiled(model), batch(0))
    start = time.perf_counter()
    step()
    print(time.perf_counter() - start)
