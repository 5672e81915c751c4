"""Parity, then speed and memory, on one GPU: python benchmarks/gpu.py [DATA_DIR] [--parts parity ...] --json gpu.json

It needs PyG, METIS for partitioned batches, and no DGL. Cases run in worker processes that are replaced if one crashes
or overruns, and the JSON is rewritten after each figure. A run ends within --seconds, so give each part a run of its
own. The method is in docs/gpu.md.
"""

import argparse
import itertools
import json
import os
import queue
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton
from on_gpu import layers, products, quantised, search, whole
from on_gpu.contest import Figures
from on_gpu.worker import Case, Worker
from workloads.catalogue import WORKLOADS

PARTS = ("parity", "spmm", "layers", "quantised", "search", *dict.fromkeys(x.group for x in WORKLOADS.values()))
# For each part: its files in DATA_DIR, what stands in for them without one, and its generated graphs.
_GRAPHS = {
    "spmm": (["tolokers", "cnr2000"], ["50000x2000000"], ["1000000x50000000x128", "1000000x50000000"]),
    "layers": (["tolokers", "cnr2000"], ["50000x2000000"], ["500000x10000000"]),
    "quantised": (["amazon_computers"], [], ["100000x2000000x128"]),
    "search": (["tolokers", "slashdot", "road_fla"], [], ["1000000x50000000"]),
}
TARGETS = {
    "speed": 2.75,
    "less_memory": 8,
    "tiles_speed": 1.6,
    "worst_auto_speed": 0.95,
    "quantised_speed": 2.7,
    "search_speed": 3,
    "workload_speed": 2,
    "worst_workload_speed": 1,
}
_CASE_SECONDS = 200


def parity_cases(names: list[str]) -> Iterator[Case]:
    yield from (Case(layers.layer_parity, (name, "float32")) for name in names)
    yield from (Case(products.spmm_parity, (method,)) for method in ("csr", "tiles"))
    yield from (Case(quantised.bitmm_parity, bits) for bits in ((1, 1), (3, 5)))
    yield from (Case(quantised.quantised_parity, (bits,)) for bits in (1, 2, 4, 8))
    yield from (Case(search.search_parity, (load,)) for load in (10**9, 100))
    yield Case(layers.settings_parity, (names[0], None))
    yield from (Case(layers.layer_parity, x) for x in itertools.product(names, ("bfloat16", "float16")))
    yield from (Case(layers.settings_parity, x) for x in itertools.product(names, layers.MIXED))


def cases_of(part: str, options: argparse.Namespace) -> Iterator[Case]:
    """The most informative first, in case time runs out."""
    files, stand_ins, generated = _GRAPHS.get(part, ([], [], []))
    real = [str(options.data / f"{name}.npz") for name in files] if options.data else stand_ins
    if part == "parity":
        yield from parity_cases(options.layers)
    for graph in (options.graphs or real + generated) if part in _GRAPHS else ():
        yield from {
            "spmm": [
                *(Case(products.spmm_speed, (graph, n)) for n in (128, 256)),
                Case(products.formats_speed, (graph,)),
            ],
            "layers": [Case(layers.layer_speed, (graph, name)) for name in options.layers if name in layers.TARGETED],
            "quantised": [Case(quantised.quantised_speed, (graph, bits)) for bits in (8, 2, 4, 1)],
            "search": [Case(search.search_speed, (graph,))],
        }[part]
    for name in options.workloads:
        if WORKLOADS[name].group == part:
            yield Case(
                whole.workload_speed, (name, str(options.data or ""), options.scale or WORKLOADS[name].gpu_scale)
            )


def summary(results: list[Figures]) -> Figures:
    """A case that failed has no part in any ratio."""

    def column(case: str, key: str = "speed", only: str = "case") -> list[float]:
        return [x[key] for x in results if x["case"] == case and x.get(key) and x.get(only) and "error" not in x]

    means = {
        "speed": column("layer_speed"),
        "less_memory": column("layer_speed", "less_memory"),
        "tiles_speed": column("spmm_speed", only="on_tiles"),
        "quantised_speed": column("quantised_speed"),
        "search_speed": column("search_speed"),
        "workload_speed": column("workload_speed"),
    }
    return {name: statistics.geometric_mean(ratios) for name, ratios in means.items() if ratios} | {
        "worst_auto_speed": min(column("spmm_speed"), default=None),
        "worst_workload_speed": min(column("workload_speed"), default=None),
        "targets": TARGETS,
        "failed": sum("error" in x for x in results),
        "fell_back": sum("fallbacks" in x for x in results),
        "not_run": sum("not_run" in x for x in results),
    }


def line(result: Figures) -> str:
    """Short, since a terminal may keep only the end of the output."""
    cells = [
        f"{name} {x['ms']:.3g} ms" if "ms" in x else f"{name} failed" for name, x in result.items() if type(x) is dict
    ]
    cells += [f"{name} {result[name]:.3g}" for name in ("speed", "relative_error") if name in result]
    cells += [
        f"{name.upper()} {str(result[name])[:150]}" for name in ("error", "fallbacks", "not_run") if name in result
    ]
    return f"{result['case']} {' '.join(map(str, result['arguments']))}: {', '.join(cells)}"


def run(cases: list[Case], options: argparse.Namespace) -> Figures:
    """Checks of parity run side by side, since they mostly compile. Whatever is timed has the device to itself."""
    name = "cpu" if options.device == "cpu" else torch.cuda.get_device_name()
    machine = {"format": 2, "torch": torch.__version__, "triton": triton.__version__, "device": name}
    deadline, lock = time.monotonic() + options.seconds, threading.Lock()
    results: list[Figures] = []

    def write() -> None:
        with lock:
            copies = [dict(x) for x in results]
            options.json.write_text(json.dumps({**machine, **summary(copies), "results": copies}, indent=1) + "\n")

    def serve(waiting: queue.SimpleQueue[Case | None]) -> None:
        worker = Worker(options.device)
        try:
            while case := waiting.get():
                results.append(result := {"case": case.function.__name__, "arguments": case.args})
                if (left := deadline - time.monotonic()) > 1:
                    worker.run(case, min(left, _CASE_SECONDS), result, write)
                else:
                    result["not_run"] = "out of time"
                write()
                print(line(result), flush=True)
        finally:
            worker.stop()

    for is_parity, group in itertools.groupby(cases, lambda case: case.is_parity):
        jobs = options.jobs if is_parity else 1
        waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for case in [*group, *[None] * jobs]:
            waiting.put(case)
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(serve, [waiting] * jobs))
    return summary(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA_DIR", help="holds the graphs of docs/gpu.md")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS, help="they run in this order")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"))
    parser.add_argument("--graphs", nargs="+", help="each an .npz file, NODESxEDGES or NODESxEDGESxCOMMUNITY_SIZE")
    parser.add_argument("--layers", nargs="+", default=list(layers.LAYERS), choices=list(layers.LAYERS))
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--scale", type=float, help="of the workloads' batches; by default each one's own")
    parser.add_argument("--seconds", type=float, default=460, help="for the whole run")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="processes that check parity")
    parser.add_argument("--device", default="cuda", help="cpu, with TRITON_INTERPRET=1, checks this command itself")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU, or this torch was built without CUDA")
    if options.jobs < 1 or (options.scale is not None and not options.scale > 0):
        parser.error("--jobs must be at least 1, and --scale above 0")
    figures = run([case for part in PARTS if part in options.parts for case in cases_of(part, options)], options)
    print(json.dumps(figures))
    raise SystemExit(int(figures["failed"] > 0))


if __name__ == "__main__":
    main()
