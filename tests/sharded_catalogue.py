"""Runs each layer of the catalogue on two ranks, and lists those that are refused. Any other must match one process.

python tests/sharded_catalogue.py [LAYER ...]
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import catalogue
from helpers import Plain
from ranks import Pool
from sharded_cases import compare_by_length, with_halo_padding

import gnnopt


def refusal(library, name, has_halo_padding):
    entry, given = catalogue.LIBRARIES[library][name], catalogue.world()
    graph, args = given["g" if library == "DGL" else "index"], [given[x] for x in entry.arguments.split()]
    model = Plain(lambda self, graph, *args: self.layer(*args), layer=entry.build())
    try:
        with with_halo_padding() if has_halo_padding else nullcontext():
            # A third moment's cube root magnifies rounding.
            compare_by_length(model, [graph, *args], graph, len(given["x"]), 1e-5 if name == "PNAConv" else 1e-7)
    except gnnopt.CaptureError as error:
        return str(error).partition(": ")[2]
    return None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("GNNOPT_CACHE_DIR", folder)
        pool, matches = Pool(Path(folder), 2), []
        for library, entries in catalogue.LIBRARIES.items():
            for name in (x for x in sys.argv[1:] or entries if x in entries and "dense" not in entries[x].arguments):
                reason = pool.run(2, refusal, library, name, False)[0] or pool.run(2, refusal, library, name, True)[0]
                matches.append(not reason)
                if reason:
                    print(f"{library} {name}: {reason}", flush=True)
        pool.close()
    print(f"{sum(matches)} of {len(matches)} match")
