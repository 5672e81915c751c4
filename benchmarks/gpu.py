"""Parity, then speed and memory, on one GPU: python benchmarks/gpu.py [DATA_DIR] --json gpu.json

It needs PyG and no DGL. Cases run in a worker process that is replaced if one crashes or overruns, and the JSON is
rewritten after each. The method is in docs/performance.md.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpu_cases as cases
import torch

Case = tuple[Callable[..., dict[str, Any]], tuple[Any, ...]]


def plan(graphs: list[str], layers: list[str], device: str) -> Iterator[Case]:
    """The most informative first, in case time runs out."""
    yield from ((cases.layer_parity, (device, name, "float32")) for name in layers)
    yield from ((cases.spmm_parity, (device, method)) for method in ("csr", "tiles"))
    yield from ((cases.layer_parity, (device, layers[0], dtype)) for dtype in ("bfloat16", "float16"))
    for graph in graphs:
        yield from ((cases.spmm_speed, (device, graph, width)) for width in (128, 256))
        yield from ((cases.layer_speed, (device, graph, name)) for name in layers if name in cases.TARGETED)


def _serve(connection: Any) -> None:
    while True:
        function, args = connection.recv()
        try:
            connection.send(function(*args))
        except Exception as error:
            connection.send({"error": f"{type(error).__name__}: {error}"[:2000]})


class Worker:
    """A fault on the device spoils its whole process, so any failure gets a new one."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, case: Case, seconds: float) -> dict[str, Any]:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._connection.send(case)
            result = self._connection.recv() if self._connection.poll(seconds) else {"error": "out of time"}
        except (EOFError, OSError):
            result = {"error": "the process died"}
        if "error" in result:
            self.stop()
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def summary(results: list[dict[str, Any]]) -> dict[str, Any]:
    def column(key: str) -> list[float]:
        return [result[key] for result in results if result.get(key)]

    means = {
        key: statistics.geometric_mean(column(key)) for key in ("speed", "less_memory", "tiles_speed") if column(key)
    }
    return means | {
        "worst_auto_speed": min(column("auto_speed"), default=None),
        "targets": {"speed": 2.75, "less_memory": 8, "tiles_speed": 1.6, "worst_auto_speed": 0.95},
        "failed": sum("error" in result for result in results),
        "not_run": sum("not_run" in result for result in results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA_DIR", help="holds tolokers.npz and cnr2000.npz")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"))
    parser.add_argument("--graphs", nargs="+", help="each an .npz file, or NODESxEDGES for a generated power-law graph")
    parser.add_argument("--layers", nargs="+", default=list(cases.LAYERS), choices=list(cases.LAYERS))
    parser.add_argument("--seconds", type=float, default=460, help="for the whole run")
    parser.add_argument("--device", default="cuda", help="cpu, with TRITON_INTERPRET=1, checks this command itself")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU, or this torch was built without CUDA")
    real = (
        [str(options.data / f"{name}.npz") for name in ("tolokers", "cnr2000")] if options.data else ["50000x2000000"]
    )
    graphs = options.graphs or [*real, "1000000x50000000"]

    deadline, worker, results = time.monotonic() + options.seconds, Worker(), []
    machine = {"torch": torch.__version__, "device": "cpu" if options.device == "cpu" else torch.cuda.get_device_name()}
    try:
        for case in plan(graphs, options.layers, options.device):
            left = deadline - time.monotonic()
            result = worker.run(case, min(left, 120)) if left > 1 else {"not_run": "out of time"}
            results.append({"case": case[0].__name__, "arguments": case[1][1:], **result})
            print(json.dumps(results[-1]), flush=True)
            options.json.write_text(json.dumps({**machine, **summary(results), "results": results}, indent=2) + "\n")
    finally:
        worker.stop()
    print(json.dumps(summary(results)))
    raise SystemExit(int(summary(results)["failed"] > 0))


if __name__ == "__main__":
    main()
